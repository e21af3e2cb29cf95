"""A weight as a traced graph can pass it: tensors that share its memory, and a text.

A graph can pass only tensors and plain values, and a CUDA graph of it is replayed whenever its
tensors have the addresses that they had. So an operator takes a weight's real memory, with a text
that says how to read it, and depends on nothing else.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import torch

from cuqmv._arrays import Shape
from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._formats.act_order import Order
from cuqmv._formats.description import describe_format, read_format
from cuqmv._formats.format import Format
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU
from cuqmv._runtime.lookup import find_gpu
from cuqmv._weights.fused import fuse
from cuqmv._weights.handle import Handle
from cuqmv._weights.weight import OPERAND_MAKERS, QuantizedWeight, torch_state, wrap

_BYTES = np.dtype(np.uint8)


class Operand:
    """A weight's memory as tensors, which keep it alive, and a `text` that describes it.

    All weights of a shape and format have the same text, so that one graph serves them all.
    """

    def __init__(self, weight: Handle) -> None:
        stored, kind = weight.stored, weight.device.name.partition(":")[0]
        if isinstance(stored, Tiled):
            arrays = [stored.tiles, stored.tables]
        else:
            arrays = [stored.streams[plane.name] for plane in stored.format.planes]
            arrays += [stored.order.positions.view(_BYTES)[None].copy()] if stored.order else []
        described = describe_format(stored.format) | {"shape": stored.shape}
        described |= {"act_order": stored.order.k if stored.order else 0}
        described |= {"device": kind, "sizes": [a.shape for a in arrays]}
        self.text = json.dumps(described)
        self.order = hashlib.sha256(stored.order.data).hexdigest() if stored.order else ""
        with weight.device.current(), torch.inference_mode(False):
            self.buffers = tuple(torch.from_dlpack(array) for array in arrays)
            # Outside a module, only a parameter has a fixed shape and address for torch.compile.
            # A CUDA graph would copy any other tensor at each replay.
            self.memory = tuple(torch.nn.Parameter(own, False) for own in self.buffers)


OPERAND_MAKERS["torch"] = Operand


def take_apart(weights: Sequence[Any]) -> tuple[list[torch.Tensor], str]:
    """The memory of these weights, and a text with a piece for each.

    Parts share a launch only if their act-orders are equal, so the text tells those apart. It has
    no line break, since Inductor copies it into a comment of the code that it generates.
    """
    memory: list[torch.Tensor] = []
    lines = []
    for w in weights:
        operand = torch_state(w).operand
        memory.extend(operand.memory)
        lines.append(operand.text + ";" + (operand.order if len(weights) > 1 else ""))
    return memory, "|".join(lines)


def shapes(text: str) -> list[Shape]:
    each = (described for _, described, _ in _parse(text))
    return [(*own["shape"][:-1], own["act_order"] or own["shape"][-1]) for own in each]


def put_together(memory: Sequence[torch.Tensor], text: str, fused: int = 0) -> list[Any]:
    """The weights that take_apart() was given, with the first `fused` as one FusedWeight."""
    parsed, device = _parse(text), memory[0].device
    sizes = [tuple(size) for _, described, _ in parsed for size in described["sizes"]]
    if device.type != parsed[0][1]["device"] or not all(
        tensor.shape == size and tensor.is_contiguous()
        for tensor, size in zip(memory, sizes, strict=True)
    ):
        raise RuntimeError(
            "the buffers of a packed layer were moved or replaced by themselves; "
            "move the module with .to(), and trace it again"
        )
    if device.type == "cpu":
        return _fusing(list(_on_cpu(text, (tensor.numpy() for tensor in memory))), fused)
    return _on_gpu(text, fused, device.index, *(tensor.data_ptr() for tensor in memory))


def _fusing(weights: list[QuantizedWeight], count: int) -> list[Any]:
    return [fuse(*weights[:count]), *weights[count:]] if count else weights


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[tuple[Format, dict[str, Any], str]]:
    parsed = []
    for line in text.split("|"):
        own, _, order = line.partition(";")
        described = json.loads(own)
        format = read_format(described)
        assert format, line
        parsed.append((format, described, order))
    return parsed


def _on_cpu(text: str, memory: Iterator[Any]) -> Iterator[QuantizedWeight]:
    for format, described, _ in _parse(text):
        streams = {plane.name: next(memory) for plane in format.planes}
        order = Order(next(memory).tobytes()) if described["act_order"] else None
        yield wrap(Plain(format, tuple(described["shape"]), streams, order), CPU)


# The cache keeps each weight's prepared launches. An entry cannot go stale: it owns no memory, and
# only describes whatever lies at its addresses.
@lru_cache(maxsize=1 << 16)
def _on_gpu(text: str, fused: int, index: int, *addresses: int) -> list[Any]:
    gpu, weights, each, orders = find_gpu(index), [], iter(addresses), []
    for format, described, digest in _parse(text):
        tiles, tables = (
            gpu.wrap(address, (rows, length), _BYTES, (length, 1), owner=gpu)
            for address, (rows, length) in zip(islice(each, 2), described["sizes"], strict=True)
        )
        # Kernels read the act-order from the tables. The host needs only its length, and to know
        # which weights have the same one, so a dummy order serves.
        orders.append(digest)
        stand_in = np.full(described["act_order"], orders.index(digest), np.uint16)
        order = Order(stand_in.tobytes()) if described["act_order"] else None
        weights.append(
            wrap(Tiled(format, tuple(described["shape"]), gpu, tiles, tables, order), gpu)
        )
    return _fusing(weights, fused)
