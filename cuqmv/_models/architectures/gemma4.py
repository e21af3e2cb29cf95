"""Gemma 4: Gemma 3's block, with larger heads in the global layers, and perhaps with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._arrays import FLOAT32, Array
from cuqmv._checkpoints.gguf_layers import FULL, SLIDING
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.architectures.gemma3 import Block, Gemma
from cuqmv._models.config import Config
from cuqmv._models.layers.attention import Attention, read_heads, read_layer_types
from cuqmv._models.layers.experts import Experts, Router, Routing, read_routing
from cuqmv._models.layers.records import Heads, Norm
from cuqmv._models.layers.rope import Rope, RopeSection, read_rope
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors

# What only the small models have, in config.json and in a GGUF.
_SMALL = "hidden_size_per_layer_input", "num_kv_shared_layers"
_SMALL_IN_GGUF = "gemma4.embedding_length_per_layer_input", "gemma4.attention.shared_kv_layers"


class BlockWithExperts(Block):
    """The experts run beside the MLP, and each of the two has norms of its own."""

    def __init__(self, a: "Gemma4", t: Tensors, index: int, scale: float, routing: Routing) -> None:
        super().__init__(a, t, index, scale)
        self.after_dense = t.norm("post_feedforward_layernorm_1", a.width, a.eps)
        gain = t.upload(t.floats("router.scale", a.width) * a.width**-0.5)
        scales = None  # In a GGUF of NVFP4 experts, `load` has made them part of the weights.
        if not t.is_gguf or t.has("router.per_expert_scale"):
            scales = t.upload(t.floats("router.per_expert_scale", routing.experts))
        matrix = t.router("router.proj", routing.experts, a.width)
        router = Router(matrix, Norm(gain, a.eps), scales=scales)
        norm = t.norm("pre_feedforward_layernorm_2", a.width, a.eps)
        self.experts = Experts(t, norm, a.expert_hidden, a.activation, routing, router=router)
        self.after_experts = t.norm("post_feedforward_layernorm_2", a.width, a.eps)

    def finish(self, p: Pass, x: Array, dense: Array) -> None:
        self.experts(p, x, mixed := p.buffer("mixed", x.shape[1], FLOAT32))
        terms = (dense, self.after_dense), (mixed, self.after_experts)
        p.blend(x, *terms, norm=self.after_mlp, residual=x, scale=self.scale)


class Gemma4(Gemma):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma.DEFAULTS,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
        **dict.fromkeys(("per_layer_config", "num_local_experts", "use_bidirectional_attention")),
    }
    RENAMED: ClassVar[Mapping[str, str]] = {".moe.experts.": ".experts."}
    PASSED_OVER = (r"(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio))\..*",)

    @classmethod
    def refuse_variants(cls, settings: Settings) -> None:
        for key in *_SMALL, *_SMALL_IN_GGUF:
            if value := settings.get(key, int, 0):
                raise settings.unsupported(
                    f"{key} is {value}, but the small Gemma 4 models (E2B, E4B), with per-layer "
                    "inputs and shared caches, are not supported; cuqmv.transformers runs them"
                )

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.refuse_variants(c)
        c.choice("use_bidirectional_attention", ["vision"], "vision")  # A text stays causal.
        c.refuse(["rope_scaling"], {})
        sliding = read_layer_types(c, self.layers, SLIDING, period=6)
        sliding[-1] &= c.is_gguf  # transformers makes the last layer global, whatever its type.
        self.windows = [c.count("sliding_window") if slides else None for slides in sliding]
        self.keys_are_values: bool = c.get("attention_k_eq_v", bool, False)
        self.heads = self._read_heads(c, sliding)
        self.ropes: list[Rope] = []
        for slides, heads in zip(sliding, self.heads, strict=True):
            own = c.section("rope_parameters").section(SLIDING if slides else FULL)
            rope, self.trained_length = read_rope(c, heads.size, section=RopeSection.of(own, own))
            self.ropes.append(rope)

        self.routing = None
        if c.get("enable_moe_block", bool, False):
            self.routing = read_routing(c, normalize=True, choices_key="top_k_experts")
            self.expert_hidden: int = c.count("moe_intermediate_size")

    def _read_heads(self, c: Config, sliding: list[bool]) -> list[Heads]:
        """Newer releases of transformers save `per_layer_config` in place of the `global` keys."""
        if "per_layer_config" not in c:
            kv_key = "num_global_key_value_heads"
            if kv_key not in c or not (self.keys_are_values or c.is_gguf):
                kv_key = "num_key_value_heads"
            large = read_heads(c, kv_key, "global_head_dim")
            return [read_heads(c) if slides else large for slides in sliding]
        listed = c.section("per_layer_config")
        keys = {key.lstrip("0") or "0": key for key in listed.as_written}  # They are padded.
        changes = [listed.section(keys.get(str(index), "")) for index in range(self.layers)]
        for own in changes:
            own.refuse(own.as_written.keys() - {"head_dim", "num_key_value_heads"}, {})
        return [read_heads(c.changed(own.as_written)) for own in changes]

    def block(self, t: Tensors, index: int) -> Block:
        scale = t.floats("layer_scalar", 1).item() if t.has("layer_scalar") else 1
        if self.routing:
            return BlockWithExperts(self, t, index, scale, self.routing)
        return Block(self, t, index, scale)

    def attention(self, t: Tensors, norm: Norm, index: int) -> Attention:
        return Attention(
            t,
            norm,
            self.heads[index],
            self.ropes[index],
            self.windows[index],
            qkv_bias=self.bias,
            o_bias=self.bias,
            head_norms=True,
            scale=1,
            norms_values=True,
            keys_are_values=self.keys_are_values and not self.windows[index],
        )


class Gemma4Unified(Gemma4):
    """It has no towers, and its text model is that of a dense Gemma 4."""

    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **{key: value for key, value in Gemma4.DEFAULTS.items() if key not in _SMALL},
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
        "use_bidirectional_attention": "vision",
    }
