"""A product on a GPU: stage what is awkward, plan, and launch."""

import struct
from contextlib import ExitStack

from cuqmv import _plan, _rows
from cuqmv._arrays import BFLOAT16, FLOAT16, FLOAT32, Array, DType, ceil_div
from cuqmv._plan import Work
from cuqmv._rows import Rows
from cuqmv._tiled import Tiled

# The structs of kernels_cu/problem.cuh.
_MAX_PARTS = 4
_PROBLEM = struct.Struct("Qq2i")
_PART = struct.Struct("Q2if" + "Q2q" + "Q3q")
_ADDEND_TYPES = {FLOAT16: 1, BFLOAT16: 2, FLOAT32: 3}
_NO_ADDEND = (0, 0, 0, 0)
_UNUSED_PART = _PART.pack(0, 0, 2**31 - 1, 1.0, 0, 0, 0, *_NO_ADDEND)


def multiply(x: Array, w: Tiled, bias: Array | None, out: Array | None) -> Array:
    gpu, (n, k), dtype = w.gpu, w.shape, x.dtype
    y = gpu.empty((*x.shape[:-1], n), dtype) if out is None else out
    tokens = x.size // k
    if tokens == 0:
        return y

    x_rows, y_rows = _rows.as_rows(gpu, x), _rows.as_rows(gpu, y)
    if dtype == FLOAT32 or not (x_rows and _rows.is_operand(x_rows)):
        x_rows = None
    if out is not None and _rows.may_overlap(gpu, out, [x] if bias is None else [x, bias]):
        y_rows = None
    if x_rows and y_rows:
        _launch(x_rows, tokens, dtype, w, bias, y_rows)
        return y

    with ExitStack() as scratch:
        if not x_rows:
            stride = ceil_div(k, 8) * 16
            size = tokens * _plan.terms(dtype) * stride
            x_rows = Rows(scratch.enter_context(gpu.scratch(size)), stride, 2)
            _rows.stage(gpu, x, x_rows)
        target = y_rows or Rows(
            scratch.enter_context(gpu.scratch(y.nbytes)), n * y.itemsize, y.itemsize
        )
        _launch(x_rows, tokens, dtype, w, bias, target)
        if not y_rows:
            _rows.unstage(gpu, target, y)
    return y


def warm_up(w: Tiled, dtype: DType, max_tokens: int) -> None:
    staging = [_rows.staging_kernel(name, dtype) for name in ("stage", "unstage")]
    for kernel in staging + _plan.kernels(w.format, dtype, max_tokens, w.gpu.facts):
        w.gpu.compile(kernel)


def _launch(x: Rows, tokens: int, dtype: DType, w: Tiled, bias: Array | None, y: Rows) -> None:
    gpu, (n, k) = w.gpu, w.shape
    addend = _NO_ADDEND
    if bias is not None:
        addend = gpu.address(bias), 0, bias.strides[0], _ADDEND_TYPES[bias.dtype]
    plan = _plan.choose(Work(w.format, dtype, tokens, len(w.tiles), k), gpu.facts)
    problem = _PROBLEM.pack(x.address, x.token_stride, tokens, k)
    part = _PART.pack(gpu.address(w.tiles), n, 0, w.gain(dtype), *y, *addend)
    gpu.launch(plan.launch, problem + part + _UNUSED_PART * (_MAX_PARTS - 1) + plan.schedule)
