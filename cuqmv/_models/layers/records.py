"""The records that layers hand to a pass and to each other, beside arrays."""

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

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

    @property
    def rows(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    def results_in(self, out: Array) -> list[Array]:
        """Each part's columns of an array that holds all results side by side."""
        edges = accumulate((part.shape[0] for part in self.parts), initial=0)
        return [out[:, start:end] for start, end in pairwise(edges)]

    def sliced(self, *slices: slice) -> "Projection":
        """A copy of its only matrix, with a part for each slice of the rows."""
        (matrix,), (bias,) = self
        biases = tuple(None if bias is None else bias[rows] for rows in slices)
        return Projection(tuple(matrix[rows] for rows in slices), biases)


class Heads(NamedTuple):
    q_heads: int
    kv_heads: int
    size: int


class MtpParts(NamedTuple):
    """A head that predicts the token after the next, from that one and the model's hidden state."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Projection  # It reads the two normed vectors side by side, in that order.
    block: Any  # A Block, whose `attention` is all that is needed to fill its cache.
    norm: Norm
    embedding: QuantizedWeight | None = None  # With None, it is the model's. So is the head.
    head: Projection | None = None
