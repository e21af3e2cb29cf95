"""PyTorch modules. Only this module imports torch."""

import weakref as _weakref
from collections.abc import Callable as _Callable
from collections.abc import Collection as _Collection
from typing import Any as _Any

import torch as _torch

from cuqmv._interop import caller as _caller
from cuqmv._interop import dlpack as _dlpack
from cuqmv._ops import products as _ops
from cuqmv._quantize import quantize as _quantize
from cuqmv._weights import checks as _checks
from cuqmv._weights import weight as _weight

__all__ = ["Linear", "quantize_"]

# A compiled graph can pass only tensors and plain values, and it specializes on the values. So a
# module stands for its weight by the address of a small tensor.
_weights: dict[int, _weight.QuantizedWeight] = {}


def _run(x: _Any, handle: _Any, out_features: int, bias: _Any) -> _Any:
    if handle.data_ptr() not in _weights:
        raise RuntimeError(
            "the buffer '_handle' of a cuqmv.torch.Linear was replaced; move the module with .to()"
        )
    with _torch.no_grad():
        return _ops.linear(x, _weights[handle.data_ptr()], bias=bias)


def _describe_result(x: _Any, handle: _Any, out_features: int, bias: _Any) -> _Any:
    return x.new_empty((*x.shape[:-1], out_features))


_library = _torch.library.Library("cuqmv", "DEF")
_library.define("_linear(Tensor x, Tensor handle, int out_features, Tensor? bias) -> Tensor")
_library.impl("_linear", _run, "CompositeExplicitAutograd")
_torch.library.register_fake("cuqmv::_linear", _describe_result, lib=_library)


class Linear(_torch.nn.Module):
    """`x @ weight.T + bias` for inference, in place of torch.nn.Linear.

    `weight` is an (N, K) QuantizedWeight, and `bias` any (N,) array on its device. The module runs
    under torch.compile(fullgraph=True), and moves with .to(). Its state_dict holds the
    QuantizedWeight itself.
    """

    def __init__(self, weight: _weight.QuantizedWeight, bias: _Any = None) -> None:
        super().__init__()
        self.out_features, self.in_features = _checks.check_matrix(weight).shape
        self._set_weight(weight)
        if bias is not None:
            bias = _torch.nn.Parameter(_as_bias(bias, weight), requires_grad=False)
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> _weight.QuantizedWeight:
        return self._quantized

    def forward(self, x: _Any) -> _Any:
        if not _torch.compiler.is_compiling():
            return _ops.linear(x, self._quantized, bias=self.bias)
        if x.requires_grad and _torch.is_grad_enabled():
            raise ValueError(
                "x requires a gradient, and cuqmv computes none; call it under torch.no_grad()"
            )
        return _torch.ops.cuqmv._linear(x, self._handle, self.out_features, self.bias)

    def extra_repr(self) -> str:
        return f"{self._quantized!r}, bias={self.bias is not None}"

    def _set_weight(self, weight: _weight.QuantizedWeight) -> None:
        handle = _torch.empty(1, dtype=_torch.uint8, device=weight.device)
        _weights[handle.data_ptr()] = self._quantized = weight
        _weakref.finalize(handle.untyped_storage(), _weights.pop, handle.data_ptr())
        self.register_buffer("_handle", handle, persistent=False)

    def _apply(self, fn: _Callable[[_Any], _Any], recurse: bool = True) -> "Linear":
        weight = self._quantized.to(str(fn(self._handle).device))
        super()._apply(fn, recurse)
        if self._handle.data_ptr() not in _weights:
            self._set_weight(weight)
        return self

    def __setstate__(self, state: dict[str, _Any]) -> None:
        super().__setstate__(state)
        self._set_weight(self._quantized.to(str(self._handle.device)))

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
        bias = state.get(f"{prefix}bias")
        if hasattr(bias, "__dlpack__") and not isinstance(bias, _torch.Tensor):
            state[f"{prefix}bias"] = _as_bias(bias, self._quantized)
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
    return model


def _turn_off_fused_path(module: _torch.nn.Module) -> None:
    """torch's own encoder has a path that reads dense weights, and never calls its layers."""
    if isinstance(module, _torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, _torch.nn.TransformerEncoder):
        module.use_nested_tensor = False


def _as_bias(bias: _Any, weight: _weight.QuantizedWeight) -> _Any:
    if isinstance(bias, _torch.Tensor):
        bias = bias.detach()
    with _caller.Caller(bias, "bias", weight._device) as caller:
        view = caller.view(bias, "bias")
        _checks.check_biases([view], [weight])
        return (
            bias
            if isinstance(bias, _torch.Tensor)
            else _torch.from_dlpack(_dlpack.offer(view.copy()))
        )
