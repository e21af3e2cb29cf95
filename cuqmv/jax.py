"""Experimental: `linear` inside jax.jit. It rests on jax.experimental.buffer_callback."""

from contextlib import nullcontext as _nullcontext
from functools import partial as _partial
from typing import Any as _Any

import jax as _jax
from jax.experimental.buffer_callback import buffer_callback as _buffer_callback

from cuqmv._interop import frameworks as _frameworks
from cuqmv._ops import checks as _checks
from cuqmv._ops import linear as _ops
from cuqmv._runtime import device as _devices
from cuqmv._weights import handle as _handle
from cuqmv._weights import weight as _weight

__all__ = ["linear"]


def linear(
    x: _Any, w: _weight.QuantizedWeight, *, bias: _Any = None, residual: _Any = None
) -> _jax.Array:
    """`x @ w.T + bias + residual`, as cuqmv.linear, for JAX arrays and tracers. It has no gradient.

    A weight is no JAX value: close over it, or make it a static argument. The computation must run
    on the weight's device.
    """
    n, _ = _weight.check_matrix(w).shape
    x, bias, residual = (None if a is None else _jax.numpy.asarray(a) for a in (x, bias, residual))
    result = _jax.ShapeDtypeStruct((*x.shape[:-1], n), x.dtype)
    _checks.check_x(x, w)
    _checks.check_biases([bias], [w])
    if residual is not None:
        _checks.check_floats(residual, "residual", result.shape)
    if not x.size:
        return _jax.numpy.zeros(result.shape, x.dtype)
    return _buffer_callback(_partial(_run, w), result, vmap_method="sequential")(x, bias, residual)


def _run(w: _weight.QuantizedWeight, context: _Any, out: _Any, *inputs: _Any) -> None:
    device, found = _handle.handle(w).device, _frameworks.DLPACK.device(out, "x")
    if found is not device:
        raise ValueError(
            f"JAX computes on {found.name} but the weight is on {device.name}; "
            f"move the weight with w.to({found.name!r})"
        )
    with device.on_stream(context.stream) if isinstance(device, _devices.Gpu) else _nullcontext():
        y, x, bias, residual = (None if b is None else _view(b, device) for b in (out, *inputs))
        _ops.linear(x, w, bias=bias, residual=residual, out=y)


def _view(buffer: _Any, device: _devices.Device) -> _Any:
    """XLA's buffers are contiguous, and ready on its stream."""
    if isinstance(device, _devices.Gpu):
        return _frameworks.DLPACK.view(buffer, device, "x")
    return device.xp.asarray(buffer)
