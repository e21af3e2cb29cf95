"""PyTorch modules. Nothing else that is public imports torch."""

from collections.abc import Callable as _Callable
from collections.abc import Collection as _Collection
from typing import Any as _Any

import torch as _torch

from cuqmv._interop import caller as _caller
from cuqmv._interop import frameworks as _frameworks
from cuqmv._ops import checks as _checks
from cuqmv._ops import linear as _linear
from cuqmv._quantize import quantize as _quantize
from cuqmv._torch import operator as _operator
from cuqmv._torch import state as _state
from cuqmv._weights import weight as _weight

__all__ = ["Linear", "quantize_"]

_is_traced = _frameworks.torch_framework().is_traced


class Linear(_torch.nn.Module):
    """`x @ weight.T + bias` for inference, in place of torch.nn.Linear.

    `weight` is an (N, K) QuantizedWeight, and `bias` any (N,) array on its device. The module runs
    under torch.compile(fullgraph=True) and other tracers, follows autocast, and moves with .to().
    Its state_dict holds the QuantizedWeight itself.
    """

    def __init__(self, weight: _weight.QuantizedWeight, bias: _Any = None) -> None:
        super().__init__()
        self.out_features, self.in_features = _weight.check_matrix(weight).shape
        self._memory_names: list[str] = []
        self._set_weight(weight)
        if bias is not None:
            bias = _torch.nn.Parameter(_as_bias(bias, weight), requires_grad=False)
        self.register_parameter("bias", bias)
        _state.accept_arrays(self)

    @property
    def weight(self) -> _weight.QuantizedWeight:
        return self._quantized

    def forward(self, x: _torch.Tensor) -> _torch.Tensor:
        if _torch.is_autocast_enabled(self._device_type) and _is_autocast(x):
            x = x.to(_torch.get_autocast_dtype(self._device_type))
        if not (_torch.compiler.is_compiling() or _is_traced()):
            return _linear.linear(x, self._quantized, bias=self.bias)
        if x.requires_grad and _torch.is_grad_enabled():
            raise ValueError(
                "x requires a gradient, and cuqmv computes none; call it under torch.no_grad()"
            )
        memory = [getattr(self, name) for name in self._memory_names]
        return _torch.ops.cuqmv._linear(x, memory, self._description, self.bias)

    def extra_repr(self) -> str:
        return f"{self._quantized!r}, bias={self.bias is not None}"

    def _set_weight(self, weight: _weight.QuantizedWeight) -> None:
        """The buffers are the weight's own memory, so that torch sees all that a graph reads."""
        description, memory = _operator.take_apart(weight)
        self._drop_memory()
        self._quantized, self._description = weight, description
        self._device_type = memory[0].device.type
        self._memory_names = [f"_memory_{i}" for i in range(len(memory))]
        for name, tensor in zip(self._memory_names, memory, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def _drop_memory(self) -> None:
        for name in self._memory_names:
            delattr(self, name)
        self._memory_names = []

    def _marker(self) -> _torch.Tensor:
        """Where torch takes it, the weight follows. Its bytes are not torch's to copy."""
        return _torch.empty(0, dtype=_torch.uint8, device=self._quantized.device)

    def _apply(self, fn: _Callable[[_Any], _Any], recurse: bool = True) -> "Linear":
        weight = self._quantized.to(fn(self._marker()).device)
        self._drop_memory()
        try:
            super()._apply(fn, recurse)
        finally:
            self._set_weight(weight)
        return self

    def __getstate__(self) -> dict[str, _Any]:
        buffers = {n: b for n, b in self._buffers.items() if n not in self._memory_names}
        without = {"_buffers": buffers, "_memory_names": [], "marker": self._marker()}
        return dict(super().__getstate__(), **without)

    def __setstate__(self, state: dict[str, _Any]) -> None:
        device = state.pop("marker").device
        super().__setstate__(state)
        self._set_weight(self._quantized.to(device))

    def _save_to_state_dict(self, destination: _Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._quantized
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: _Any, prefix: str, *others: _Any) -> None:
        *_, missing, _, errors = others
        name, shape = f"{prefix}weight", self._quantized.shape
        weight = state.pop(name, None)
        if weight is None:
            missing.append(name)
        elif not isinstance(weight, _weight.QuantizedWeight) or weight.shape != shape:
            errors.append(f"{name} must be a QuantizedWeight of shape {shape}")
        else:
            self._set_weight(weight.to(self._quantized.device))
        super()._load_from_state_dict(state, prefix, *others)


def quantize_(
    model: _torch.nn.Module,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    skip: _Collection[str] = (),
) -> _torch.nn.Module:
    """Put a quantized Linear in place of each torch.nn.Linear of `model`, and return `model`.

    `skip` names layers to leave, as named_modules() does. Subclasses are left too, since they may
    do something else. After an error the model is unchanged.
    """
    if not isinstance(model, _torch.nn.Module) or type(model) is _torch.nn.Linear:
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a module that contains linear layers"
        )
    modules: dict[str, _Any] = dict(model.named_modules(remove_duplicate=False))
    layers = {name: layer for name, layer in modules.items() if type(layer) is _torch.nn.Linear}
    for name in [skip] if isinstance(skip, str) else skip:
        if name not in modules:
            raise ValueError(f"skip names {name!r}, and the model has no such layer")
        layers = {n: layer for n, layer in layers.items() if not f"{n}.".startswith(f"{name}.")}

    replacements: dict[_Any, Linear] = {}
    for name, layer in layers.items():
        if layer not in replacements:
            try:
                weight = _quantize.quantize(
                    layer.weight.detach(), format, group_size=group_size, symmetric=symmetric
                )
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from error
            replacements[layer] = Linear(weight, layer.bias).train(layer.training)
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, replacements[layer])
    for module in modules.values():
        _turn_off_fused_path(module)
        _state.accept_arrays(module)
    return model


def _turn_off_fused_path(module: _torch.nn.Module) -> None:
    """torch's own encoder has a path that reads dense weights, and never calls its layers."""
    if isinstance(module, _torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, _torch.nn.TransformerEncoder):
        module.use_nested_tensor = False


def _is_autocast(x: _Any) -> bool:
    """Whether autocast would give torch.nn.Linear this input in another type."""
    return isinstance(x, _torch.Tensor) and x.is_floating_point() and x.dtype != _torch.float64


def _as_bias(bias: _Any, weight: _weight.QuantizedWeight) -> _Any:
    if isinstance(bias, _torch.Tensor):
        bias = bias.detach()
    with _caller.Caller(bias, "bias", weight._device) as caller:
        _checks.check_biases([caller.view(bias, "bias")], [weight])
    return bias if isinstance(bias, _torch.Tensor) else _state.as_tensor(bias, "bias")
