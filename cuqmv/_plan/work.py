"""The input of every planner: a description of one segment of a product."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from cuqmv._arrays import FLOAT16, FLOAT32, DType, ceil_div, number
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.format import Format
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._runtime.jit import Kernel


class XSource(StrEnum):
    PLAIN = "plain"
    SCATTERED = "scattered"  # The matvec itself puts x into an act-order weight's order.
    PREPARED = "prepared"  # A kernel just before has reordered it, or normed it.
    NORMED = "normed"  # A kernel just before has normed it as the matvec itself would, bit for bit.


class Store(StrEnum):
    """The structs in kernels_cu/product/stores.cuh."""

    BARE = "Bare"
    LINEAR = "Linear"
    ACTIVATED = "Activated"
    GATED = "Gated"


class Bound(NamedTuple):
    """What a GEMM keeps from the plan of an invariant call's most tokens."""

    tokens: int
    splits: tuple[int, ...]  # See GemmPlan.splits.


class Work(NamedTuple):
    """The source of x, the routing (`experts`) and the store are independent choices."""

    format: Format
    dtype: DType
    tokens: int  # Rows of the result.
    strips: int  # The strips of all parts together. With experts, those of a single expert.
    k: int
    x_source: XSource = XSource.PLAIN
    norms: bool = False  # Whether the matvec itself works out the RMS norm of x.
    experts: int = 0  # It is 0 for a dense layer.
    batch_tokens: int = 0  # The most rows in a batch of one expert, or 0 if rows are not sorted.
    gathers: bool = True  # With experts: whether x's rows are gathered by index, or already sorted.
    scatters: bool = True  # With experts: whether y's rows are scattered by index, or stay sorted.
    store: Store = Store.LINEAR
    result: DType | None = None  # The result's dtype, or None for that of x.
    mixed: bool = False  # Whether this stands for several segments of one kernel.
    is_invariant: bool = False  # If so, the GEMM's tilings or the matvec's folds give equal bits.
    # These two fix the order of the sums to that of a call with more tokens.
    folds: int | None = None  # Forces the matvec's folds: see kernels_cu/matvec/rows.cuh.
    bound: Bound | None = None  # Forces the GEMM, with this order of its sums.

    @property
    def joined(self) -> int:
        """The strips that make one result, and so must stay in one block."""
        return 2 if self.store is Store.GATED else 1

    @property
    def defers_factors(self) -> bool:
        """Whether the kernel before leaves the norm's factors: see kernels_cu/product/norm.cuh."""
        return self.x_source is XSource.NORMED and self.dtype != FLOAT16

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, TILE_K)

    @property
    def terms(self) -> int:
        return terms(self.dtype)

    @property
    def matrix_bytes(self) -> int:
        return self.strips * self.k_tiles * tile_bytes(self.format)

    @property
    def most_batches(self) -> int:
        """An upper bound: each expert, and the ids out of range, may end in a short batch."""
        return min(self.tokens // self.batch_tokens + self.experts + 1, self.tokens)

    @property
    def expected_experts(self) -> float:
        """The mean number of experts that get any row, if each row picks one at random."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.tokens)

    @property
    def expected_batches(self) -> float:
        """The mean number of batches. An expert with rows has one batch, and another for each
        multiple of the batch size that its rows exceed."""
        mean, size = self.tokens / self.experts, self.batch_tokens
        near = round(mean / size)
        limits = range(max(near - 2, 1), near + 3)
        chances = (math.erfc((i * size + 0.5 - mean) / math.sqrt(2 * mean)) / 2 for i in limits)
        return self.expected_experts + self.experts * (limits.start - 1 + sum(chances))

    @property
    def cuda_routing_and_store(self) -> str:
        sides = f"{self.gathers}, {self.scatters}".lower()
        routing = f"ByExpert<{sides}>" if self.experts else "InOrder"
        return f"{routing}, {self.cuda_store}"

    @property
    def cuda_store(self) -> str:
        return f"{self.store}<{number(self.result or self.dtype)}>"


def terms(dtype: DType) -> int:
    """The rows of 16-bit operands that stand for one token."""
    return 2 if dtype == FLOAT32 else 1


def log2(power: int) -> int:
    return power.bit_length() - 1


def product_kernel(
    header: str, most_warps: int, jobs: Iterable[str], needs_sm_90a: bool = False
) -> Kernel:
    """See kernels_cu/product/entry.cuh."""
    return Kernel(header, f"product<{most_warps}, {', '.join(jobs)}>", needs_sm_90a)
