"""The operations on weights: they check their arguments, and pass them to the weight's device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends import cpu as _numpy_path
from cuqmv._backends.activations import ACTIVATIONS
from cuqmv._backends.gpu import product as _product
from cuqmv._backends.gpu.replay import keep, replay
from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._interop.caller import Caller
from cuqmv._interop.frameworks import number_type
from cuqmv._runtime.device import CPU, Device, Gpu
from cuqmv._weights import checks as _checks
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight


def linear(
    x: Array,
    w: QuantizedWeight | FusedWeight,
    *,
    bias: Any = None,
    residual: Array | None = None,
    out: Any = None,
) -> Any:
    """`x @ w.T + bias + residual`, from x of shape (..., K) to (..., N) in x's dtype.

    x is float16, bfloat16 or float32, with any strides, on the weight's device. It may be
    any DLPack producer, and the result has its array type. `bias` is (N,) and
    `residual` (..., N), in any of those types. `out` receives the result and is returned; it may be
    `residual`, or overlap any input. On a GPU the call only enqueues work on the current stream.

    A FusedWeight gives a tuple of results. It takes tuples for `bias` and `out`, in which an entry
    may be None, and no `residual`.
    """
    if isinstance(w, QuantizedWeight):
        arrays = x, bias, residual, out
        return (replay(w._replays, "linear", arrays) or _project(w, (w,), arrays))[0]
    if not isinstance(w, FusedWeight):
        _checks.check_weight(w)
    if residual is not None:
        raise ValueError("residual was given with a fused weight; it needs a single weight")
    biases = _checks.check_each(bias, "bias", len(w.parts))
    each = x, *biases, None, *_checks.check_each(out, "out", len(w.parts))
    return tuple(replay(w._replays, "linear", each) or _project(w, w.parts, each))


def glu(
    x: Array,
    w: FusedWeight,
    *,
    activation: str = "silu",
    bias: Any = None,
    out: Array | None = None,
) -> Array:
    """`activation(x @ gate.T + bias[0]) * (x @ up.T + bias[1])`, for `w = fuse(gate, up)`.

    `activation` is 'silu', 'gelu', 'gelu_tanh' or 'relu', and acts on the float32 sums.
    """
    if not isinstance(w, FusedWeight):
        raise TypeError(f"the weight is a {type(w).__name__}; glu needs fuse(gate, up)")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}"
        )
    arrays = x, *_checks.check_each(bias, "bias", 2), None, out
    return (replay(w._replays, activation, arrays) or _project(w, w.parts, arrays, activation))[0]


def _project(
    w: QuantizedWeight | FusedWeight,
    parts: Sequence[QuantizedWeight],
    arrays: Sequence[Any],
    activation: str | None = None,
) -> list[Any]:
    """The long way of `linear` and `glu`. For the order of `arrays`, see _replay.py."""
    shapes = [_checks.check_matrix(part).shape for part in parts]
    if activation and (len(shapes) != 2 or shapes[0] != shapes[1]):
        raise ValueError(f"the parts have shapes {shapes}; glu needs two, of the same shape")
    device, stored = parts[0]._device, [part._stored for part in parts]
    outs = arrays[2 + len(parts) :]
    with Caller(arrays[0], "x", device) as caller:
        x = caller.view(arrays[0], "x")
        _checks.check_x(x, parts[0])
        biases = [caller.optional(bias, "bias") for bias in arrays[1 : 1 + len(parts)]]
        _checks.check_biases(biases, parts)
        shapes = [(*x.shape[:-1], n) for n, _ in shapes]
        residual = caller.optional(arrays[1 + len(parts)], "residual")
        if residual is not None:
            _checks.check_floats(residual, "residual", shapes[0])
        ys = [caller.result(out, s, x.dtype) for out, s in zip(outs, shapes, strict=False)]

        if x.size:
            are_new = all(out is None for out in outs)
            if activation:
                recording = _path(device).glu(x, stored, biases, activation, ys[0], are_new)
            else:
                recording = _path(device).linear(x, stored, biases, residual, ys, are_new)
            if recording and caller.is_direct and isinstance(device, Gpu):
                views = x, *biases, residual, *ys
                keep(w._replays, activation or "linear", recording, device, arrays, views, len(ys))
        return [caller.give(y) for y in ys]


def matmul(w: QuantizedWeight, v: Array) -> Array:
    """`w @ v`"""
    with Caller(v, "the right operand of @", w._device) as caller:
        columns = caller.view(v, "the right operand of @")
        if columns.ndim < 2:
            return linear(v, w)
        k = _checks.check_matrix(w).shape[1]
        if columns.shape[-2] != k:
            raise ValueError(f"w @ v needs v of shape (..., {k}, M), not {columns.shape}")
        _checks.check_floats(columns, "the right operand of @")
        y = caller.result(None, (*columns.shape[:-2], w.shape[0], columns.shape[-1]), columns.dtype)
        linear(columns.swapaxes(-1, -2), w, out=y.swapaxes(-1, -2))
        return caller.give(y)


def gather_linear(
    x: Array, experts: QuantizedWeight, ids: Array, *, out: Array | None = None
) -> Array:
    """`y[t, j] = x[t] @ experts[ids[t, j]].T`, for (E, N, K) experts and (T, k) ids.

    x is (T, K), or (T, k, K) with a row for each id. An id out of range raises on the CPU. On a GPU
    it gives a row of NaN.
    """
    w = _checks.check_weight(experts, "experts")
    if len(w.shape) != 3:
        raise ValueError(f"experts has shape {w.shape}; it must be (E, N, K)")
    with Caller(x, "x", w._device) as caller:
        x, ids = caller.view(x, "x"), caller.view(ids, "ids")
        _checks.check_x(x, w)
        _checks.check_ids(w._device, ids, w.shape[0], "experts")
        if ids.ndim != 2 or x.shape[:-1] not in (ids.shape[:1], ids.shape):
            raise ValueError(
                f"x has shape {x.shape} and ids {ids.shape}; "
                "ids must be (T, k), and x (T, K) or (T, k, K)"
            )
        y = caller.result(out, (*ids.shape, w.shape[1]), x.dtype)
        if y.size:
            _path(w._device).gather_linear(x, w._stored, ids, y, out is None)
        return caller.give(y)


def take(w: QuantizedWeight, ids: Array, *, dtype: np.typing.DTypeLike = np.float32) -> Array:
    """`dequantize(w, dtype=dtype)[ids]`, reading only those rows.

    An id out of range, a negative one too, raises on the CPU. On a GPU it gives a row of NaN.
    """
    n, k = _checks.check_matrix(w).shape
    with Caller(ids, "ids", w._device) as caller:
        ids = caller.view(ids, "ids")
        _checks.check_ids(w._device, ids, n, "rows")
        rows = caller.result(None, (*ids.shape, k), number_type(dtype))
        w._stored.write_dense(rows, ids)
        return caller.give(rows)


def dequantize(w: QuantizedWeight, *, dtype: np.typing.DTypeLike = np.float32) -> Array:
    """The dense weight, as a NumPy or CuPy array: exact in float32, and else rounded from that."""
    dense = _checks.check_weight(w)._device.empty(w.shape, number_type(dtype))
    w._stored.write_dense(dense)
    return dense


def warmup(
    weights: QuantizedWeight | FusedWeight | Iterable[Any] | Mapping[str, Any],
    dtype: np.typing.DTypeLike,
    max_tokens: int,
) -> None:
    """Compile every product that these weights need for x of `dtype` and up to `max_tokens` rows.

    `weights` is a weight, or a collection or mapping of them. Arrays among them are passed over.
    """
    dtype = number_type(dtype)
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int | np.integer):
        raise TypeError(f"max_tokens is {max_tokens!r}; it must be an integer")
    if max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens}; it must be 1 or more")
    if hasattr(weights, "dtype"):
        _checks.check_weight(weights)
    for parts in _find_weights(weights):
        tiled = [part._stored for part in parts if isinstance(part._stored, Tiled)]
        if tiled:
            _product.warm_up(tiled, dtype, int(max_tokens))


def _find_weights(value: Any) -> Iterable[tuple[QuantizedWeight, ...]]:
    """The parts of each weight in a nest of collections."""
    if isinstance(value, FusedWeight):
        yield value.parts
    elif value is None or hasattr(value, "dtype"):
        return
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_weights(item)
    else:
        yield (_checks.check_weight(value),)


def _path(device: Device) -> Any:
    """Two modules with the same functions."""
    return _numpy_path if device is CPU else _product
