"""The structs of kernels_cu/product/problem.cuh and product/routes.cuh, as bytes."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from cuqmv._arrays import DType, number
from cuqmv._backends.gpu.staging import Rows
from cuqmv._backends.gpu.tiled import Tiled, count_strips

MAX_PARTS = 4

ROUTES = struct.Struct("Q2q2Q4i")
_SCATTER = struct.Struct("Qi4x")
_HEAD = struct.Struct("Qq2i")
_PART = struct.Struct("Q2ifQ2q")
_ADDEND = struct.Struct("Q3q")
_ACTIVATION = struct.Struct("i0q")
_ADDEND_TYPES = None, "F16", "BF16", "F32"

NO_ADDEND = bytes(_ADDEND.size)
NO_SCATTER = bytes(_SCATTER.size)
_NO_ROUTES = bytes(ROUTES.size)
_UNUSED_PART = _PART.pack(0, 0, 2**31 - 1, 1.0, 0, 0, 2) + NO_ADDEND  # It passes has_words().


class Part(NamedTuple):
    w: Tiled
    y: Rows
    bias: bytes = NO_ADDEND


# Where addresses lie in a Problem. x's is at its start.
RESIDUAL_AT = _HEAD.size + MAX_PARTS * len(_UNUSED_PART)


def part_addresses(index: int) -> tuple[int, int]:
    """Those of the result and of the bias."""
    bias_at = _HEAD.size + index * len(_UNUSED_PART) + _PART.size
    return bias_at - struct.calcsize("Q2q"), bias_at


def pack_addend(rows: Rows, dtype: DType) -> bytes:
    return _ADDEND.pack(*rows, _ADDEND_TYPES.index(number(dtype)))


def pack_scatter(w: Tiled) -> bytes:
    assert w.order
    return _SCATTER.pack(w.gpu.address(w.order_tables), w.order.k)


def pack_problem(
    x: Rows,
    tokens: int,
    dtype: DType,
    parts: Sequence[Part],
    residual: bytes = NO_ADDEND,
    routes: bytes = _NO_ROUTES,
    activation: int = 0,
    scatter: bytes = NO_SCATTER,
) -> bytes:
    packed, first_strip = _HEAD.pack(x.address, x.token_stride, tokens, parts[0].w.shape[-1]), 0
    for w, y, bias in parts:
        packed += (
            _PART.pack(w.gpu.address(w.tiles), w.shape[-2], first_strip, w.gain(dtype), *y) + bias
        )
        first_strip += count_strips(w.shape[-2:])
    packed += _UNUSED_PART * (MAX_PARTS - len(parts))
    return packed + residual + routes + scatter + _ACTIVATION.pack(activation)
