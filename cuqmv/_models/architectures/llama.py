"""Llama 2 and 3. Their block is also that of Mistral, Mixtral, Qwen2 and Qwen3."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._arrays import Array
from cuqmv._checkpoints.gguf_layers import SLIDING
from cuqmv._models.architectures.base import Architecture
from cuqmv._models.config import Config
from cuqmv._models.layers.attention import Attention, read_heads, read_layer_types
from cuqmv._models.layers.experts import Experts
from cuqmv._models.layers.mlp import GatedMlp, read_activation
from cuqmv._models.layers.records import Norm
from cuqmv._models.layers.rope import read_rope
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors


class Block:
    def __init__(self, a: "Llama", t: Tensors, index: int) -> None:
        norm = t.norm("input_layernorm", a.width, a.eps)
        self.attention = a.attention(t.under("self_attn"), norm, index)
        norm = t.norm("post_attention_layernorm", a.width, a.eps)
        self.mlp = a.mlp(t.under("mlp"), norm, index)
        self.states = [self.attention.state]

    def __call__(self, p: Pass, x: Array) -> None:
        self.attention(p, x)
        self.mlp(p, x)


class Llama(Architecture):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "tie_word_embeddings": False,
    }
    INTERLEAVED_IN_GGUF = True  # llama.cpp's converter permutes the rows of Q and K.
    HEAD_NORMS = False

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.heads = read_heads(c)
        interleaved = c.is_gguf and self.INTERLEAVED_IN_GGUF
        self.rope, self.trained_length = read_rope(c, self.heads.size, interleaved=interleaved)
        self.windows = self.read_windows(c, read_layer_types(c, self.layers, SLIDING))
        self.hidden: int = c.count("intermediate_size")
        self.activation = read_activation(c)
        self.qkv_bias, self.o_bias, self.mlp_bias = self.read_biases(c)

    def read_windows(self, c: Config, sliding: list[bool]) -> list[int | None]:
        """The window of each layer. `sliding` is what `layer_types` says, if it is there."""
        # transformers obeys it while it generates, but not while it reads a prompt.
        if window := c.count("sliding_window", None):
            problem = f"sliding_window is {window}, but this model_type has no window"
            c.limit_context(window, problem)
        return [None] * self.layers

    def read_biases(self, c: Config) -> tuple[bool, bool, bool]:
        """Whether Q, K and V have them, the output of attention, and the MLP."""
        in_attention = c.get("attention_bias", bool, False)
        return in_attention, in_attention, c.get("mlp_bias", bool, False)

    def block(self, t: Tensors, index: int) -> Block:
        return Block(self, t, index)

    def attention(self, t: Tensors, norm: Norm, index: int) -> Attention:
        return Attention(
            t,
            norm,
            self.heads,
            self.rope,
            self.windows[index],
            qkv_bias=self.qkv_bias,
            # Models that were converted to Llamas lack this one, and transformers makes it zero.
            o_bias=None if self.o_bias else False,
            head_norms=self.HEAD_NORMS,
        )

    def mlp(self, t: Tensors, norm: Norm, index: int) -> GatedMlp | Experts:
        return GatedMlp(t, norm, self.hidden, self.activation, bias=self.mlp_bias)
