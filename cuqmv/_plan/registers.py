"""Limits that keep kernels from spilling.

The limits are empirical: they are what NVRTC 12.9 and 13 need. The tests compile the cases that
come nearest to each limit, and `make spills` compiles them all.
"""

from cuqmv._arrays import FLOAT32
from cuqmv._plan.traits import (
    can_be_factored,
    has_float_zero,
    has_heavy_fields,
    has_many_scales,
    is_bulky,
)
from cuqmv._plan.work import Store, Work
from cuqmv._runtime.facts import Facts

# A kernel is compiled for the most warps that an SM may hold. With 20, 16 and 12 of them, a thread
# starts with 96, 128 and 168 registers. With wgmma, producers then give registers to consumers, and
# this table has the resulting (consumer's, producer's) counts.
WGMMA_SHARES = {20: (112, 32), 16: (160, 32), 12: (232, 32)}

_LEAST_BESIDE_SUMS = 48  # One step of a format with 16 groups just fits into this many registers.


def matvec_warps(work: Work, rows: int, facts: Facts) -> int:
    if facts.capability != 90 or has_heavy_fields(work.format):
        return 12
    is_crowded = work.norms and work.mixed  # Each segment brings its own code for the norm.
    if rows <= (4 if is_crowded else 8):
        return 20
    return 12 if work.joined > 1 and has_float_zero(work.format) else 16


def grouped_warps(work: Work, facts: Facts) -> int:
    if work.terms > 1 and work.joined > 1 and has_float_zero(work.format):
        return 12
    return matvec_warps(work, 8, facts)


def wgmma_warps(work: Work, rows: int) -> int:
    if work.terms > 1:  # It has separate totals, and two terms of each weight.
        rows = 2 * rows + 32
    if is_bulky(work.format) or work.mixed:
        rows += 32
    if work.experts:  # Its several main loops leave the compiler less freedom.
        is_rich = work.format.tile_groups > 8 or work.format.table is not None
        most = 32 if is_rich and work.store is Store.GATED else 64
        return 20 if rows <= most else 16 if rows <= 144 else 12
    if work.store is Store.ACTIVATED and 64 < rows <= 128:
        rows += 64
    return 20 if rows <= 128 else 16 if rows <= 192 else 12


def wgmma_steps(work: Work, rows: int, registers: int) -> int:
    """The number of wgmmas that are issued as one batch. Where sums and scales leave no room for
    two, the compiler would make every wgmma wait for the one before."""
    format = work.format
    if work.terms > 1:
        return 1
    is_crowded = work.experts > 0 or work.mixed or work.store is Store.ACTIVATED or is_bulky(format)
    is_crowded |= work.result == FLOAT32
    if can_be_factored(work) and format.tile_groups <= 8 and not is_crowded and rows <= 32:
        return 4
    is_rich = format.tile_groups > 8 or (format.bits == 2 and format.has_shift)
    return 1 if is_rich and registers <= rows // 2 + _LEAST_BESIDE_SUMS else 2


def mma_sums_fit(work: Work, rows: int, warp_strips: int, facts: Facts) -> bool:
    """Whether a warp's sums fit into its registers. Less room is left by float32's separate totals,
    by many scales, by experts, segments or an activation, and by wide codes with a shift."""
    if work.terms > 1:
        return rows <= 64 and warp_strips == 1
    has_small_groups = work.format.tile_groups > 8
    if not facts.is_hopper_or_later and (work.mixed or (work.experts and has_small_groups)):
        return rows * warp_strips <= 64
    is_crowded = has_small_groups or has_many_scales(work.format)
    is_crowded |= work.experts > 0 or work.mixed or work.store is Store.ACTIVATED
    is_crowded |= work.format.has_shift and work.format.bits > 4
    # Cards after sm_80 need more registers for the same code.
    return rows * warp_strips <= (96 if is_crowded or facts.capability > 80 else 128)
