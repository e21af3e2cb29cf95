"""A checkpoint's tensors as a model takes them: packed weights, or torch's tensors on the host."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch

from cuqmv._arrays import temporaries_within
from cuqmv._checkpoints.checkpoint import Checkpoint, TensorInfo, contents
from cuqmv._checkpoints.experts import stack_entries
from cuqmv._checkpoints.files import CheckpointError
from cuqmv._checkpoints.fusing import GROUPS
from cuqmv._formats.act_order import Order
from cuqmv._formats.format import FLOAT_NAMES
from cuqmv._interop import dlpack
from cuqmv._quantize.quantize import quantize
from cuqmv._runtime.device import CPU
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, from_plain

Reader: TypeAlias = Callable[[], Any]
Conversion: TypeAlias = Callable[[torch.Tensor], Mapping[str, torch.Tensor]]


def check_readable(checkpoint: Checkpoint) -> None:
    if problem := next((t.problem for t in checkpoint.tensors.values() if t.problem), None):
        raise CheckpointError(problem)


def with_stacked_experts(checkpoint: Checkpoint) -> Checkpoint:
    own = contents(checkpoint)
    stacked = Checkpoint(own._replace(entries=stack_entries(own.entries, own.metadata)))
    check_readable(stacked)
    return stacked


def readers(checkpoint: Checkpoint) -> dict[str, Reader]:
    """By name. Layers that were saved fused come apart, since a model has a module for each."""
    read = partial(_read, checkpoint, largest_bytes(checkpoint))
    found: dict[str, Reader] = {name: partial(read, name) for name in checkpoint}
    read_whole = lru_cache(maxsize=1)(read)
    for name, info in checkpoint.tensors.items():
        module, _, leaf = name.rpartition(".")
        block, dot, group = module.rpartition(".")
        if info.format in ("fused", "tuple") and group in GROUPS and block[-7:] != "experts":
            del found[name]
            for i, member in enumerate(GROUPS[group]):
                if info.format == "fused" or read_whole(name)[i] is not None:
                    found[f"{block}{dot}{member}.{leaf}"] = partial(_part, read_whole, name, i)
    return found


def largest_bytes(checkpoint: Checkpoint) -> int:
    return max(map(_dense_bytes, checkpoint.tensors.values()), default=0)


def leaving_room(largest: int, own: int) -> AbstractContextManager[None]:
    """Loading may take twice the largest tensor. One tensor takes itself, and its packed copy."""
    return temporaries_within(2 * largest - 1.6 * own)


def _dense_bytes(info: TensorInfo) -> int:
    return max(2 * math.prod(info.shape), info.nbytes)


def _read(checkpoint: Checkpoint, largest: int, name: str) -> Any:
    info = checkpoint.tensors[name]
    if info.quantized or info.format == "fused":
        with leaving_room(largest, _dense_bytes(info)):
            return checkpoint[name]
    value = contents(checkpoint).entries[name].read(CPU)
    return tuple(map(_as_tensor, value)) if isinstance(value, tuple) else _as_tensor(value)


def _part(read: Callable[[str], Any], name: str, index: int) -> Any:
    value = read(name)
    return getattr(value, "parts", value)[index]


def _as_tensor(array: Any) -> Any:
    if array is None:
        return None
    return torch.from_dlpack(dlpack.offer(np.require(array, requirements=["C", "A", "W"])))


def dense(value: Any) -> torch.Tensor:
    if isinstance(value, QuantizedWeight):
        return torch.from_numpy(np.asarray(value.to(CPU)))
    return value


def find_rows(shape: tuple[int, ...], convert: Conversion) -> dict[str, Any] | None:
    """The rows of an (N, K) matrix that each result has, or None unless it only picks rows.

    The conversion is given a matrix in which each element is its own index.
    """
    n, k = shape
    indices = torch.arange(n * k, dtype=torch.int32 if n * k < 2**31 else torch.int64).view(n, k)
    found = {}
    for name, result in convert(indices.clone()).items():
        if result.shape[1:] != (k,) or result.dtype != indices.dtype:
            return None
        rows = result[:, 0] // k % n
        if not result.equal(indices[rows]):
            return None
        found[name] = rows.numpy()
    return found


def select(value: Any, rows: Any) -> Any:
    """Of a weight or a tensor."""
    return value if np.array_equal(rows, np.arange(value.shape[0])) else value[rows]


def select_columns(value: Any, columns: Any) -> Any:
    """`columns` is a permutation. It may cut blocks, so a packed weight only notes the order."""
    if np.array_equal(columns, np.arange(len(columns))):
        return value
    if not isinstance(value, QuantizedWeight):
        return value[:, columns]
    if value.format in FLOAT_NAMES:
        return quantize(np.asarray(value.to(CPU))[:, columns], value.format).to(value.device)
    own = handle(value)
    with own.device.current():
        return from_plain(replace(own.plain(), order=Order.of(columns)), own.device)


def are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return bool(first.equal(second))
    if not isinstance(first, QuantizedWeight) or not isinstance(second, QuantizedWeight):
        return False
    a, b = handle(first).on_host(), handle(second).on_host()
    return (a.format, a.shape, a.order) == (b.format, b.shape, b.order) and all(
        np.array_equal(stream, b.streams[plane]) for plane, stream in a.streams.items()
    )
