"""Layers that read the same tensor. The first launches for all, and the others pick up."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from cuqmv._interop.frameworks import torch_framework
from cuqmv._runtime.device import CPU
from cuqmv._torch import handover, operands, operator, tracing, watch
from cuqmv._torch.layers import Linear, autocast
from cuqmv._torch.operations import linear
from cuqmv._torch.packed import is_traced
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.handle import handle

_stream = torch_framework().stream


class _Waiting(NamedTuple):
    watch: watch.Watch
    context: Any
    results: dict[int, torch.Tensor]  # By the place of a layer that has not asked yet.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.waiting: dict[Group, _Waiting] = {}
        # Only inside a call of the whole model is forget() sure to end every watch.
        self.is_in_model = False


_thread = _Thread()


class Group:
    """It does not refer to its layers, so that dropping a model frees its weights at once."""

    fused: FusedWeight | None = None  # None while the layers are on different devices.
    _traced: Any = None  # While torch.compile traces: x, its autocast type and the results.

    def __init__(self, layers: Sequence[Linear], leader: int = 0) -> None:
        """`leader` is the place of the layer that is called first."""
        self.leader = leader
        self._weights = [layer.weight for layer in layers]
        self._parameters = [layer._parameters for layer in layers]
        for place, layer in enumerate(layers):
            layer._group, layer._place = self, place
        self.update(layers[0])

    def __len__(self) -> int:
        return len(self._weights)

    def update(self, layer: Linear) -> None:
        self._weights[layer._place] = layer.weight
        together = len({handle(w).device for w in self._weights}) == 1
        self.fused = fuse(*self._weights) if together else None
        # A compiled model checks all that it read in tracing at each call, so this is kept ready.
        self._memory, self._text = operands.take_apart(self._weights)

    def result(self, layer: Linear, x: Any) -> torch.Tensor | None:
        """None if the layer has to compute its own."""
        if torch.compiler.is_dynamo_compiling():
            return self._traced_result(layer, x) if tracing.is_compiling() else None
        own, waiting = watch.pause(x), _thread.waiting.pop(self, None)
        if waiting and waiting.watch is not own:
            watch.pause(waiting.watch.x)
            waiting = None
        if self.fused is None or not _thread.is_in_model or is_traced():
            return None
        if layer._place == self.leader and (own := watch.start(x)):
            results = linear(autocast(layer._device_type, x), self.fused, bias=self.biases())
            waiting = _Waiting(own, self._context(layer), dict(enumerate(results)))
        elif waiting is None or waiting.context != self._context(layer):
            return None
        y = waiting.results.pop(layer._place, None)
        if y is not None and waiting.results:
            _thread.waiting[self] = waiting
            waiting.watch.resume()
        return y

    def biases(self) -> list[Any]:
        return [parameters["bias"] for parameters in self._parameters]

    def trace(self, first: Linear, x: torch.Tensor, activation: str | None = None) -> Any:
        """The operator for all layers, which is `glu` with an activation."""
        x = autocast(first._device_type, x)
        operator.refuse_gradient(x, "x")
        x, norm = handover.take(x) if first._follows_norm else (x, None)
        options = operator.options(x.dtype, self.biases(), norm=norm, activation=activation)
        return torch.ops.cuqmv._product(
            x, self._memory, self._text, activation is not None, *options
        )

    def _context(self, layer: Linear) -> Any:
        """All else that a result depends on."""
        device: Any = handle(self._weights[0]).device
        return self.fused, device is CPU or _stream(device), _autocast_type(layer)

    def _traced_result(self, layer: Linear, x: torch.Tensor) -> torch.Tensor | None:
        if self.fused is None:
            return None
        if layer._place == self.leader:
            results = dict(enumerate(self.trace(layer, x)))
            tracing.watch(x, self)
        elif (
            tracing.is_unchanged(x, self)
            and self._traced is not None
            and self._traced[0] is x
            and self._traced[1] == _autocast_type(layer)
        ):
            results = self._traced[2]
        else:
            self._traced = None
            return None
        y = results.pop(layer._place, None)
        self._traced = (x, _autocast_type(layer), results) if results else None
        return y

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("leader", "_weights", "_parameters")}


def begin(*_: object) -> None:
    """A hook for the start of a model's call."""
    if not torch.compiler.is_dynamo_compiling():
        _thread.is_in_model = True


def forget(*_: object) -> None:
    """A hook for the end of a model's call, when results that no layer asked for are dropped."""
    if not torch.compiler.is_dynamo_compiling():
        _thread.is_in_model = False
        while _thread.waiting:
            watch.pause(_thread.waiting.popitem()[1].watch.x)


def _autocast_type(layer: Linear) -> Any:
    device = layer._device_type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
