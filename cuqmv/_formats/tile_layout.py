"""The tiled layout, as the position in a tile of every bit of the plain one.

It is private to the kernels, whose side of it is in kernels_cu/format/.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div
from cuqmv._formats.fields import TILE_K, WHOLE_ROW, Plane
from cuqmv._formats.format import STRIP_CHANNELS, Format

_SECTOR_BYTES = 32  # Every tile starts at a multiple of this.


class Region(NamedTuple):
    """Where one plane lies in a matrix."""

    plane: Plane
    start: int
    stride: int  # The bytes from this plane in one tile to the same plane in the next.


def count_strips(shape: Shape) -> int:
    """Each expert is padded to whole strips."""
    return math.prod(shape[:-2]) * ceil_div(shape[-2], STRIP_CHANNELS)


def values_in_tile(plane: Plane) -> int:
    return 1 if plane.covers == WHOLE_ROW else TILE_K // plane.covers


def plane_bytes(plane: Plane) -> int:
    """A plane's share of a tile, padded so that the next one is aligned."""
    rows = 1 if plane.is_by_strip else STRIP_CHANNELS
    return ceil_div(rows * values_in_tile(plane) * plane.bits // 8, 16) * 16


@cache
def tile_bytes(format: Format) -> int:
    """The size of a tile in shared memory."""
    return _padded_bytes(format.planes)


def strip_bytes(format: Format, k: int) -> int:
    shared = _shared_bytes(format)
    return shared + ceil_div(k, TILE_K) * (tile_bytes(format) - shared)


def regions(format: Format, strips: int) -> list[Region]:
    """Where each plane lies in a matrix. Those with one value for a row precede the tiles."""
    shared, found = _shared_bytes(format), []
    starts = {True: 0, False: strips * shared}
    for plane in format.planes:
        whole = plane.covers == WHOLE_ROW
        found.append(Region(plane, starts[whole], shared if whole else tile_bytes(format) - shared))
        starts[whole] += plane_bytes(plane)
    return found


def _shared_bytes(format: Format) -> int:
    return _padded_bytes(plane for plane in format.planes if plane.covers == WHOLE_ROW)


def _padded_bytes(planes: Iterable[Plane]) -> int:
    return ceil_div(sum(map(plane_bytes, planes)), _SECTOR_BYTES) * _SECTOR_BYTES


@cache
def positions(plane: Plane) -> Array:
    """[row, bit of the row's stream] -> bit of the plane's share of a tile."""
    count = values_in_tile(plane)
    row, index, bit = np.indices((STRIP_CHANNELS, count, plane.bits))
    if plane.covers == 1:
        position = _code_position(row, index, bit, plane)
    elif plane.is_by_strip:
        position = index * plane.bits + bit
    else:
        index = (row // 2 * count + index) * 2 + row % 2
        position = _field_position(index, bit, plane.bits, STRIP_CHANNELS * count)
    return position.reshape(STRIP_CHANNELS, -1).astype(np.uint16)


@cache
def sources(plane: Plane) -> Array:
    """The inverse of positions(), as [bit, word] -> flat index. Padding points past the end."""
    position = positions(plane)[: 1 if plane.is_by_strip else None].ravel()
    source = np.full(8 * plane_bytes(plane), positions(plane).size)
    source[position] = np.arange(position.size)
    return source.reshape(-1, 32).T.astype(np.uint16, order="C")


def _code_position(row: Array, k: Array, bit: Array, plane: Plane) -> Array:
    """Codes lie as the A operand of mma.m16n8k16: see WeightFragment in common/types.cuh."""
    lane, bits = row // 2 * 4 + k % 8 // 2, plane.bits
    pair = k % 64 // 8 * 2 + row % 2
    if plane.is_index:
        word, shift = _index_position(2 * pair + k % 2, bit, bits)
    else:
        word, shift = _pair_position(pair, bit, bits)
        shift = shift + k % 2 * 16
    if bits == 16:  # Each step's words lie together.
        word = word // 4 * 128 + lane * 4 + word % 4
    else:
        wide = 4 if bits >= 4 else 2
        word = np.where(
            word < wide, lane * wide + word, 32 * wide + lane * (bits - wide) + word - wide
        )
    return (k // 64 * 32 * bits + word) * 32 + shift


def _index_position(code: Array, bit: Array, bits: int) -> tuple[Array, Array]:
    """The word of a unit, and the bit in it, that the decoders of tables read."""
    step, nibble = np.divmod(code, 8)
    return np.where(step < bits, step, bit), 4 * nibble + np.where(step < bits, bit, 3)


def _pair_position(pair: Array, bit: Array, bits: int) -> tuple[Array, Array]:
    """The word of a unit, and the bit in each half of it, that Width<bits>::align reads."""
    if bits == 3:
        couple, at = (pair - 12) // 2, pair % 2 * 3 + bit
        return (
            np.where(pair < 12, pair // 4, np.where(at < 4, couple, 2)),
            np.where(pair < 12, pair % 4 * 3 + bit, at + np.where(at < 4, 12, 8 + 2 * couple)),
        )
    whole = 16 // bits
    word, shift = pair // whole, pair % whole * (16 // whole) + bit
    spare = pair - whole * bits
    if bits == 5:
        return np.where(spare < 0, word, bit), np.where(spare < 0, shift, 15)
    if bits == 6:
        return (
            np.where(spare < 0, word, spare // 2 * 3 + bit // 2),
            np.where(spare < 0, shift, spare % 2 * 8 + 6 + bit % 2),
        )
    return word, shift


def _field_position(index: Array, bit: Array, bits: int, count: int) -> Array:
    if bits != 6:
        return index * bits + bit
    four, byte = np.divmod(index, 4)
    low = four // 2 * 32 + four % 2 * 4 + bit
    top = 4 * count + four // 4 * 32 + four % 4 * 2 + bit - 4
    return byte * 8 + np.where(bit < 4, low, top)
