"""The architectures, and the one description that every file of a model is reduced to."""

from typing import NamedTuple

from cuqmv._arrays import Array
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._ops.routing import MOST_EXPERTS

MOST_HEAD = 128


class Architecture(NamedTuple):
    """What its name implies, where a file is silent."""

    qkv_biases: bool = False
    head_norms: bool = False  # Of Q and K, before RoPE.
    head: int | None = None  # Or else the width over the number of heads.
    # Which layers `sliding_window` is for: "none", "all" or "all, if given"; or, along with
    # `use_sliding_window`, the "late" ones or all that are so "switched".
    windows: str = "none"
    interleaved_in_gguf: bool = False  # llama.cpp's converter permutes the rows of Q and K.
    has_experts: bool = False


# By `model_type`, or by `general.architecture`. In a GGUF, Mistral and Mixtral are llamas.
ARCHITECTURES = {
    "llama": Architecture(interleaved_in_gguf=True),
    "mistral": Architecture(windows="all", interleaved_in_gguf=True),
    "qwen2": Architecture(qkv_biases=True, windows="late"),
    "qwen3": Architecture(head_norms=True, head=128, windows="late"),
    "mixtral": Architecture(windows="all, if given", interleaved_in_gguf=True, has_experts=True),
    "qwen3_moe": Architecture(head_norms=True, windows="switched", has_experts=True),
}
GGUF_NAMES = {"qwen3moe": "qwen3_moe"}  # Where they differ.


class Heads(NamedTuple):
    kv_heads: int
    group: int  # The heads of Q for each KV head.
    size: int
    interleaved: bool  # Whether RoPE turns neighbours together, or else i and i + size / 2.

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        kv = self.kv_heads * self.size
        return self.group * kv, kv, kv


class Rope(NamedTuple):
    frequencies: Array  # In radians for each position, one for each pair of a head.
    magnitude: float = 1


class Experts(NamedTuple):
    number: int
    choices: int
    hidden: int  # Of each.
    normalizes: bool = True  # Whether a token's weights are divided by their sum.
    dense_layers: frozenset[int] = frozenset()  # These have an ordinary MLP.


class Config(NamedTuple):
    width: int
    hidden: int  # Of the MLP.
    heads: Heads
    windows: tuple[int | None, ...]  # One for each layer.
    rope: Rope
    eps: float
    head_norms: bool
    biased: frozenset[str]  # The matrices that must have a bias. Any other may.
    may_tie: bool  # Whether the embedding may serve as the output head.
    activation: str = "silu"
    experts: Experts | None = None


def read_experts(settings: Settings, count_key: str, choices_key: str, hidden: int) -> Experts:
    count = settings.count(count_key, most=MOST_EXPERTS)
    return Experts(count, settings.count(choices_key, most=count), hidden)


def read_heads(
    settings: Settings, keys: tuple[str, str, str], width: int, size: int | None, interleaved: bool
) -> Heads:
    """`keys` name the number of heads, that of KV heads, and their size."""
    heads = settings.count(keys[0])
    kv_heads = settings.count(keys[1], heads)
    size = settings.count(keys[2], size or width // heads)
    if heads % kv_heads:
        raise settings.file.error(f"{keys[1]} is {kv_heads}; it must divide {keys[0]}, {heads}")
    if size % 2 or not 0 < size <= MOST_HEAD:
        raise settings.unsupported(
            f"{keys[2]}, the size of a head, is {size}; it must be even, and at most {MOST_HEAD}"
        )
    return Heads(kv_heads, heads // kv_heads, size, interleaved)
