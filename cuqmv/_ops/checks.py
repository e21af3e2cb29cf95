"""Checks of the operations' arguments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuqmv._arrays import Array, DType, Shape, check_number
from cuqmv._backends.operations.activations import ACTIVATIONS, GATES
from cuqmv._backends.operations.product import Multiplying
from cuqmv._interop.frameworks import number_type
from cuqmv._runtime.device import CPU, Device
from cuqmv._weights.weight import QuantizedWeight


class IdError(ValueError, IndexError):
    """An id out of range is a bad argument, and a bad index too."""


def check_floats(array: Array, name: str, shape: Shape | None = None) -> None:
    check_number(array.dtype, name)
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}")


def check_x(x: Array, w: QuantizedWeight) -> None:
    check_floats(x, "x")
    if x.shape[-1:] != w.shape[-1:]:
        raise ValueError(
            f"x has shape {x.shape}; w is {w.shape}, so x must be (..., {w.shape[-1]})"
        )


def check_each(values: object, name: str, parts: int, rule: str = "") -> tuple[Array | None, ...]:
    """An argument that has an entry for each part of a fused weight."""
    if values is None:
        return (None,) * parts
    rule = rule or f"with a fused weight it must be a tuple of {parts}, one for each part"
    if not isinstance(values, tuple | list):
        raise TypeError(f"{name} is a {type(values).__name__}; {rule}")
    if len(values) != parts:
        raise ValueError(f"{name} has {len(values)} entries; {rule}")
    return tuple(values)


def check_biases(biases: Sequence[Array | None], parts: Sequence[QuantizedWeight]) -> None:
    for bias, part in zip(biases, parts, strict=True):
        if bias is not None:
            check_floats(bias, "bias", part.shape[:-1])


def check_activation(activation: object, is_gated: bool = False) -> None:
    known = GATES if is_gated else ACTIVATIONS
    if not isinstance(activation, str) or activation not in known:
        raise ValueError(f"activation is {activation!r}; it must be one of {', '.join(known)}")


def check_gain(gain: Array | None, x: Array) -> None:
    if gain is not None:
        check_floats(gain, "the norm's gain", x.shape[-1:])


def check_shared_options(op: Multiplying, shape: Shape) -> None:
    """The norm, the bound on the tokens, and the residual, which has `shape`."""
    check_gain(op.gain, op.x)
    tokens = math.prod(op.x.shape[:-1])
    if op.invariant_up_to and tokens > op.invariant_up_to:
        raise ValueError(
            f"x has {tokens} rows, but invariant_up_to is {op.invariant_up_to}; "
            "it must be at least the number of rows"
        )
    if op.residual is not None:
        check_floats(op.residual, "residual", shape)


def result_type(outs: Sequence[Array | None], usual: DType, out_dtype: Any = None) -> DType:
    if out_dtype is not None:
        return number_type(out_dtype, "out_dtype")
    return next((check_number(out.dtype, "out") for out in outs if out is not None), usual)


def check_count(count: object, name: str) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer):
        raise TypeError(f"{name} is {count!r}; it must be an integer")
    if count < 1:
        raise ValueError(f"{name} is {count}; it must be 1 or more")
    return int(count)


def check_ids(device: Device, ids: Array, count: int, of: str, least: int = 0) -> None:
    """Their range is checked only on the CPU: a GPU call must not wait for them."""
    if ids.dtype not in (np.int32, np.int64):
        raise TypeError(f"ids is {ids.dtype}; it must be int32 or int64")
    if device is CPU and ids.size:
        for id in ids.min(), ids.max():
            if not least <= id < count:
                raise IdError(f"ids holds {id}; with {count} {of} an id is {least} to {count - 1}")
