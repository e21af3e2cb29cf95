"""What both planners start from: one segment of a product."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from cuqmv._arrays import FLOAT32, DType, ceil_div, number
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.format import Format
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._runtime.jit import Kernel


class XSource(StrEnum):
    PLAIN = "plain"
    SCATTERED = "scattered"  # The matvec itself puts x into an act-order weight's order.
    PREPARED = "prepared"  # A kernel just before has reordered it, or normed it.


class Store(StrEnum):
    """The structs in kernels_cu/product/stores.cuh."""

    BARE = "Bare"
    LINEAR = "Linear"
    ACTIVATED = "Activated"
    GATED = "Gated"


class Work(NamedTuple):
    """The source of x, the routing (`experts`) and the store are independent choices."""

    format: Format
    dtype: DType
    tokens: int  # Rows of the result.
    strips: int  # Of all parts together, and with experts of one expert.
    k: int
    x_source: XSource = XSource.PLAIN
    norms: bool = False  # Whether the matvec itself works out the RMS norm of x.
    experts: int = 0  # With none, tokens go in order.
    batch_tokens: int = 0  # The most rows of one expert that go together, or 0 if none are grouped.
    gathers: bool = True  # With experts: whether x's rows lie apart, or else at their positions,
    scatters: bool = True  # and likewise y's.
    store: Store = Store.LINEAR
    result: DType | None = None  # If it is not x's dtype.
    mixed: bool = False  # Whether it stands for several segments of one kernel.
    is_invariant: bool = False  # If so, the GEMM's tilings must all give the same bits.
    # These two pin the order of the sums, to that of a call with more tokens.
    folds: int | None = None  # Of the matvec.
    splits: tuple[int, int] | None = None  # Of the GEMM, which it then takes: by warp and by block.

    @property
    def joined(self) -> int:
        """The strips that make one result, and so must stay in one block."""
        return 2 if self.store is Store.GATED else 1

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
        """Each expert, and the ids out of range, may end in a short one."""
        return min(self.tokens // self.batch_tokens + self.experts + 1, self.tokens)

    @property
    def expected_experts(self) -> float:
        """Those that get any row, if each row draws one at random."""
        return self.experts * (1 - (1 - 1 / self.experts) ** self.tokens)

    @property
    def expected_batches(self) -> float:
        """An expert has one more for each multiple of a batch that its rows exceed."""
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
