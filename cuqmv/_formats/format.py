"""Weight formats: weight = scale * (code - zero) + offset.

A format is a code width, a group size, and a field that says how each of the three numbers of a
group is stored. Every field class has a twin of the same name in kernels_cu/format/fields.cuh.
Each lists its planes, decodes them to float32 on the CPU, and bounds its values on any device.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from cuqmv._arrays import FLOAT16, Array, DType, ceil_div, named_dtype, number
from cuqmv._formats.bitstream import from_bytes, from_stream, stream_bytes

STRIP_CHANNELS = 16
TILE_K = 256
WHOLE_ROW = -1
WIDTHS = (4, 5, 6, 8)
GROUP_SIZES = (16, 32, 64, 128, 256, WHOLE_ROW)


class Plane(NamedTuple):
    """One stored array of a weight: a value of `bits` bits for every `covers` columns."""

    name: str
    bits: int
    covers: int

    def length(self, k: int) -> int:
        return 1 if self.covers == WHOLE_ROW else ceil_div(k, self.covers)

    def row_bytes(self, k: int) -> int:
        return stream_bytes(self.length(k), self.bits)


@dataclass(frozen=True)
class Fixed:
    """The same integer in every group."""

    value: int

    def __str__(self) -> str:
        return f"Fixed<{self.value}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return []

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        return np.full((1, 1), self.value, np.float32)

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        return self.value


@dataclass(frozen=True)
class Floats:
    dtype: DType

    def __str__(self) -> str:
        return f"Floats<{number(self.dtype)}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return [Plane(name, 8 * self.dtype.itemsize, group_size)]

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        return from_bytes(streams[name], self.dtype).astype(np.float32)

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        # As integers, since on a GPU CuPy takes subnormals for zero. A value that is not finite
        # spoils only its own channel, and must not decide how the others are scaled.
        bits = from_bytes(streams[name], f"u{self.dtype.itemsize}")
        sizes, infinity = bits << 1, int(np.array(np.inf, self.dtype).view(bits.dtype)) << 1
        if (largest := int(sizes.max())) >= infinity:
            largest = int((sizes * (sizes < infinity)).max())
        return float(np.array(largest >> 1, bits.dtype).view(self.dtype))


@dataclass(frozen=True)
class Integers:
    bits: int
    signed: bool = False

    @property
    def element(self) -> str:
        return f"{'I' if self.signed else 'U'}{self.bits}"

    def __str__(self) -> str:
        return f"Integers<{self.element}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return [Plane(name, self.bits, group_size)]

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        (plane,) = self.planes(name, group_size)
        values = from_stream(streams[name], self.bits, plane.length(k))
        return (values.view(np.int8) if self.signed else values).astype(np.float32)

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        return 1 << self.bits


@dataclass(frozen=True)
class Stepped:
    """An integer for each group, times a float16 step for each 256 columns."""

    integers: Integers

    def __str__(self) -> str:
        return f"Stepped<{self.integers.element}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return [*self.integers.planes(name, group_size), Plane(f"{name}_steps", 16, TILE_K)]

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        values = self.integers.decode(streams, name, group_size, k)
        steps = Floats(FLOAT16).decode(streams, f"{name}_steps", TILE_K, k)
        return values * steps.repeat(TILE_K // group_size, axis=1)[:, : values.shape[1]]

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        return self.integers.bound(streams, name) * Floats(FLOAT16).bound(streams, f"{name}_steps")


Field: TypeAlias = Fixed | Floats | Integers | Stepped
NO_OFFSET = Fixed(0)
FLOAT_NAMES = "float16", "bfloat16"
_NO_FIELDS = TILE_K, Fixed(1), Fixed(0), NO_OFFSET  # With the group size.
_INTEGERS = "U4", "U6", "U8", "I8"  # Those of kernels_cu/format/fields.cuh.


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    group_size: int
    scales: Field
    zeros: Field
    offsets: Field = NO_OFFSET

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise ValueError(f"the kernels cannot run {self}: {problem}")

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
        # The GEMM needs code - zero to be exact in bfloat16.
        if isinstance(self.zeros, Fixed) and not 0 <= self.zeros.value < 1 << self.bits:
            yield "a fixed zero is one of the codes"
        if isinstance(self.zeros, Integers) and self.zeros.signed:
            yield "integer zeros are unsigned"
        for name, field in self.fields.items():
            if isinstance(field, Floats) and not number(field.dtype):
                yield f"{name} are float16, bfloat16 or float32, if they are floats"
            if isinstance(field, Stepped) and self.group_size == WHOLE_ROW:
                yield f"{name} with a step for each {TILE_K} columns need groups within those"
            integers = field.integers if isinstance(field, Stepped) else field
            if isinstance(integers, Integers) and integers.element not in _INTEGERS:
                yield f"{name} are {' or '.join(_INTEGERS)}, if they are integers"
            if isinstance(integers, Integers) and integers.bits == 6 and self.tile_groups != 8:
                yield f"6-bit {name} are laid out for groups of 32 only"

    @property
    def is_float(self) -> bool:
        """Whether the codes are the weights themselves, in the type that the name says."""
        return self.bits == 16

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
        planes = [Plane("codes", self.bits, 1)]
        for name, field in self.fields.items():
            planes += field.planes(name, self.group_size)
        return tuple(planes)

    @property
    def tile_groups(self) -> int:
        return 1 if self.group_size == WHOLE_ROW else TILE_K // self.group_size

    @cached_property
    def cuda(self) -> str:
        """The type in kernels_cu/format/format.cuh."""
        if self.is_float:
            return f"FloatFormat<{number(named_dtype(self.name))}>"
        fields = f"{self.scales}, {self.zeros}, {self.offsets}"
        return f"Format<{self.bits}, {self.group_size}, {fields}, {str(self.has_shift).lower()}>"

    def __hash__(self) -> int:
        return hash(self.cuda)  # Every call hashes its format, and a string remembers its hash.


_HALF = Floats(FLOAT16)
_SIX_BIT = Stepped(Integers(6))

# The K-quants subtract their minimums; here the offsets' step carries that sign.
GGML_FORMATS = {
    format.name: format
    for format in (
        Format("q4_0", 4, 32, _HALF, Fixed(8)),
        Format("q4_1", 4, 32, _HALF, Fixed(0), _HALF),
        Format("q5_0", 5, 32, _HALF, Fixed(16)),
        Format("q5_1", 5, 32, _HALF, Fixed(0), _HALF),
        Format("q8_0", 8, 32, _HALF, Fixed(128)),
        Format("q4_k", 4, 32, _SIX_BIT, Fixed(0), _SIX_BIT),
        Format("q5_k", 5, 32, _SIX_BIT, Fixed(0), _SIX_BIT),
        Format("q6_k", 6, 16, Stepped(Integers(8, signed=True)), Fixed(32)),
    )
}
INT_FORMATS = {f"int{bits}": bits for bits in WIDTHS}
FLOAT_FORMATS = {name: Format(name, 16, *_NO_FIELDS) for name in FLOAT_NAMES}
FORMATS = (*INT_FORMATS, *GGML_FORMATS, *FLOAT_FORMATS)  # Those that `quantize` makes.


def block_size(format: Format) -> int:
    """The columns that one block of a ggml format spans."""
    return max(plane.covers for plane in format.planes)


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
