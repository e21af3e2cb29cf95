"""gpt-oss: attention with sinks, of which every other layer slides, and experts with biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._arrays import Array
from cuqmv._checkpoints.gguf_layers import SLIDING
from cuqmv._models.architectures.base import Architecture
from cuqmv._models.config import Config
from cuqmv._models.layers.attention import Attention, read_heads, read_layer_types
from cuqmv._models.layers.experts import Experts, Router, read_routing
from cuqmv._models.layers.rope import read_rope
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors


class Block:
    def __init__(self, a: "GptOss", t: Tensors, index: int) -> None:
        self.attention = Attention(
            t.under("self_attn"),
            t.norm("input_layernorm", a.width, a.eps),
            a.heads,
            a.rope,
            a.windows[index],
            qkv_bias=a.bias,
            o_bias=a.bias,
            has_sinks=True,
        )
        norm, count = t.norm("post_attention_layernorm", a.width, a.eps), a.routing.experts
        matrix, bias = t.router("mlp.router", count, a.width), t.bias("mlp.router", count, True)
        router = Router(matrix, norm, bias=bias)
        self.mlp = Experts(
            t.under("mlp"), norm, a.hidden, "swiglu_oai", a.routing, router=router, bias=True
        )
        self.states = [self.attention.state]

    def __call__(self, p: Pass, x: Array) -> None:
        self.attention(p, x)
        self.mlp(p, x)


class GptOss(Architecture):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "attention_bias": True,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "tie_word_embeddings": False,
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.heads, self.bias = read_heads(c), c.get("attention_bias", bool)
        self.rope, self.trained_length = read_rope(c, self.heads.size)
        sliding = read_layer_types(c, self.layers, SLIDING, period=2)
        self.windows = [c.count("sliding_window") if slides else None for slides in sliding]
        self.routing = read_routing(c, normalize=True)
        self.hidden: int = c.count("intermediate_size")
        for key in "swiglu_alpha", "swiglu_limit":  # They are constants of the activation.
            c.choice(key, [self.DEFAULTS[key]])

    def block(self, t: Tensors, index: int) -> Block:
        return Block(self, t, index)
