"""Gemma 3: a norm before and after each branch, and five sliding layers to each global one."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._arrays import FLOAT32, Array
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.gguf_layers import FULL, SLIDING
from cuqmv._models.architectures.base import Architecture
from cuqmv._models.config import Config
from cuqmv._models.layers.attention import Attention, read_heads, read_layer_types
from cuqmv._models.layers.mlp import GatedMlp, read_activation
from cuqmv._models.layers.records import Norm
from cuqmv._models.layers.rope import RopeSection, read_rope
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors


class Block:
    def __init__(self, a: "Gemma", t: Tensors, index: int, scale: float = 1) -> None:
        """`scale` multiplies the whole stream after the block."""
        norm = t.norm("input_layernorm", a.width, a.eps)
        self.attention = a.attention(t.under("self_attn"), norm, index)
        self.after_attention = t.norm("post_attention_layernorm", a.width, a.eps)
        norm = t.norm("pre_feedforward_layernorm", a.width, a.eps)
        self.mlp = GatedMlp(t.under("mlp"), norm, a.hidden, a.activation)
        self.after_mlp = t.norm("post_feedforward_layernorm", a.width, a.eps)
        self.scale, self.states = scale, [self.attention.state]

    def __call__(self, p: Pass, x: Array) -> None:
        branch = p.buffer("branch", x.shape[1], FLOAT32)
        self.attention(p, x, branch)
        p.blend(x, (branch, self.after_attention), residual=x)
        self.mlp(p, x, branch)
        self.finish(p, x, branch)

    def finish(self, p: Pass, x: Array, dense: Array) -> None:
        p.blend(x, (dense, self.after_mlp), residual=x, scale=self.scale)


class Gemma(Architecture):
    """What Gemma 3 and Gemma 4 share."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": None,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.embedding_scale = self.width**0.5
        self.bias: bool = c.get("attention_bias", bool, False)
        self.hidden: int = c.count("intermediate_size")
        self.activation = read_activation(c, "hidden_activation")
        if c.get(key := "final_logit_softcapping", float, 0):
            self.logit_cap = c.positive(key)

    @abstractmethod
    def attention(self, t: Tensors, norm: Norm, index: int) -> Attention: ...


class Gemma3(Gemma):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma.DEFAULTS,
        "num_hidden_layers": 26,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    PASSED_OVER = (r"(model\.)?(vision_tower|multi_modal_projector)\..*",)

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.heads, self.scale = read_heads(c), c.positive("query_pre_attn_scalar") ** -0.5
        sliding = read_layer_types(c, self.layers, SLIDING, c.count("sliding_window_pattern", 6))
        self.windows = [c.count("sliding_window") if slides else None for slides in sliding]

        by_kind = c.section("rope_parameters")
        by_kind.refuse(by_kind.as_written.keys() - {FULL, SLIDING}, {})
        scaled = by_kind.section(FULL).changed(c.get("rope_scaling", dict, {}))
        section = RopeSection.of(scaled, c, "rope_theta")
        self.global_rope, self.trained_length = read_rope(c, self.heads.size, section=section)
        section = RopeSection.of(by_kind.section(SLIDING), c, "rope_local_base_freq")
        self.sliding_rope, _ = read_rope(c, self.heads.size, section=section)

    def gain_offset(self, checkpoint: Checkpoint) -> float:
        return 1

    def block(self, t: Tensors, index: int) -> Block:
        return Block(self, t, index)

    def attention(self, t: Tensors, norm: Norm, index: int) -> Attention:
        window = self.windows[index]
        return Attention(
            t,
            norm,
            self.heads,
            self.sliding_rope if window else self.global_rope,
            window,
            qkv_bias=self.bias,
            o_bias=self.bias,
            head_norms=True,
            scale=self.scale,
        )
