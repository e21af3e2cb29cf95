"""Weight formats: weight = scale * (value - zero) + offset.

A format is a code width, a group size, and a field that says how each of the three numbers of a
group is stored. The value is the code itself, the code's entry in a table, or the E4M3 float
that the code spells.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT16, FLOAT32, DType, named_dtype, number
from cuqmv._formats.fields import (
    E4M3,
    E8M0,
    NO_OFFSET,
    TILE_K,
    WHOLE_ROW,
    Field,
    Fixed,
    Floats,
    Integers,
    Plane,
    Stepped,
    StripFloats,
)
from cuqmv._formats.tables import FP4, IQ4, NF4, TWICE_E2M1, ByteTable, FloatTable

STRIP_CHANNELS = 16
WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (16, 32, 64, 128, 256, WHOLE_ROW)

FLOAT_NAMES = "float16", "bfloat16"
FP8_NAMES = "fp8", "mxfp8"
LARGEST_E4M3 = 448
_NO_FIELDS = TILE_K, Fixed(1), Fixed(0), NO_OFFSET  # With the group size.
_INTEGERS = "U4", "U6", "I6", "U8", "I8"  # Those of kernels_cu/format/fields.cuh.


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    group_size: int
    scales: Field
    zeros: Field
    offsets: Field = NO_OFFSET
    table: ByteTable | FloatTable | None = None

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise ValueError(f"the kernels cannot run {self}: {problem}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of release 0.1.0 also holds that release's cached properties, which may be stale.
        vars(self).update({name: state[name] for name in state.keys() & self.__dataclass_fields__})

    def _problems(self) -> Iterator[str]:
        if self.is_float:
            if (
                self.name not in FLOAT_NAMES
                or (self.group_size, *self.fields.values()) != _NO_FIELDS
            ):
                yield "16-bit weights are float16 or bfloat16, and have no fields"
            return
        if self.bits not in WIDTHS:
            yield f"codes have {' or '.join(map(str, WIDTHS))} bits"
        if self.group_size not in GROUP_SIZES:
            yield f"a group has {' or '.join(map(str, GROUP_SIZES))} columns"
        if isinstance(self.scales, Fixed):
            yield "scales must be stored"
        if isinstance(self.offsets, Fixed) and self.offsets != NO_OFFSET:
            yield "an offset is stored, or else it is 0"
        if self.is_fp8 and (
            (self.bits, self.zeros, self.offsets, self.table) != (8, Fixed(0), NO_OFFSET, None)
            or not isinstance(self.scales, Floats | E8M0)
        ):
            yield "E4M3 codes have 8 bits, and only scales, which are floats or powers of two"
        if self.table:
            yield from self._table_problems(self.table)
        # The GEMM needs code - zero to be exact in bfloat16.
        elif isinstance(self.zeros, Fixed) and not 0 <= self.zeros.value < 1 << self.bits:
            yield "a fixed zero is one of the codes"
        if isinstance(self.zeros, Integers) and self.zeros.signed:
            yield "integer zeros are unsigned"
        for name, field in self.fields.items():
            if isinstance(field, Floats) and not number(field.dtype):
                yield f"{name} are float16, bfloat16 or float32, if they are floats"
            if isinstance(field, E8M0 | E4M3) and name != "scales":
                yield f"{name} are not 8-bit floats"
            if isinstance(field, Stepped | E4M3) and self.group_size == WHOLE_ROW:
                yield f"{name} with a step for each {TILE_K} columns need groups within those"
            integers = field.integers if isinstance(field, Stepped) else field
            if isinstance(integers, Integers) and integers.element not in _INTEGERS:
                yield f"{name} are {' or '.join(_INTEGERS)}, if they are integers"
            if isinstance(integers, Integers) and integers.bits == 6 and self.tile_groups < 8:
                yield f"6-bit {name} are laid out for groups of 16 and 32 only"

    def _table_problems(self, table: ByteTable | FloatTable) -> Iterator[str]:
        if self.bits not in (3, 4) or len(table.entries) != 1 << self.bits:
            yield "a table has an entry for each code, of 3 or 4 bits"
        elif not table.can_be_decoded:
            yield "a table's entries are out of its decoder's range"
        most = max(table.entries) if isinstance(table, ByteTable) else 0
        if self.has_shift or not (isinstance(self.zeros, Fixed) and 0 <= self.zeros.value <= most):
            yield "a table has a fixed zero within its integers, or else 0, and no offset"

    @property
    def is_float(self) -> bool:
        """Whether the codes are the weights themselves, in the type that the name says."""
        return self.bits == 16

    @property
    def is_fp8(self) -> bool:
        """Whether the codes are E4M3 floats."""
        return self.name in FP8_NAMES

    @property
    def by_row(self) -> "Format":
        """The format of the plain layout, which has each row's own scales."""
        return (
            replace(self, scales=Floats(self.scales.dtype))
            if isinstance(self.scales, StripFloats)
            else self
        )

    @property
    def has_shift(self) -> bool:
        """Whether a group has more to it than a scale."""
        return not isinstance(self.zeros, Fixed) or self.offsets != NO_OFFSET

    @property
    def fields(self) -> dict[str, Field]:
        return {"scales": self.scales, "zeros": self.zeros, "offsets": self.offsets}

    @cached_property
    def planes(self) -> tuple[Plane, ...]:
        """In the order in which they lie in a tile."""
        planes = [Plane("codes", self.bits, 1, is_index=self.table is not None)]
        for name, field in self.fields.items():
            planes += field.planes(name, self.group_size)
        return tuple(planes)

    def row_bits(self, k: int) -> float:
        return sum(
            plane.bits * plane.length(k) / (STRIP_CHANNELS if plane.is_by_strip else 1)
            for plane in self.planes
        )

    @property
    def tile_groups(self) -> int:
        return 1 if self.group_size == WHOLE_ROW else TILE_K // self.group_size

    @cached_property
    def cuda(self) -> str:
        """The type in kernels_cu/format/format.cuh."""
        if self.is_float:
            return f"FloatFormat<{number(named_dtype(self.name))}>"
        fields = f"{self.scales}, {self.zeros}, {self.offsets}"
        decoder = "Fp8Codes" if self.is_fp8 else self.table or f"Codes<{self.bits}>"
        return f"Format<{decoder}, {self.group_size}, {fields}, {str(self.has_shift).lower()}>"

    def __hash__(self) -> int:
        return hash(self.cuda)  # Every call hashes its format, and a string remembers its hash.


