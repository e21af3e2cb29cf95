"""What layers hand to a pass, beside arrays."""

from typing import NamedTuple

from cuqmv._arrays import Array
from cuqmv._weights.weight import QuantizedWeight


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
