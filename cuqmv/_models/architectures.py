"""The architectures, and the one description that every file of a model is reduced to."""

from typing import NamedTuple

from cuqmv._arrays import Array
from cuqmv._checkpoints.tools.settings import Settings

MOST_HEAD = 128


class Architecture(NamedTuple):
    """What its name implies, where a file is silent."""

    qkv_biases: bool = False
    head_norms: bool = False  # Of Q and K, before RoPE.
    head: int | None = None  # Or else the width over the number of heads.
    windows: str = "none"  # Which layers `sliding_window` is for: "all", "late" or "none".
    interleaved_in_gguf: bool = False  # llama.cpp's converter permutes the rows of Q and K.


# By `model_type`, or by `general.architecture`. In a GGUF, Mistral is a llama.
ARCHITECTURES = {
    "llama": Architecture(interleaved_in_gguf=True),
    "mistral": Architecture(windows="all", interleaved_in_gguf=True),
    "qwen2": Architecture(qkv_biases=True, windows="late"),
    "qwen3": Architecture(head_norms=True, head=128, windows="late"),
}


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
    end_tokens: frozenset[int]
    activation: str = "silu"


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
