"""What layers hand to a pass, beside arrays."""

from dataclasses import dataclass
from typing import NamedTuple

from cuqmv._arrays import Array
from cuqmv._weights.weight import QuantizedWeight

MOST_HEAD = 128


class Norm(NamedTuple):
    """An RMS norm."""

    gain: Array  # float32
    eps: float


class Projection(NamedTuple):
    """Matrices that share an input, each with its float32 bias or None."""

    parts: tuple[QuantizedWeight, ...]
    biases: tuple[Array | None, ...]


class Heads(NamedTuple):
    q_heads: int
    kv_heads: int
    size: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of Q, K and V."""
        kv = self.kv_heads * self.size
        return self.q_heads * self.size, kv, kv


@dataclass(frozen=True, eq=False)
class KvState:
    """One layer's cache of keys and values. Two layers with the same sizes have two caches."""

    kv_heads: int
    head_size: int
    window: int | None  # It counts the token itself. With None, a token sees all before it.
