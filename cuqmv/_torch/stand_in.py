"""What model code reads of a layer's weight, as if that were a tensor."""

import math
import weakref
from typing import Any

import torch

from cuqmv._runtime.lookup import resolve
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, torch_state, wrap


class _DeviceName(str):
    """A weight's device is a string. This one can be read like a torch.device as well."""

    __hash__ = str.__hash__

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return None if self == "cpu" else int(self.partition(":")[2])

    def __eq__(self, other: object) -> bool:
        return str(self) == (str(other) if isinstance(other, torch.device) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class StandIn:
    """A tensor's attributes for a packed weight. `dtype` is what the dense weight would have."""

    ATTRIBUTES = (
        *("dtype", "requires_grad", "grad", "is_cuda", "is_cpu", "is_meta"),
        *("size", "dim", "numel", "nelement", "is_floating_point"),
    )
    requires_grad, grad, is_meta = False, None, False

    def __init__(self, w: QuantizedWeight, dtype: torch.dtype) -> None:
        self.dtype, self._shape, self._name = dtype, w.shape, _DeviceName(w.device)
        self._device = torch.device(self._name)
        self.is_cpu, self.is_cuda = self._name == "cpu", self._name != "cpu"
        # This weight's copies, by device and dtype. Tied layers move one at a time, and must all
        # end up with the same copy.
        self.twins: Any = weakref.WeakValueDictionary()

    @property
    def device(self) -> Any:
        return self._device if torch.compiler.is_dynamo_compiling() else self._name

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self._shape) if dim is None else self._shape[dim]

    def dim(self) -> int:
        return len(self._shape)

    def numel(self) -> int:
        return math.prod(self._shape)

    nelement = numel

    def is_floating_point(self) -> bool:
        return True


def held(w: Any, device: Any, dtype: torch.dtype) -> Any:
    """The weight as a module holds it: on `device`, with a stand-in of `dtype`.

    Other modules may hold `w` too, so a change of dtype gives a new weight on the same memory.
    """
    if isinstance(w, FusedWeight):
        parts = tuple(held(part, device, dtype) for part in w.parts)
        return w if parts == w.parts else fuse(*parts)
    own, state = handle(w), torch_state(w)
    if state.stand_in is None:
        state.stand_in = StandIn(w, dtype)
    target = own.device if device is None else resolve(device)
    if target is own.device and dtype == state.stand_in.dtype:
        return w
    twin = state.stand_in.twins.get((target, dtype))
    if twin is None:
        twin = wrap(own.stored, target) if target is own.device else w.to(target)
        torch_state(twin).stand_in = StandIn(twin, dtype)
        state.stand_in.twins[target, dtype] = twin
    return twin
