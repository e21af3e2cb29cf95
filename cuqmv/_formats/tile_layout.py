"""The tiled layout, as the position in a tile of every bit of the plain one.

It is private to the kernels, whose side of it is in kernels_cu/format/.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div
from cuqmv._formats.format import STRIP_CHANNELS, TILE_K, WHOLE_ROW, Format, Plane


class Region(NamedTuple):
    """Where one plane lies in a matrix."""

    plane: Plane
    start: int
    stride: int  # Bytes to the next tile's share.


def count_strips(shape: Shape) -> int:
    """Each expert is padded to whole strips."""
    return math.prod(shape[:-2]) * ceil_div(shape[-2], STRIP_CHANNELS)


def values_in_tile(plane: Plane) -> int:
    return 1 if plane.covers == WHOLE_ROW else TILE_K // plane.covers


def plane_bytes(plane: Plane) -> int:
    """A plane's share of a tile, padded so that the next one is aligned."""
    return ceil_div(STRIP_CHANNELS * values_in_tile(plane) * plane.bits // 8, 16) * 16


@cache
def tile_bytes(format: Format) -> int:
    """The size of a tile in shared memory."""
    return sum(map(plane_bytes, format.planes))


def strip_bytes(format: Format, k: int) -> int:
    shared = _shared_bytes(format)
    return shared + ceil_div(k, TILE_K) * (tile_bytes(format) - shared)


def regions(format: Format, strips: int) -> list[Region]:
    """For a matrix of so many strips. Planes with one value to a row lie before the tiles."""
    shared, found = _shared_bytes(format), []
    starts = {True: 0, False: strips * shared}
    for plane in format.planes:
        whole = plane.covers == WHOLE_ROW
        found.append(Region(plane, starts[whole], shared if whole else tile_bytes(format) - shared))
        starts[whole] += plane_bytes(plane)
    return found


def _shared_bytes(format: Format) -> int:
    return sum(plane_bytes(plane) for plane in format.planes if plane.covers == WHOLE_ROW)


@cache
def positions(plane: Plane) -> Array:
    """[row, bit of the row's stream] -> bit of the plane's share of a tile."""
    count = values_in_tile(plane)
    row, index, bit = np.indices((STRIP_CHANNELS, count, plane.bits))
    if plane.covers == 1:
        position = _code_position(row, index, bit, plane.bits)
    else:
        position = _field_position((row // 2 * count + index) * 2 + row % 2, bit, plane.bits)
    return position.reshape(STRIP_CHANNELS, -1).astype(np.uint16)


@cache
def sources(plane: Plane) -> Array:
    """The inverse of positions(), as [bit, word] -> flat index. Padding points past the end."""
    position = positions(plane).ravel()
    source = np.full(8 * plane_bytes(plane), position.size)
    source[position] = np.arange(position.size)
    return source.reshape(-1, 32).T.astype(np.uint16, order="C")


def _code_position(row: Array, k: Array, bit: Array, bits: int) -> Array:
    """Codes lie as the A operand of mma.m16n8k16: see WeightFragment in common/types.cuh."""
    lane = row // 2 * 4 + k % 8 // 2
    pair = k % 64 // 8 * 2 + row % 2
    word, shift = _pair_position(pair, bit, bits)
    if bits == 16:  # Each step's words lie together.
        word = word // 4 * 128 + lane * 4 + word % 4
    else:
        word = np.where(word < 4, lane * 4 + word, 128 + lane * (bits - 4) + word - 4)
    return (k // 64 * 32 * bits + word) * 32 + k % 2 * 16 + shift


def _pair_position(pair: Array, bit: Array, bits: int) -> tuple[Array, Array]:
    """The word of a unit, and the bit in each half of it, that Width<bits>::align reads."""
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


def _field_position(index: Array, bit: Array, bits: int) -> Array:
    if bits != 6:
        return index * bits + bit
    four, byte = np.divmod(index, 4)
    low = four // 2 * 32 + four % 2 * 4 + bit
    top = 512 + four // 4 * 32 + four % 4 * 2 + bit - 4
    return byte * 8 + np.where(bit < 4, low, top)
