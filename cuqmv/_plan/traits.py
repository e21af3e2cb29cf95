"""What a format asks of the kernels: how it is dequantized, and the registers that takes."""

from cuqmv._arrays import FLOAT16
from cuqmv._formats.fields import NO_OFFSET, TILE_K, Fixed, Floats, Integers, Stepped
from cuqmv._formats.format import STRIP_CHANNELS, Format
from cuqmv._formats.tables import FloatTable
from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan.costs import GemmCosts
from cuqmv._plan.work import Work

_HEAVY_FIELD_BYTES = 512  # A tile's fields take this much with 16 groups of 16 bits each.

# Each decoder adds this many instructions to a warp's work on a tile of the GEMM, as counted in the
# SASS for sm_90.
_BYTE_TABLE_INSTRUCTIONS, _FLOAT_TABLE_INSTRUCTIONS, _PICKING_INSTRUCTIONS = 110, 210, -195


def in_pairs(work: Work) -> bool:
    """Whether the GEMM works out weights in 16 bits. See kernels_cu/gemm/weights.cuh."""
    is_integer = isinstance(work.format.zeros, Fixed | Integers)
    is_integer &= not isinstance(work.format.table, FloatTable)
    return is_integer and work.format.offsets == NO_OFFSET and work.terms == 1


def can_be_bare(work: Work) -> bool:
    """Whether kernels_cu/gemm/bare_loop.cuh can run it. Smaller groups would gain nothing."""
    is_plain = in_pairs(work) and not work.format.is_float
    return is_plain and work.format.tile_groups <= 8


def bare_instructions(work: Work, rows: float, c: GemmCosts) -> float:
    """A warp's instructions for one tile of the bare loop."""
    scaling = rows / 2 * work.format.tile_groups
    return c.bare_instructions + _decoding_instructions(work.format, c) + scaling


def can_be_factored(work: Work) -> bool:
    """Whether kernels_cu/gemm/factored.cuh can run it, and saves instructions."""
    format = work.format
    if work.terms > 1 or format.is_float:
        return False
    if not isinstance(format.scales, Stepped):
        return in_pairs(work) and format.tile_groups <= 2 and work.dtype != FLOAT16
    has_spare_bits = format.bits in (4, 5) and format.scales.integers.bits <= 6 and not format.table
    return in_pairs(work) or (has_spare_bits and format.zeros == Fixed(0) and work.dtype != FLOAT16)


def factored_instructions(work: Work, rows: float, c: GemmCosts) -> float:
    """A warp's instructions for one tile with the factored dequantizer."""
    format = work.format
    instructions = c.factored_instructions + _decoding_instructions(format, c)
    instructions += c.offset_instructions if format.offsets != NO_OFFSET else 0
    spans = 1 if isinstance(format.scales, Stepped) else format.tile_groups
    return instructions + rows / 2 * spans


def is_slow_to_decode(format: Format) -> bool:
    """Whether a matvec with half of each SM decodes more slowly than the memory delivers."""
    return format.table is not None or format.bits < 4


def has_stepped_tile(format: Format) -> bool:
    """Whether the format has a shift, and can take kernels_cu/matvec/stepped_tile.cuh."""
    fields = format.scales, format.offsets
    are_small = all(isinstance(f, Stepped) and f.integers.bits == 4 for f in fields)
    return are_small and format.tile_groups == 16 and format.bits <= 4


def dequantizing_instructions(work: Work, c: GemmCosts) -> float:
    """A warp's instructions to dequantize one tile in the GEMM."""
    if work.format.is_float:
        return c.float_format_instructions
    instructions = c.pairs_instructions if in_pairs(work) else c.floats_instructions
    if work.format.bits == 2 and work.terms == 1 and not (work.format.table or in_pairs(work)):
        instructions += _PICKING_INSTRUCTIONS
    return instructions + _decoding_instructions(work.format, c)


def _decoding_instructions(format: Format, c: GemmCosts) -> float:
    """What wide codes, a table and groups add to a tile, in any of the GEMM's loops."""
    instructions = c.wide_instructions if format.bits > 4 else 0
    if format.table:
        is_float = isinstance(format.table, FloatTable)
        instructions += _FLOAT_TABLE_INSTRUCTIONS if is_float else _BYTE_TABLE_INSTRUCTIONS
    return instructions + c.group_instructions * format.tile_groups


def has_many_scales(format: Format) -> bool:
    return is_bulky(format) or _field_bytes(format) >= _HEAVY_FIELD_BYTES


def has_heavy_fields(format: Format) -> bool:
    """Whether a tile's scales take so many registers that a kernel must run fewer warps."""
    return _field_bytes(format) > _HEAVY_FIELD_BYTES


def is_bulky(format: Format) -> bool:
    """Whether the GEMM's dequantizing takes more registers than usual."""
    is_rich = format.has_shift or _field_bytes(format) >= _HEAVY_FIELD_BYTES
    return has_heavy_fields(format) or (format.tile_groups > 8 and is_rich)


def is_tight(work: Work, rows: int, folds: int, segments: int) -> bool:
    """Whether a matvec reads a tile's scales a few at a time. A norm leaves it fewer registers."""
    is_rich = work.format.has_shift or (segments > 1 and work.format.tile_groups > 8)
    is_full = rows <= 4 and folds <= 2
    return has_heavy_fields(work.format) or (work.norms and is_rich and is_full)


def _field_bytes(format: Format) -> int:
    return tile_bytes(format) - STRIP_CHANNELS * TILE_K * format.bits // 8


def has_float_zero(format: Format) -> bool:
    """Whether the zero is a float, or has to be joined with an offset in one."""
    if format.offsets == NO_OFFSET:
        return isinstance(format.zeros, Floats | Stepped)
    return format.zeros != Fixed(0)
