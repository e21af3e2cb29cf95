"""Look-up tables that codes index. Their decoders are in kernels_cu/format/tables.cuh."""

from dataclasses import dataclass

import numpy as np

from cuqmv._arrays import FLOAT16, FLOAT32, Array, named_dtype


@dataclass(frozen=True)
class ByteTable:
    """A table of 8 or 16 integers. The format's zero is subtracted from an entry."""

    entries: tuple[int, ...]

    @classmethod
    def around(cls, zero: int, *values: int) -> "ByteTable":
        return cls(tuple(zero + value for value in values))

    @property
    def can_be_decoded(self) -> bool:
        first, last = self.entries[:8], self.entries[8:]
        if last and min(first) > 0 and max(first) <= 128 <= min(last) and max(last) < 256:
            return True
        return min(self.entries) >= 0 and max(self.entries) < 128

    def __str__(self) -> str:
        return f"ByteTable<{len(self.entries).bit_length() - 1}, {_bytes(np.array(self.entries))}>"


@dataclass(frozen=True)
class FloatTable:
    """16 values in float32, which no 16-bit type holds."""

    entries: tuple[float, ...]

    @property
    def can_be_decoded(self) -> bool:
        return len(self.entries) == 16 and max(map(abs, self.entries)) == 1

    def __str__(self) -> str:
        exact, bfloat16 = np.array(self.entries, FLOAT32), named_dtype("bfloat16")
        # The matvec undoes any factor for free, so it takes the one that bfloat16 rounds best.
        gains = np.arange(1024, 2048)
        scaled = exact * gains[:, None] / 1024
        rests = scaled - scaled.astype(bfloat16).astype(np.float64)
        best = int(np.argmin(np.linalg.norm(rests, axis=1) / gains))
        lower, upper = exact.view(np.uint16).reshape(-1, 2).T
        rounded = (_halves(each[best].astype(bfloat16)) for each in (scaled, rests))
        parts = (
            _halves(upper),
            _halves(lower),
            _halves(exact.astype(FLOAT16)),
            gains[best],
            *rounded,
        )
        return f"FloatTable<{', '.join(map(str, parts))}>"


def _bytes(entries: Array) -> str:
    return f"Bytes<{', '.join(map(hex, entries.astype(np.uint8).view(np.uint64)))}>"


def _halves(entries: Array) -> str:
    bits = entries.view(np.uint16)
    return f"Halves<{_bytes(bits & 255)}, {_bytes(bits >> 8)}>"


def _floats(*values: float) -> FloatTable:
    return FloatTable(tuple(np.array(values, FLOAT32).tolist()))


IQ4 = ByteTable.around(
    128, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
)
TWICE_E2M1 = ByteTable.around(12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# These are the two tables of bitsandbytes.
NF4 = _floats(
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FP4 = _floats(*(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)))
