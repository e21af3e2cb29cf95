"""Which kernels of kernels_cu/gemm/ serve a work, whatever its plan."""

from collections.abc import Sequence
from typing import NamedTuple

from cuqmv._arrays import number
from cuqmv._formats.tables import FloatTable
from cuqmv._plan import registers, traits
from cuqmv._plan.work import Work, product_kernel
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel

_MMA_WARPS = 12


class Tiling(NamedTuple):
    """What one kernel is compiled for."""

    rows: int  # An output tile has this many rows of x.
    warp_strips: int = 1
    streams: bool = False  # See kernels_cu/gemm/stream_k.cuh.


_WGMMA_TILINGS = [Tiling(rows) for rows in range(32, 257, 32)]
_STREAMING_TILINGS = [Tiling(rows, streams=True) for rows in (32, 64)]
_WGMMA_TILINGS_OF_EXPERTS = [Tiling(rows) for rows in (32, 64, 96, 128, 144)]  # More would spill.
_MMA_TILINGS = [Tiling(32), Tiling(64), Tiling(96), Tiling(32, 2), Tiling(64, 2)]


def all_tilings(work: Work, facts: Facts) -> list[Tiling]:
    """The tilings whose sums fit into the registers."""
    if not uses_wgmma(work, facts):
        return [t for t in _MMA_TILINGS if registers.mma_sums_fit(work, *t[:2], facts)]
    if work.experts:
        return _WGMMA_TILINGS_OF_EXPERTS
    if work.terms > 1:
        return [t for t in _WGMMA_TILINGS if t.rows <= 128]
    return _WGMMA_TILINGS if work.mixed else _WGMMA_TILINGS + _STREAMING_TILINGS


def kernel(works: Sequence[Work], tiling: Tiling, facts: Facts) -> Kernel:
    works = [work._replace(mixed=len(works) > 1) for work in works]
    warps = min(most_warps(work, tiling, facts) for work in works)

    def job(work: Work) -> str:
        source = "XByTma" if x_by_tma(work, facts) else "XByThreads"
        if _gathers(work):
            source = "XGathered"
        loop, streams = _loop(work, tiling, warps, facts), ", true" if tiling.streams else ""
        return f"Gemm<{loop}, {source}, {work.cuda_routing_and_store}, {facts.card}{streams}>"

    return product_kernel("gemm/gemm.cuh", warps, map(job, works), uses_wgmma(works[0], facts))


def _loop(work: Work, tiling: Tiling, warps: int, facts: Facts) -> str:
    types = f"{work.format.cuda}, {number(work.dtype)}"
    if work.format.is_float:
        weights = f"FloatConverter<{types}>"
    elif is_factored(work, tiling):
        weights = f"FactoredDequantizer<{types}>"
    else:
        weights = f"Dequantizer<{types}, {str(traits.in_pairs(work)).lower()}>"
    if not uses_wgmma(work, facts):
        return f"MmaLoop<{weights}, {tiling.rows}, {tiling.warp_strips}>"
    taken, left = registers.WGMMA_SHARES[warps]
    if is_bare(work, tiling, facts):
        return f"BareLoop<{types}, {tiling.rows}, {taken}, {left}>"
    steps = registers.wgmma_steps(work, tiling.rows, taken)
    return f"WgmmaLoop<{weights}, {tiling.rows}, {taken}, {left}, {steps}>"


def adding_kernel(work: Work) -> Kernel:
    """The kernel that adds the partial sums that a GEMM has left in scratch memory."""
    return Kernel("gemm/partial_sums.cuh", f"add_partial_sums<{work.cuda_store}, {work.terms}>")


def may_split(work: Work, tiling: Tiling) -> bool:
    """The kernel's kMaySplit: large batches of experts leave no registers for split-K."""
    return not tiling.streams and (not work.experts or tiling.rows <= 64)


def may_leave_sums(work: Work, facts: Facts) -> bool:
    """The kernel's kMayLeaveSums. Experts have enough output tiles without split-K."""
    return not facts.is_hopper_or_later and not work.experts


def uses_wgmma(work: Work, facts: Facts) -> bool:
    """Experts, and a table of floats, leave no registers for the separate totals of float32."""
    is_crowded = work.experts > 0 or isinstance(work.format.table, FloatTable)
    return facts.wgmma and facts.capability == 90 and not (is_crowded and work.terms > 1)


def can_share_kernel(works: Sequence[Work], facts: Facts) -> bool:
    """With wgmma, a kernel's warps have other numbers of registers."""
    return len({uses_wgmma(work, facts) for work in works}) == 1


def is_bare(work: Work, tiling: Tiling, facts: Facts) -> bool:
    if not (uses_wgmma(work, facts) and traits.can_be_bare(work)):
        return False
    return _deciding_rows(work, tiling) <= (64 if work.format.tile_groups < 8 else 32)


def is_factored(work: Work, tiling: Tiling) -> bool:
    """is_bare takes precedence. Above 160 rows, rescaling the sums costs more than it saves."""
    return traits.can_be_factored(work) and _deciding_rows(work, tiling) <= 160


def _deciding_rows(work: Work, tiling: Tiling) -> int:
    """The main loops round differently, so all tilings of an invariant call take the loop of its
    most tokens. Invariant experts have only one tiling."""
    if work.is_invariant and not work.experts:
        return (work.bound or work).tokens
    return tiling.rows


def x_by_tma(work: Work, facts: Facts) -> bool:
    return facts.is_hopper_or_later and not _gathers(work)


def _gathers(work: Work) -> bool:
    return work.experts > 0 and work.gathers


def most_warps(work: Work, tiling: Tiling, facts: Facts) -> int:
    if not uses_wgmma(work, facts):
        return _MMA_WARPS
    if tiling.rows > 32 and is_bare(work, tiling, facts) and (work.experts or work.mixed):
        return 16  # The bare loop holds each group's sums beside the totals.
    return registers.wgmma_warps(work, tiling.rows)
