"""The operations on weights: they check their arguments, and pass them to the weight's device."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cuqmv import _numpy_path, _product
from cuqmv._arrays import NUMBERS, Array, Shape, check_number
from cuqmv._devices import Device, check_held
from cuqmv._tiled import Tiled
from cuqmv._weight import QuantizedWeight


def linear(
    x: Array, w: QuantizedWeight, *, bias: Array | None = None, out: Array | None = None
) -> Array:
    """`x @ w.T + bias`, from x of shape (..., K) to (..., N) in x's dtype.

    x is float16, bfloat16 or float32, with any strides, on the weight's device. `bias` is (N,) in
    any of those types. `out` receives the result and is returned; it may overlap x.
    On a GPU the call only enqueues work on the current stream.
    """
    _check_weight(w)
    if len(w.shape) != 2:
        raise ValueError(f"w has shape {w.shape}; linear takes one (N, K) matrix, such as w[0]")
    device, (n, k) = w._device, w.shape
    _check_floats(device, x, "x")
    if x.shape[-1:] != (k,):
        raise ValueError(f"x has shape {x.shape}; w is {w.shape}, so x must be (..., {k})")
    if bias is not None:
        _check_floats(device, bias, "bias")
        _check_shape(bias, "bias", (n,))
    if out is not None:
        _check_out(device, out, x, (*x.shape[:-1], n))
    if isinstance(w._stored, Tiled):
        return _product.multiply(x, w._stored, bias, out)
    return _numpy_path.multiply(x, w._stored, bias, out)


def dequantize(w: QuantizedWeight, *, dtype: np.typing.DTypeLike = np.float32) -> Array:
    """The dense weight, on its device: exact in float32, and rounded from that in 16 bits."""
    _check_weight(w)
    return w._stored.dense(check_number(dtype, "dtype"))


def warmup(
    weights: QuantizedWeight | Iterable[Any] | Mapping[str, Any],
    dtype: np.typing.DTypeLike,
    max_tokens: int,
) -> None:
    """Compile every kernel that these weights need for x of `dtype` and up to `max_tokens` rows.

    `weights` is a weight, or a collection or mapping of them. Arrays among them are passed over.
    """
    dtype = check_number(dtype, "dtype")
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int | np.integer):
        raise TypeError(f"max_tokens is {max_tokens!r}; it must be an integer")
    if max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens}; it must be 1 or more")
    listed: Iterable[Any]
    if isinstance(weights, Iterable) and not hasattr(weights, "dtype"):
        listed = weights.values() if isinstance(weights, Mapping) else weights
    else:
        listed = [_check_weight(weights)]
    for w in listed:
        if hasattr(w, "dtype"):
            continue
        if isinstance(stored := _check_weight(w)._stored, Tiled):
            _product.warm_up(stored, dtype, int(max_tokens))


def _check_weight(w: object) -> QuantizedWeight:
    if not isinstance(w, QuantizedWeight):
        raise TypeError(
            f"the weight is a {type(w).__name__}; it must be a QuantizedWeight, "
            "from load, quantize, pack or from_executorch"
        )
    return w


def _check_floats(device: Device, array: Array, name: str) -> None:
    check_held(device, array, name)
    if array.dtype not in NUMBERS:
        check_number(array.dtype, name)


def _check_shape(array: Array, name: str, shape: Shape) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")


def _check_out(device: Device, out: Array, x: Array, shape: Shape) -> None:
    check_held(device, out, "out")
    if out.dtype != x.dtype:
        raise TypeError(f"out is {out.dtype}; it must have x's dtype, {x.dtype}")
    _check_shape(out, "out", shape)
    if out.size and any(
        size > 1 and not step for size, step in zip(shape, out.strides, strict=True)
    ):
        raise ValueError(f"out has strides {out.strides}; each element needs its own memory")
    if not getattr(out.flags, "writeable", True):
        raise ValueError("out is read-only; it must be writable")
