"""The ways to store one number for each group: a scale, a zero or an offset.

Every class has a twin of the same name in kernels_cu/format/fields.cuh. Each lists its planes,
decodes them to float32 on the CPU, and bounds its values on any device.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from cuqmv._arrays import FLOAT16, FLOAT32, Array, DType, ceil_div, number
from cuqmv._formats.bitstream import from_bytes, from_stream, stream_bytes

TILE_K = 256
WHOLE_ROW = -1


class Plane(NamedTuple):
    """One stored array of a weight: a value of `bits` bits for every `covers` columns."""

    name: str
    bits: int
    covers: int
    is_index: bool = False  # Codes that index a table have another layout in a tile.
    is_repeated: bool = False  # A row has one value, which each of its tiles repeats.
    is_by_strip: bool = False  # A strip's rows are equal, and a tile holds only the first.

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
        # The values are compared as integers, since on a GPU CuPy takes subnormals for zero. A
        # value that is not finite spoils only its own channel, and must not decide how the others
        # are scaled.
        bits = from_bytes(streams[name], f"u{self.dtype.itemsize}")
        sizes, infinity = bits << 1, int(np.array(np.inf, self.dtype).view(bits.dtype)) << 1
        if (largest := int(sizes.max())) >= infinity:
            largest = int((sizes * (sizes < infinity)).max())
        return float(np.array(largest >> 1, bits.dtype).view(self.dtype))


@dataclass(frozen=True)
class StripFloats(Floats):
    """Floats that are equal in all rows of a strip. The plain layout repeats them."""

    def __str__(self) -> str:
        return f"StripFloats<{number(self.dtype)}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return [Plane(name, 8 * self.dtype.itemsize, group_size, is_by_strip=True)]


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
        if self.signed:
            values = (values << 8 - self.bits).view(np.int8) >> 8 - self.bits
        return values.astype(np.float32)

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        return 1 << self.bits


@dataclass(frozen=True)
class Stepped:
    """An integer for each group, times a float16 step for each 256 columns, over `divisor`."""

    integers: Integers
    divisor: int = 1  # A power of two.

    def __str__(self) -> str:
        return f"Stepped<{self.integers.element}, {self.divisor}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return [*self.integers.planes(name, group_size), Plane(f"{name}_steps", 16, TILE_K)]

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        values = self.integers.decode(streams, name, group_size, k)
        steps = Floats(FLOAT16).decode(streams, f"{name}_steps", TILE_K, k) / self.divisor
        return values * steps.repeat(TILE_K // group_size, axis=1)[:, : values.shape[1]]

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        step = Floats(FLOAT16).bound(streams, f"{name}_steps") / self.divisor
        return self.integers.bound(streams, name) * step


@dataclass(frozen=True)
class E8M0:
    """A byte e stands for 2 ** (e - 128). That is half its usual value, since MXFP4's table
    holds the E2M1 values doubled."""

    def __str__(self) -> str:
        return "E8M0"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        return [Plane(name, 8, group_size)]

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        return np.ldexp(np.float32(1), streams[name].astype(np.int32) - 128)

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        return 2.0 ** (int(streams[name].max()) - 128)


@dataclass(frozen=True)
class E4M3:
    """A byte is an 8-bit float, whose sign is ignored. It is halved, as E8M0 is.

    With a `power` of 1 or -1, it is multiplied or divided by a float32 factor for its row.
    """

    power: int = 0

    def __str__(self) -> str:
        return f"E4M3<{self.power}>"

    def planes(self, name: str, group_size: int) -> list[Plane]:
        factors = [Plane(f"{name}_factors", 32, TILE_K, is_repeated=True)] if self.power else []
        return [Plane(name, 8, group_size), *factors]

    def decode(self, streams: Mapping[str, Array], name: str, group_size: int, k: int) -> Array:
        values = from_e4m3(streams[name] & 127) / 2
        if not self.power:
            return values
        factors = from_bytes(streams[f"{name}_factors"], FLOAT32)
        factors = factors.repeat(TILE_K // group_size, axis=1)[:, : values.shape[1]]
        return values * factors if self.power > 0 else values / factors

    def bound(self, streams: Mapping[str, Array], name: str) -> float:
        largest = float(from_e4m3(np.array([int((streams[name] & 127).max())]))[0]) / 2
        if not self.power:
            return largest
        factors = from_bytes(streams[f"{name}_factors"], FLOAT32)
        return largest * float(abs(factors if self.power > 0 else 1 / factors).max())


def from_e4m3(codes: Array) -> Array:
    """As float32. The same sign, exponent and mantissa in a float16 stand for 2 ** -8 as much."""
    bits = codes.astype(np.uint16)
    return ((bits & 128) << 8 | (bits & 127) << 7).view(FLOAT16).astype(FLOAT32) * 256


Field: TypeAlias = Fixed | Floats | Integers | Stepped | E8M0 | E4M3
NO_OFFSET = Fixed(0)
