"""The operator that a traced graph calls in place of `linear`.

A graph can pass only tensors and plain values, and a CUDA graph of it is replayed whenever its
tensors have the addresses that they had. So the operator takes a weight's real memory, with a text
that says how to read it, and depends on nothing else.
"""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._checkpoints.native.read import describe_format, read_format
from cuqmv._formats.act_order import Order
from cuqmv._formats.format import Format
from cuqmv._formats.plain import Plain
from cuqmv._ops.linear import linear
from cuqmv._runtime.device import CPU
from cuqmv._runtime.lookup import find_gpu
from cuqmv._weights.weight import QuantizedWeight, wrap

_BYTES = np.dtype(np.uint8)


def take_apart(w: QuantizedWeight) -> tuple[str, list[torch.Tensor]]:
    """The text, and tensors that share the weight's memory and keep it alive."""
    stored = w._stored
    if isinstance(stored, Tiled):
        arrays = [stored.tiles, stored.tables]
    else:
        arrays = [stored.streams[plane.name] for plane in stored.format.planes]
        arrays += [stored.order.positions.view(_BYTES)[None].copy()] if stored.order else []
    described = describe_format(stored.format) | {"shape": stored.shape}
    described |= {"act_order": stored.order.k if stored.order else 0}
    described |= {"device": w.device.partition(":")[0], "sizes": [array.shape for array in arrays]}
    with w._device.current():
        return json.dumps(described), [torch.from_dlpack(array) for array in arrays]


@lru_cache(maxsize=1024)
def _parse(description: str) -> tuple[Format, dict[str, Any]]:
    described = json.loads(description)
    format = read_format(described)
    assert format, description
    return format, described


def _on_cpu(description: str, memory: list[torch.Tensor]) -> QuantizedWeight:
    (format, described), arrays = _parse(description), [tensor.numpy() for tensor in memory]
    order = Order(arrays.pop().tobytes()) if described["act_order"] else None
    streams = {plane.name: array for plane, array in zip(format.planes, arrays, strict=True)}
    return wrap(Plain(format, tuple(described["shape"]), streams, order), CPU)


@lru_cache(maxsize=1 << 16)  # For the sake of its replays. It owns nothing, and so is never stale.
def _on_gpu(description: str, index: int, *addresses: int) -> QuantizedWeight:
    (format, described), gpu = _parse(description), find_gpu(index)
    tiles, tables = (
        gpu.wrap(address, (rows, length), _BYTES, (length, 1), owner=gpu)
        for address, (rows, length) in zip(addresses, described["sizes"], strict=True)
    )
    # Kernels read the order from the tables. Of a single weight, the host needs only its length.
    order = Order(bytes(2 * described["act_order"])) if described["act_order"] else None
    return wrap(Tiled(format, tuple(described["shape"]), gpu, tiles, tables, order), gpu)


def _run(x: Any, memory: list[torch.Tensor], description: str, bias: Any) -> Any:
    described, device = _parse(description)[1], memory[0].device
    if device.type != described["device"] or not all(
        tensor.shape == tuple(size) and tensor.is_contiguous()
        for tensor, size in zip(memory, described["sizes"], strict=True)
    ):
        raise RuntimeError(
            "the buffers of a cuqmv.torch.Linear were moved or replaced by themselves; "
            "move the module with .to(), and trace it again"
        )
    if device.type == "cpu":
        w = _on_cpu(description, memory)
    else:
        w = _on_gpu(description, device.index, *(tensor.data_ptr() for tensor in memory))
    with torch.no_grad():
        return linear(x, w, bias=bias)


def _describe_result(x: Any, memory: list[torch.Tensor], description: str, bias: Any) -> Any:
    return x.new_empty((*x.shape[:-1], _parse(description)[1]["shape"][0]))


_library = torch.library.Library("cuqmv", "DEF")
_library.define("_linear(Tensor x, Tensor[] memory, str description, Tensor? bias) -> Tensor")
_library.impl("_linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("cuqmv::_linear", _describe_result, lib=_library)
