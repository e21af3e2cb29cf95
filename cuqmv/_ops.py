"""The operations on weights: they check their arguments, and pass them to the weight's device."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cuqmv import _checks, _numpy_path, _product
from cuqmv._activations import ACTIVATIONS
from cuqmv._arrays import Array, check_number
from cuqmv._devices import CPU, Device
from cuqmv._fused import FusedWeight
from cuqmv._tiled import Tiled
from cuqmv._weight import QuantizedWeight


def linear(
    x: Array,
    w: QuantizedWeight | FusedWeight,
    *,
    bias: Any = None,
    residual: Array | None = None,
    out: Any = None,
) -> Any:
    """`x @ w.T + bias + residual`, from x of shape (..., K) to (..., N) in x's dtype.

    x is float16, bfloat16 or float32, with any strides, on the weight's device. `bias` is (N,) and
    `residual` (..., N), in any of those types. `out` receives the result and is returned; it may be
    `residual`, or overlap any input. On a GPU the call only enqueues work on the current stream.

    A FusedWeight gives a tuple of results. It takes tuples for `bias` and `out`, in which an entry
    may be None, and no `residual`.
    """
    if isinstance(w, FusedWeight):
        if residual is not None:
            raise ValueError("residual was given with a fused weight; it needs a single weight")
        parts = w.parts
        biases = _checks.check_each(bias, "bias", len(parts))
        outs = _checks.check_each(out, "out", len(parts))
    else:
        parts, biases, outs = (_checks.check_matrix(w),), (bias,), (out,)
    device = parts[0]._device
    _checks.check_x(x, parts[0])
    _checks.check_biases(biases, parts)
    shapes = [(*x.shape[:-1], part.shape[0]) for part in parts]
    if residual is not None:
        _checks.check_floats(device, residual, "residual", shapes[0])
    ys = tuple(_checks.result_array(device, o, x, s) for o, s in zip(outs, shapes, strict=True))
    if x.size:
        _path(device).linear(x, [part._stored for part in parts], biases, residual, ys, out is None)
    return ys if isinstance(w, FusedWeight) else ys[0]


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
    shapes = [part.shape for part in w.parts]
    if len(shapes) != 2 or shapes[0] != shapes[1]:
        raise ValueError(f"the parts have shapes {shapes}; glu needs two, of the same shape")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}"
        )
    device, biases = w.parts[0]._device, _checks.check_each(bias, "bias", 2)
    _checks.check_x(x, w.parts[0])
    _checks.check_biases(biases, w.parts)
    y = _checks.result_array(device, out, x, (*x.shape[:-1], shapes[0][0]))
    if y.size:
        _path(device).glu(x, [part._stored for part in w.parts], biases, activation, y, out is None)
    return y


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
    _checks.check_x(x, w)
    _checks.check_ids(w._device, ids, w.shape[0], "experts")
    if ids.ndim != 2 or x.shape[:-1] not in (ids.shape[:1], ids.shape):
        raise ValueError(
            f"x has shape {x.shape} and ids {ids.shape}; "
            "ids must be (T, k), and x (T, K) or (T, k, K)"
        )
    y = _checks.result_array(w._device, out, x, (*ids.shape, w.shape[1]))
    if y.size:
        _path(w._device).gather_linear(x, w._stored, ids, y, out is None)
    return y


def take(w: QuantizedWeight, ids: Array, *, dtype: np.typing.DTypeLike = np.float32) -> Array:
    """`dequantize(w, dtype=dtype)[ids]`, reading only those rows.

    An id out of range, a negative one too, raises on the CPU. On a GPU it gives a row of NaN.
    """
    _checks.check_matrix(w)
    _checks.check_ids(w._device, ids, w.shape[0], "rows")
    return w._stored.dense(check_number(dtype, "dtype"), ids)


def dequantize(w: QuantizedWeight, *, dtype: np.typing.DTypeLike = np.float32) -> Array:
    """The dense weight, on its device: exact in float32, and rounded from that in 16 bits."""
    return _checks.check_weight(w)._stored.dense(check_number(dtype, "dtype"))


def warmup(
    weights: QuantizedWeight | FusedWeight | Iterable[Any] | Mapping[str, Any],
    dtype: np.typing.DTypeLike,
    max_tokens: int,
) -> None:
    """Compile every product that these weights need for x of `dtype` and up to `max_tokens` rows.

    `weights` is a weight, or a collection or mapping of them. Arrays among them are passed over.
    """
    dtype = check_number(dtype, "dtype")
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
