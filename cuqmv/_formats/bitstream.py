"""Bit streams: value i of a row lies in bits `bits * i` and up, counted from the lowest."""

import math

import numpy as np

from cuqmv._arrays import Array, ceil_div, namespace


def stream_bytes(count: int, bits: int) -> int:
    return ceil_div(count * bits, 8)


def as_bytes(values: Array) -> Array:
    """The rows of a 2-D array as bytes."""
    return values.ravel().view(np.uint8).reshape(len(values), -1)


def from_bytes(rows: Array, dtype: np.typing.DTypeLike) -> Array:
    """The inverse of as_bytes. It copies, since a GPU cannot read misaligned values."""
    return rows.flatten().view(dtype).reshape(len(rows), -1)


def to_stream(values: Array, bits: int) -> Array:
    """Packs rows of values into rows of bytes. Under 8 bits, the values are uint8 and must fit."""
    if bits >= 8:
        return as_bytes(values)
    rows, count = values.shape
    period = 8 // math.gcd(bits, 8)
    periods = in_blocks(values, period)
    stream = namespace(values).zeros((rows, periods.shape[1], period * bits // 8), np.uint8)
    for i in range(period):
        byte, shift = divmod(i * bits, 8)
        stream[..., byte] |= periods[..., i] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= periods[..., i] >> (8 - shift)
    return stream.reshape(rows, -1)[:, : stream_bytes(count, bits)]


def from_stream(stream: Array, bits: int, count: int) -> Array:
    """Unpacks rows of bytes into rows of `count` uint8 values, of 8 bits at most."""
    period = 8 // math.gcd(bits, 8)
    periods = in_blocks(stream, period * bits // 8)
    values = namespace(stream).empty((*periods.shape[:2], period), np.uint8)
    for i in range(period):
        byte, shift = divmod(i * bits, 8)
        value = periods[..., byte] >> shift
        if shift + bits > 8:
            value |= periods[..., byte + 1] << (8 - shift)
        values[..., i] = value & ((1 << bits) - 1)
    return values.reshape(len(stream), -1)[:, :count]


def in_blocks(values: Array, size: int) -> Array:
    """Reshapes (rows, count) to (rows, blocks, size), and pads a short last block with zeros."""
    rows, count = values.shape
    if count % size:
        padded = namespace(values).zeros((rows, ceil_div(count, size) * size), values.dtype)
        padded[:, :count] = values
        values = padded
    return values.reshape(rows, -1, size)
