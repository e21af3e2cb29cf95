"""The records that layers hand to a pass and to each other, beside arrays."""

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
