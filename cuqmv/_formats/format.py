"""Weight formats: weight = scale * (code - zero) + offset.

A format is a code width, a group size, and a field that says how each of the three numbers of a
group is stored. Every field class has a twin of the same name in kernels_cu/format/fields.cuh.
Each lists its planes, decodes them to float32 on the CPU, and bounds its values on any device.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from cuqmv._arrays import FLOAT16, Array, DType, ceil_div, number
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
        # As integers, since on a GPU CuPy takes subnormals for zero.
        bits = from_bytes(streams[name], f"u{self.dtype.itemsize}")
        return float(np.array(int((bits << 1).max()) >> 1, bits.dtype).view(self.dtype))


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


@dataclass(frozen=True)
class Format:
    name: str
    bits: int
    group_size: int
    scales: Field
    zeros: Field
    offsets: Field = NO_OFFSET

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
        return (
            f"Format<{self.bits}, {self.group_size}, {self.scales}, {self.zeros}, {self.offsets}>"
        )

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
FORMAT_NAMES = (*INT_FORMATS, *GGML_FORMATS)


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
