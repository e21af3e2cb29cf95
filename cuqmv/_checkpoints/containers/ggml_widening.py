"""ggml's types that have no code of 2 bits or more for each weight, widened exactly to such codes.

The IQ types look up 4 or 8 weights at once in a grid, which comes from the gguf package. TQ1_0
counts in base 3. As in ggml_blocks.py, a reader takes (blocks, bytes of a block), on any device.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from cuqmv._arrays import Array, namespace
from cuqmv._formats.bitstream import from_bytes, from_stream, to_stream
from cuqmv._formats.format import Format

Planes = dict[str, Array]


def widen(format: Format, blocks: Array) -> Planes:
    return _READERS[format.name](format, blocks)


@cache
def _grid(name: str) -> Array:
    from gguf import quants

    type = getattr(quants, name.upper())
    type.init_grid()
    return type.grid[0, 0].astype(np.int16)


@cache
def _grid_codes(format: Format) -> Array:
    """[row of the grid, column] -> the code of that value. The table's second half negates."""
    assert format.table
    half = np.array(format.table.entries[: 1 << format.bits - 1]) - format.zeros.bound({}, "zeros")
    # IQ1_M's table has eight times the grid's value, plus 1.
    wanted = 8 * _grid("iq1_s") + 1 if format.name == "iq1_m" else _grid(format.name)
    matches = wanted[..., None] == half
    assert matches.any(axis=-1).all(), "the gguf package has other grids than ggml had"
    return matches.argmax(axis=-1).astype(np.uint8)


def _look_up(grid: Array, rows: Array) -> Array:
    return namespace(rows).asarray(grid)[rows.astype(np.int32)]


def _values(data: Array, bits: int) -> Array:
    return from_stream(data, bits, 8 * data.shape[1] // bits)


def _joined(low_bytes: Array, high: Array) -> Array:
    return low_bytes | high.astype(np.uint16) << 8


def _signed(format: Format, block: Array, rows: Array, signs: Array, scales: Array) -> Planes:
    """`signs` has a bit for each weight."""
    codes = _look_up(_grid_codes(format), rows).reshape(len(block), -1)
    return {
        "codes": codes | _values(signs, 1) << format.bits - 1,
        "scales": 2 * scales + 1,
        "scales_steps": block[:, :2],
    }


def _with_parity(sevens: Array) -> Array:
    """Of eight signs, an even number is negative, so the last is not stored."""
    bytes_ = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)
    return _look_up(bytes_, sevens)


def _signs_and_scales(words: Array) -> tuple[Array, Array]:
    """Each four bytes have four times seven signs, and then a scale."""
    fours = words.reshape(-1, 4)
    signs = _with_parity(from_stream(fours, 7, 4))
    return signs.reshape(len(words), -1), (fours[:, 3] >> 4).reshape(len(words), -1)


def _iq3_s(format: Format, b: Array) -> Planes:
    rows = _joined(b[:, 2:66], _values(b[:, 66:74], 1))
    return _signed(format, b, rows, b[:, 74:106], _values(b[:, 106:], 4))


def _iq3_xxs(format: Format, b: Array) -> Planes:
    return _signed(format, b, b[:, 2:66], *_signs_and_scales(b[:, 66:]))


def _iq2_s(format: Format, b: Array) -> Planes:
    rows = _joined(b[:, 2:34], _values(b[:, 66:74], 2))
    return _signed(format, b, rows, b[:, 34:66], _values(b[:, 74:], 4))


def _iq2_xs(format: Format, b: Array) -> Planes:
    halves = from_bytes(b[:, 2:66], np.uint16)
    return _signed(format, b, halves & 511, _with_parity(halves >> 9), _values(b[:, 66:], 4))


def _iq2_xxs(format: Format, b: Array) -> Planes:
    groups = b[:, 2:].reshape(len(b), 8, 8)
    return _signed(format, b, groups[..., :4], *_signs_and_scales(groups[..., 4:]))


def _iq1_s(format: Format, b: Array) -> Planes:
    """A group's values are -1, 0 and 1, all moved by an eighth: its zero is 7 or 9 eighths."""
    tops = b[:, 35::2]
    rows = _joined(b[:, 2:34], from_stream(b[:, 34:].reshape(-1, 2), 3, 4).reshape(len(b), -1))
    return {
        "codes": _look_up((_grid("iq1_s") + 1).astype(np.uint8), rows),
        "scales": 2 * (tops >> 4 & 7) + 1,
        "scales_steps": b[:, :2],
        "zeros": 2 * (tops >> 7) + 7,
        "zeros_steps": namespace(b).full((len(b), 1), 0.125, np.float16),
    }


def _iq1_m(format: Format, b: Array) -> Planes:
    """Each eight values are moved by themselves. Less an eighth is the mirror image of plus one."""
    nibbles = _values(b[:, 32:48], 4)
    codes = _look_up(_grid_codes(format), _joined(b[:, :32], nibbles & 7))
    return {
        "codes": namespace(b).where(nibbles[..., None] >= 8, 6 - codes, codes),
        "scales": 2 * from_stream(b[:, 48:].reshape(-1, 2), 3, 4).reshape(len(b), -1) + 1,
        "scales_steps": to_stream(b[:, 49::2] >> 4, 4),
    }


def _tq1_0(format: Format, b: Array) -> Planes:
    """A byte is a fraction in base 3, and each run of bytes gives its first digits first."""
    xp, codes = namespace(b), []
    for run, digits in (b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4):
        codes += [(run * 3**digit).astype(np.uint16) * 3 >> 8 for digit in range(digits)]
    return {"codes": xp.concatenate(codes, axis=1).astype(np.uint8), "scales": b[:, 52:]}


def _q1_0(format: Format, b: Array) -> Planes:
    """A bit says whether a weight is the scale or its negative."""
    return {"codes": 2 * _values(b[:, 2:], 1), "scales": b[:, :2]}


_READERS: dict[str, Callable[[Format, Array], Planes]] = {
    "iq3_s": _iq3_s,
    "iq3_xxs": _iq3_xxs,
    "iq2_s": _iq2_s,
    "iq2_xs": _iq2_xs,
    "iq2_xxs": _iq2_xxs,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "tq1_0": _tq1_0,
    "q1_0": _q1_0,
}
