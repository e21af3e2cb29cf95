"""What all modules with packed weights share: moving, saving, and showing torch their memory."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cuqmv._interop.frameworks import torch_framework
from cuqmv._torch import operands, state
from cuqmv._torch.stand_in import held
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight, torch_state

ANCHOR = "_anchor"  # An empty parameter, in no state_dict: see quantizing.anchor.
_is_traced = torch_framework().is_traced


def is_traced() -> bool:
    return bool(torch.compiler.is_compiling() or _is_traced())


def parts_of(w: QuantizedWeight | FusedWeight) -> tuple[QuantizedWeight, ...]:
    return w.parts if isinstance(w, FusedWeight) else (w,)


class Packed(torch.nn.Module):
    """A module that has packed weights where a dense one has parameters, under the same names.

    Its buffers are the weights' own memory, so that torch sees all that a graph reads.
    """

    _memory_names: tuple[str, ...] = ()

    def _start(self, weights: Mapping[str, Any], dtype: torch.dtype) -> None:
        """`dtype` is the one that the dense weights would have."""
        for name in weights:
            self._parameters.pop(name, None)
        self._dtype = dtype
        self._hold(weights)
        state.accept_arrays(self)

    def _hold(self, weights: Mapping[str, Any], device: Any = None) -> None:
        weights = {name: held(w, device, self._dtype) for name, w in weights.items()}
        parts: list[Any] = [part for w in weights.values() for part in parts_of(w)]
        memory = [tensor for part in parts for tensor in torch_state(part).operand.buffers]
        _, text = operands.take_apart(parts)
        self._drop_memory()
        self._weights, self._text, self._device_type = weights, text, memory[0].device.type
        self._memory_names = tuple(f"_memory_{i}" for i in range(len(memory)))
        for name, tensor in zip(self._memory_names, memory, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def _drop_memory(self) -> None:
        for name in self._memory_names:
            delattr(self, name)
        self._memory_names = ()

    def _operands(self) -> tuple[list[torch.Tensor], str]:
        """An operator's `memory` and `text`. It reads the buffers, as a tracer may replace them."""
        return [getattr(self, name) for name in self._memory_names], self._text

    def launched_weights(self) -> list[Any]:
        """The weights whose kernels `warmup` compiles for this module."""
        return list(self._weights.values())

    def _marker(self) -> torch.Tensor:
        """An empty tensor with the weights' device and dtype.

        torch cannot move packed weights, since their layout depends on the device. So torch moves
        this tensor, and the weights are then converted to match it.
        """
        device = next(iter(self._weights.values())).device
        return torch.empty(0, dtype=self._dtype, device=device)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        marker = fn(self._marker())
        weights = {name: held(w, marker.device, marker.dtype) for name, w in self._weights.items()}
        self._drop_memory()
        try:
            super()._apply(fn, recurse)
        finally:
            self._dtype = marker.dtype
            self._hold(weights)
        return self

    def __getstate__(self) -> dict[str, Any]:
        buffers = {n: b for n, b in self._buffers.items() if n not in self._memory_names}
        without = {"_buffers": buffers, "_memory_names": (), "marker": self._marker()}
        return dict(super().__getstate__(), **without)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        device = saved.pop("marker").device
        super().__setstate__(saved)
        self._hold(self._weights, device)
        state.accept_arrays(self)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: w for name, w in self._weights.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + ANCHOR, None)

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        *_, missing, _, errors = others
        weights = dict(self._weights)
        for name, old in self._weights.items():
            new, shapes = state.pop(prefix + name, None), [part.shape for part in parts_of(old)]
            if new is None:
                missing.append(prefix + name)
            elif type(new) is not type(old) or [part.shape for part in parts_of(new)] != shapes:
                wanted = " and ".join(map(str, shapes))
                errors.append(f"{prefix}{name} must be a {type(old).__name__} of shape {wanted}")
            else:
                weights[name] = new
        self._hold(weights, self._marker().device)
        if ANCHOR in self._parameters:
            state[prefix + ANCHOR] = self._parameters[ANCHOR]
        super()._load_from_state_dict(state, prefix, *others)
