"""Weights whose columns are stored in another order than x's, as act-order GPTQ needs."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from cuqmv._arrays import Array, ceil_div

NOWHERE = 0xFFFF
MOST_COLUMNS = 0xFF00  # This is a whole number of tiles, and is below NOWHERE.


@dataclass(frozen=True)
class Order:
    """Column k is stored at positions[k]. Any other stored column is multiplied by zero."""

    data: bytes = field(repr=False)  # As bytes, equal orders compare and hash alike.

    @classmethod
    def of(cls, positions: Array) -> "Order":
        assert positions.max() < MOST_COLUMNS
        return cls(positions.astype(np.uint16).tobytes())

    @classmethod
    def of_groups(cls, groups: Array, group_size: int) -> "Order":
        """An order that brings together the columns of each group, given the group of each
        column."""
        return cls._of_groups(groups.astype(np.uint16).tobytes(), group_size)

    @classmethod
    @lru_cache(maxsize=8)  # Projections that share an input have the same groups.
    def _of_groups(cls, data: bytes, group_size: int) -> "Order":
        groups = np.frombuffer(data, np.uint16)
        positions = np.argsort(np.argsort(groups, kind="stable"))
        if group_size % 64 or len(groups) % 64:
            return cls.of(positions)
        # Inside a group the order is free. It is chosen so that the 32 columns which a warp moves
        # together (see kernels_cu/product/scatter.cuh) land in 32 different banks of shared memory.
        # In a random order, three or four would conflict in the worst bank, and be stored one by
        # one.
        columns = np.arange(ceil_div(len(groups), 256) * 256)
        runs = np.concatenate([positions, columns[len(groups) :]]) // 32
        banks = _colour_edges(columns // 256 * 8 + columns % 8, runs)
        return cls.of((runs // 2 * 64 + 2 * banks + runs % 2)[: len(groups)])

    @cached_property
    def positions(self) -> Array:
        return np.frombuffer(self.data, np.uint16)

    @property
    def k(self) -> int:
        return len(self.data) // 2

    def tables(self, stored_k: int) -> Array:
        """The positions, padded to 16 bytes, and then the column that each stored one holds."""
        start = sources_at(self.k) // 2
        tables = np.full(start + stored_k, NOWHERE, np.uint16)
        tables[: self.k] = self.positions
        tables[start:][self.positions] = np.arange(self.k)
        return tables.view(np.uint8)


def sources_at(k: int) -> int:
    """The byte offset in Order.tables() of the column that each stored column holds."""
    return ceil_div(k, 8) * 16


def _colour_edges(left: Array, right: Array) -> Array:
    """32 colours for the edges of a bipartite graph with 32 at each node, all different at a node.

    Pairing up the edges at each node strings them into cycles of even length. Taking every other
    edge of a cycle halves every node's edges, and five rounds of that give the colours.
    """
    colours = np.zeros_like(left)
    for _ in range(5):
        at_left, at_right = (_pair_up(32 * nodes + colours) for nodes in (left, right))
        # Going two edges at a time visits one half of a cycle, which its least edge identifies.
        least, ahead = np.arange(len(left)), at_right[at_left]
        for _ in range(len(left).bit_length()):
            least, ahead = np.minimum(least, least[ahead]), ahead[ahead]
        colours = 2 * colours + (least > least[at_left])
    return colours


def _pair_up(keys: Array) -> Array:
    """For each element, another with the same key."""
    order = np.argsort(keys.astype(np.uint16), kind="stable")
    partners = np.empty_like(order)
    partners[order] = order.reshape(-1, 2)[:, ::-1].ravel()
    return partners
