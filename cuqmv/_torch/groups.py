"""Layers that read the same tensor, such as Q, K and V.

Under torch.compile the first of them launches for all, and the others pick up their results.
Eagerly each launches its own, since proving the tensor unchanged costs what sharing would save.
"""

from collections.abc import Sequence
from typing import Any

import torch

from cuqmv._torch import handover, operands, operator, tracing
from cuqmv._torch.layers import Linear, autocast
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.handle import handle


class Group:
    """A group does not refer to its layers, so that dropping a model frees its weights at once."""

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
        # At each call, a compiled model checks every value that it read while tracing. Preparing
        # these two here keeps that list short.
        self._memory, self._text = operands.take_apart(self._weights)

    def biases(self) -> list[Any]:
        return [parameters["bias"] for parameters in self._parameters]

    def trace(self, first: Linear, x: torch.Tensor, activation: str | None = None) -> Any:
        """Traces one operator for all the layers. With an `activation`, it is `glu`."""
        x = autocast(first._device_type, x)
        operator.refuse_gradient(x, "x")
        x, norm = handover.take(x) if first._follows_norm else (x, None)
        options = operator.options(x.dtype, self.biases(), norm=norm, activation=activation)
        return torch.ops.cuqmv._product(
            x, self._memory, self._text, activation is not None, *options
        )

    def result(self, layer: Linear, x: torch.Tensor) -> torch.Tensor | None:
        """The layer's part of the shared launch, or None if it has to compute its own."""
        if not tracing.is_compiling() or self.fused is None:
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


def forget(*_: object) -> None:
    """Pickles of fused models from the first release name this as a hook, and must open."""


def _autocast_type(layer: Linear) -> Any:
    device = layer._device_type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
