"""Qwen3.5 to 3.8: gated delta nets, with gated attention in every fourth layer, and an MTP head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._arrays import Array
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.gguf_layers import LINEAR
from cuqmv._models.architectures.base import Architecture, has_mtp
from cuqmv._models.config import Config
from cuqmv._models.layers.attention import Attention, read_heads, read_layer_types
from cuqmv._models.layers.delta import DeltaNet, read_delta_layout
from cuqmv._models.layers.experts import Experts
from cuqmv._models.layers.mlp import GatedMlp
from cuqmv._models.layers.records import MtpParts, Norm
from cuqmv._models.layers.rope import read_partial_rope
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors


class Block:
    def __init__(self, a: "Qwen35", t: Tensors, is_recurrent: bool) -> None:
        norm = t.norm("input_layernorm", a.width, a.eps)
        self.attention = (
            DeltaNet(t.under("linear_attn"), norm, a.delta)
            if is_recurrent
            else a.attention(t.under("self_attn"), norm)
        )
        self.mlp = a.mlp(t.under("mlp"), t.norm("post_attention_layernorm", a.width, a.eps))
        self.states = [self.attention.state]

    def __call__(self, p: Pass, x: Array) -> None:
        self.attention(p, x)
        self.mlp(p, x)


class Qwen35(Architecture):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "tie_word_embeddings": False,
    }
    PASSED_OVER = (r"(model\.)?(visual|vision_tower)\..*",)

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        for key in "hidden_act", "output_gate_type":  # The delta net's kernels have only SiLU.
            c.choice(key, ["silu", "swish"], "silu")
        period = c.count("full_attention_interval", 4)
        self.recurs = read_layer_types(c, self.layers, LINEAR, period)
        self.delta = read_delta_layout(c)
        self.heads, self.bias = read_heads(c), c.get("attention_bias", bool, False)
        # The tokens of a text have one position in all of M-RoPE's sections.
        sections = "mrope_section", "mrope_interleaved"
        self.rope, self.trained_length = read_partial_rope(c, self.heads.size, sections)
        self.read_mlp(c)

    def read_mlp(self, c: Config) -> None:
        self.hidden: int = c.count("intermediate_size")

    def gain_offset(self, checkpoint: Checkpoint) -> float:
        """MLX's converter has added the 1. It is known by the axes of its convolutions."""
        shapes = (t.shape for name, t in checkpoint.tensors.items() if ".conv1d." in name)
        return 0 if any(shape[-1:] == (1,) for shape in shapes) else 1

    def passed_over(self) -> list[str]:
        drafting = range(self.config.get("mtp_num_hidden_layers", int, 0) * self.config.is_gguf)
        return [*self.PASSED_OVER, r"mtp\..*", *(rf"blk\.{self.layers + i}\..*" for i in drafting)]

    def block(self, t: Tensors, index: int) -> Block:
        return Block(self, t, self.recurs[index])

    def attention(self, t: Tensors, norm: Norm) -> Attention:
        return Attention(
            t,
            norm,
            self.heads,
            self.rope,
            None,
            qkv_bias=self.bias,
            o_bias=self.bias,
            head_norms=True,
            is_gated=True,
        )

    def mlp(self, t: Tensors, norm: Norm) -> GatedMlp | Experts:
        return GatedMlp(t, norm, self.hidden, "silu")

    def read_mtp(self, checkpoint: Checkpoint) -> MtpParts | None:
        if not has_mtp(checkpoint):
            return None
        whole = self.tensors(checkpoint, self.PASSED_OVER)
        t, width, eps = whole.under("mtp"), self.width, self.eps
        return MtpParts(
            embedding_norm=t.norm("pre_fc_norm_embedding", width, eps),
            hidden_norm=t.norm("pre_fc_norm_hidden", width, eps),
            projection=t.projection({"fc": width}, 2 * width, False),
            block=Block(self, t.under("layers.0"), is_recurrent=False),
            norm=(t if t.has("norm") else whole.under("model")).norm("norm", width, eps),
            embedding=t.matrix("embed_tokens", None, width) if t.has("embed_tokens") else None,
            head=t.projection({"lm_head": None}, width, False) if t.has("lm_head") else None,
        )
