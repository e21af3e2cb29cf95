"""Limits that keep kernels from spilling.

They are no laws, but what NVRTC 12.9 and 13 were found to need. The tests compile the cases that
come nearest to each limit, and `make spills` compiles them all.
"""

from cuqmv._formats.format import NO_OFFSET, STRIP_CHANNELS, TILE_K, Fixed, Floats, Format, Stepped
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan.work import Work
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.structs import constant

# A kernel is compiled for the most warps that an SM may hold. With 20, 16 and 12 of them, a thread
# starts with 96, 128 and 168 registers. A wgmma consumer then takes these, once the producers have
# given all but a few of theirs away.
DONATED_REGISTERS = {20: 112, 16: 160, 12: 232}
PRODUCER_REGISTERS = constant("kProducerRegisters", 32)

_HEAVY_FIELD_BYTES = 512  # Of a tile: 16 groups with 16 bits each.
_LEAST_BESIDE_SUMS = 48  # Registers, in which one step of a format with 16 groups just fits.


def has_heavy_fields(format: Format) -> bool:
    """Whether a tile's scales take so many registers that a kernel needs a larger share."""
    return _field_bytes(format) > _HEAVY_FIELD_BYTES


def is_bulky(format: Format) -> bool:
    """Whether the GEMM's dequantizing takes more registers than usual."""
    is_rich = format.has_shift or _field_bytes(format) >= _HEAVY_FIELD_BYTES
    return has_heavy_fields(format) or (format.tile_groups > 8 and is_rich)


def is_tight(work: Work, rows: int, folds: int, segments: int) -> bool:
    """Whether a matvec reads a tile's scales a few at a time. A norm leaves it fewer registers."""
    is_rich = work.format.has_shift or (segments > 1 and work.format.tile_groups > 8)
    return has_heavy_fields(work.format) or (work.norms and is_rich and rows <= 4 and folds <= 2)


def matvec_warps(work: Work, rows: int, facts: Facts) -> int:
    if facts.capability != 90 or has_heavy_fields(work.format):
        return 12
    if rows <= 8:
        return 20
    return 12 if work.joined > 1 and _has_float_zero(work.format) else 16


def wgmma_warps(work: Work, rows: int) -> int:
    """Routed kernels have no registers to give away, since their producers hold the rows."""
    if is_bulky(work.format) or work.mixed:
        rows += 32
    if work.experts:
        rows += 128
    return 20 if rows <= 128 else 16 if rows <= 192 else 12


def wgmma_steps(format: Format, rows: int, registers: int) -> int:
    """The products that are started together. Where sums and scales leave no room for two, the
    compiler would make every wgmma wait for the one before."""
    return 1 if format.tile_groups > 8 and registers == rows // 2 + _LEAST_BESIDE_SUMS else 2


def most_wgmma_rows(work: Work) -> int:
    return 128 if work.experts else 256


def most_mma_rows(work: Work, facts: Facts) -> int:
    """Times a warp's strips. Totals for a second term, many scales or routed rows leave fewer."""
    if work.terms > 1:
        return 64
    # Of the cards before Blackwell, sm_86 and sm_89 need the most registers for the same code.
    is_short = facts.capability >= 100 or (facts.capability in (86, 89) and work.format.has_shift)
    has_many_scales = is_bulky(work.format) or _field_bytes(work.format) >= _HEAVY_FIELD_BYTES
    return 96 if is_short or has_many_scales or work.experts or work.mixed else 128


def _field_bytes(format: Format) -> int:
    return tile_bytes(format) - STRIP_CHANNELS * TILE_K * format.bits // 8


def _has_float_zero(format: Format) -> bool:
    """Whether the zero is a float, or has to be joined with an offset in one."""
    if format.offsets == NO_OFFSET:
        return isinstance(format.zeros, Floats | Stepped)
    return format.zeros != Fixed(0)