_HALF = Floats(FLOAT16)
_SIX_BIT = Stepped(Integers(6))
_FOUR_BIT = Stepped(Integers(4))
_SIGNED_SIX_BIT = Stepped(Integers(6, signed=True))


def _by_name(*formats: Format) -> dict[str, Format]:
    return {format.name: format for format in formats}


def _mirrored(name: str, group_size: int, scales: Field, *sizes: int) -> Format:
    """A table of these sizes, and then of their negatives."""
    table = ByteTable.around(max(sizes), *sizes, *(-size for size in sizes))
    return Format(name, len(sizes).bit_length(), group_size, scales, Fixed(max(sizes)), table=table)


# ggml's types that `quantize` makes. The K-quants subtract their minimums; here the offsets' step
# carries that sign.
GGML_FORMATS = _by_name(
    Format("q4_0", 4, 32, _HALF, Fixed(8)),
    Format("q4_1", 4, 32, _HALF, Fixed(0), _HALF),
    Format("q5_0", 5, 32, _HALF, Fixed(16)),
    Format("q5_1", 5, 32, _HALF, Fixed(0), _HALF),
    Format("q8_0", 8, 32, _HALF, Fixed(128)),
    Format("q4_k", 4, 32, _SIX_BIT, Fixed(0), _SIX_BIT),
    Format("q5_k", 5, 32, _SIX_BIT, Fixed(0), _SIX_BIT),
    Format("q6_k", 6, 16, Stepped(Integers(8, signed=True)), Fixed(32)),
    Format("q2_k", 2, 16, _FOUR_BIT, Fixed(0), _FOUR_BIT),
    Format("q3_k", 3, 16, _SIGNED_SIX_BIT, Fixed(4)),
    Format("iq4_nl", 4, 32, _HALF, Fixed(128), table=IQ4),
    Format("iq4_xs", 4, 32, _SIGNED_SIX_BIT, Fixed(128), table=IQ4),
)
MXFP4 = Format("mxfp4", 4, 32, E8M0(), Fixed(12), table=TWICE_E2M1)
NVFP4 = Format("nvfp4", 4, 16, E4M3(), Fixed(12), table=TWICE_E2M1)
MXFP8 = Format("mxfp8", 8, 32, E8M0(), Fixed(0))
# These look up several weights at once in a grid, count in base 3, or have a single bit. Here each
# weight has a code of 2 bits or more.
WIDENED_FORMATS = _by_name(
    _mirrored("iq3_s", 32, _SIX_BIT, 1, 3, 5, 7, 9, 11, 13, 15),
    _mirrored("iq3_xxs", 32, Stepped(Integers(6), 4), 4, 12, 20, 28, 36, 44, 52, 62),
    _mirrored("iq2_s", 16, Stepped(Integers(6), 8), 8, 25, 43, 43),
    _mirrored("iq2_xs", 16, Stepped(Integers(6), 8), 8, 25, 43, 43),
    _mirrored("iq2_xxs", 32, Stepped(Integers(6), 8), 8, 25, 43, 43),
    _mirrored("iq1_m", 16, Stepped(Integers(4), 8), -7, 1, 9, 9),
    Format("iq1_s", 2, 32, _FOUR_BIT, _FOUR_BIT),
    Format("tq1_0", 2, 256, _HALF, Fixed(1)),
    Format("q1_0", 2, 128, _HALF, Fixed(1)),
)
GGUF_FORMATS = (
    GGML_FORMATS
    | _by_name(MXFP4, NVFP4, Format("tq2_0", 2, 256, _HALF, Fixed(1)))
    | _by_name(Format("q2_0", 2, 64, _HALF, Fixed(1)))
    | WIDENED_FORMATS
)
# With their usual group size.
BITSANDBYTES_FORMATS = _by_name(
    Format("nf4", 4, 64, Floats(FLOAT32), Fixed(0), table=NF4),
    Format("fp4", 4, 64, Floats(FLOAT32), Fixed(0), table=FP4),
)
INT_FORMATS = {f"int{bits}": bits for bits in WIDTHS}
FLOAT_FORMATS = {name: Format(name, 16, *_NO_FIELDS) for name in FLOAT_NAMES}
FORMATS = (*INT_FORMATS, *GGML_FORMATS, *FLOAT_FORMATS)  # Those that `quantize` makes.


def nvfp4(power: int) -> Format:
    """With scales that are multiplied (1) or divided (-1) by a factor, or have none (0)."""
    return replace(NVFP4, scales=E4M3(power))


def fp8(group_size: int, scales: DType) -> Format:
    return Format("fp8", 8, group_size, Floats(scales), Fixed(0))


def block_size(format: Format) -> int:
    """The fewest columns that can be cut off with their fields: a block, in a ggml format."""
    return max(plane.covers for plane in format.planes if not plane.is_repeated)


def check_group_size(group_size: object, k: int) -> int:
    """One of GROUP_SIZES, or an error. A group of K columns is the whole row."""
    if isinstance(group_size, bool) or not isinstance(group_size, int | np.integer):
        raise TypeError(f"group_size is {group_size!r}; it must be an integer")
    if group_size in GROUP_SIZES:
        return int(group_size)
    if group_size == k:
        return WHOLE_ROW
    raise ValueError(
        f"group_size is {group_size}; it must be 16, 32, 64, 128, 256, or -1 for the whole row"
    )
