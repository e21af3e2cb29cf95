"""Weights whose columns are stored in another order than x's, as act-order GPTQ needs."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cuqmv._arrays import Array, ceil_div

NOWHERE = 0xFFFF
MOST_COLUMNS = 0xFF00  # Whole tiles, with NOWHERE past them all.


@dataclass(frozen=True)
class Order:
    """Column k lies at places[k]. Stored columns that none takes are multiplied by zero."""

    data: bytes = field(repr=False)  # So that equal orders compare and hash alike.

    @classmethod
    def of(cls, places: Array) -> "Order":
        assert places.max() < MOST_COLUMNS
        return cls(places.astype(np.uint16).tobytes())

    @cached_property
    def places(self) -> Array:
        return np.frombuffer(self.data, np.uint16)

    @property
    def k(self) -> int:
        return len(self.data) // 2

    @property
    def sources_at(self) -> int:
        """In bytes of tables()."""
        return ceil_div(self.k, 8) * 16

    def tables(self, stored_k: int) -> Array:
        """The places, padded to 16 bytes, and then the column that each stored one holds."""
        start = self.sources_at // 2
        tables = np.full(start + stored_k, NOWHERE, np.uint16)
        tables[: self.k] = self.places
        tables[start:][self.places] = np.arange(self.k)
        return tables.view(np.uint8)
