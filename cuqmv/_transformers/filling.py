"""Putting tensors into a model on `meta`, one at a time."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from cuqmv._checkpoints.experts import find_stacks
from cuqmv._checkpoints.files import File
from cuqmv._runtime.device import Device, Gpu
from cuqmv._torch import experts, layers, quantizing, reading, state
from cuqmv._torch.packed import Packed, parts_of
from cuqmv._transformers import tensors
from cuqmv._transformers.matching import Job, find_ties
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.stacking import split_experts
from cuqmv._weights.weight import QuantizedWeight


class Filler:
    def __init__(
        self, model: Any, device: Device, quantizer: quantizing.Quantizer | None, file: File
    ) -> None:
        """`quantizer` is for experts that `load` has left in float. Errors name `file`."""
        self._model, self._device, self._quantizer, self._file = model, device, quantizer, file
        self._places = model.state_dict()
        self._stacks = find_stacks({n: tuple(p.shape) for n, p in self._places.items()})
        self._ties = {name: names for names in find_ties(model) for name in names}
        self._in_float32 = list(model._get_dtype_plan(model.dtype))
        self._values: dict[str, Any] = {}  # Packed weights, and the model's own tensors.

    def fill(self, jobs: Iterable[Job], float_jobs: Iterable[Job]) -> None:
        """`float_jobs` read the same tensors as `jobs`, but do not quantize them."""
        in_float = {name: job for job in float_jobs for name in job.targets}
        for job in jobs:
            self._run(job, in_float)
            if isinstance(self._device, Gpu):  # Reading leaves pieces of every size in CuPy's pool.
                self._device.free_idle_memory()
        for name, names in self._ties.items():
            if name not in self._values and (given := self._values.keys() & names):
                self._values[name] = self._fit(name, self._values[min(given)])
        for name in self._values:
            self._put(name)
        self._model.to(self._device.name)
        quantizing.untie(self._model)
        state.accept_arrays(self._model)
        quantizing.anchor(self._model)

    def _run(self, job: Job, in_float: Mapping[str, Job]) -> None:
        for name, value in job.run().items():
            value = self._fit(name, value)
            # A matrix that stays dense would only lose by having been quantized.
            if isinstance(value, torch.Tensor) and value.ndim > 1 and name in in_float:
                value = self._fit(name, in_float[name].run()[name])
            # A file may hold a tied tensor under each name. If they differ, each is meant.
            others = (self._values[other] for other in self._ties[name] if other in self._values)
            self._values[name] = next((v for v in others if tensors.are_equal(v, value)), value)

    def _fit(self, name: str, value: Any) -> Any:
        """A packed weight if the module can take one, and else a tensor for it."""
        path, _, leaf = name.rpartition(".")
        module, place = self._model.get_submodule(path), self._places[name]
        kind = quantizing.kind_of(module)
        if kind == "experts" and leaf in experts.MATRICES:
            return self._fit_experts(name, module, leaf, value)
        if isinstance(value, FusedWeight | tuple):
            raise self._file.error(f"the tensor for {name!r} has parts, and must have none")
        if isinstance(value, QuantizedWeight):
            is_turned = (kind == "conv1d" and leaf == "weight") or self._stacks.get(name)
            self._check_shape(name, value.shape, (place.mT if is_turned else place).shape)
            if kind and leaf == "weight" and not reading.needs_dense(self._model, path):
                return value
            value = tensors.dense(value).mT if is_turned else tensors.dense(value)
        return self._as_tensor(name, value)

    def _fit_experts(self, name: str, module: Any, leaf: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if self._quantizer is None:
                return self._as_tensor(name, value)
            self._check_shape(name, value.shape, self._places[name].shape)
            try:
                return quantizing.quantize_experts(module, name, value, self._quantizer)
            except ValueError as error:
                raise self._file.error(f"tensor {name!r} cannot be quantized: {error}") from error
        count, n, k = experts.shape_of(module, leaf)
        if leaf == "gate_up_proj" and isinstance(value, FusedWeight):
            self._check_shape(name, [w.shape for w in value.parts], [(count, n // 2, k)] * 2)
            return value
        self._check_shape(name, getattr(value, "shape", ()), (count, n, k))
        if leaf == "gate_up_proj":
            return fuse(*split_experts(value, experts.halves(module)))
        return value

    def _as_tensor(self, name: str, value: torch.Tensor) -> torch.Tensor:
        place = self._places[name]
        if value.ndim < place.ndim and value.shape == place.squeeze().shape:
            value = value.reshape(place.shape)  # A GGUF drops axes of length 1.
        self._check_shape(name, value.shape, place.shape)
        if isinstance(value, torch.nn.Parameter):  # It is tied.
            return value
        if place.is_floating_point() and not value.is_floating_point():
            raise self._file.error(f"the tensor for {name!r} is {value.dtype}; it must hold floats")
        is_wide = place.is_floating_point() and any(re.search(p, name) for p in self._in_float32)
        value = value.to(torch.float32 if is_wide else place.dtype).contiguous()
        return torch.nn.Parameter(value.to(self._device.name), requires_grad=False)

    def _put(self, name: str) -> None:
        path, _, leaf = name.rpartition(".")
        module, value = self._model.get_submodule(path), self._values[name]
        if isinstance(value, torch.Tensor):
            setattr(module, leaf, value if leaf in module._parameters else value.data)
        elif leaf == "weight":
            layers.pack_in_place(module, value)
        elif not isinstance(module, Packed):
            both = [self._values[f"{path}.{own}"] for own in experts.MATRICES]
            if any(isinstance(own, torch.Tensor) for own in both):
                parts = [tensors.dense(part) for part in parts_of(value)]
                setattr(module, leaf, self._as_tensor(name, experts.dense_parameter(module, parts)))
            else:
                experts.pack_in_place(module, *both)

    def _check_shape(self, name: str, found: Any, wanted: Any) -> None:
        if tuple(found) != tuple(wanted):
            raise self._file.error(
                f"the tensor for {name!r} has shape {tuple(found)}, but the model's settings call "
                f"for {tuple(wanted)}"
            )
