"""Packed linear layers and embeddings."""

from collections.abc import Mapping
from typing import Any

import torch

from cuqmv._interop.caller import Caller
from cuqmv._ops import checks
from cuqmv._torch import handover, operator, state
from cuqmv._torch.classes import mix_in
from cuqmv._torch.operations import linear, take
from cuqmv._torch.packed import Packed, is_traced
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, check_matrix


class Linear(Packed):
    """`x @ weight.T + bias` for inference, in place of torch.nn.Linear.

    `weight` is an (N, K) QuantizedWeight, and `bias` any (N,) array on its device. The module runs
    under torch.compile(fullgraph=True) and other tracers, follows autocast, and moves with .to().
    Its state_dict holds the QuantizedWeight itself.
    """

    __module__ = "cuqmv.torch"

    # fuse_ sets these: the group of layers that read the same x, this layer's index in the group,
    # and whether x is the result of an RMS norm.
    _group: Any = None
    _place = 0
    _follows_norm = False

    def __init__(self, weight: QuantizedWeight, bias: Any = None) -> None:
        super().__init__()
        self.out_features, self.in_features = check_matrix(weight).shape
        if bias is not None:
            bias = torch.nn.Parameter(_as_bias(bias, weight), requires_grad=False)
        self.register_parameter("bias", bias)
        usual = torch.get_default_dtype() if bias is None else bias.dtype
        self._start({"weight": weight}, getattr(weight, "dtype", usual))

    @property
    def weight(self) -> QuantizedWeight:
        return self._weights["weight"]  # type: ignore[no-any-return]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._group is not None and (y := self._group.result(self, x)) is not None:
            return y
        x = autocast(self._device_type, x)
        if not is_traced():
            return linear(x, self._weights["weight"], bias=self.bias)
        operator.refuse_gradient(x, "x")
        x, norm = handover.take(x) if self._follows_norm else (x, None)
        options = operator.options(x.dtype, [self.bias], norm=norm)
        return torch.ops.cuqmv._product(x, *self._operands(), False, *options)[0]

    def extra_repr(self) -> str:
        return f"{self.weight!r}, bias={self.bias is not None}"

    def launched_weights(self) -> list[Any]:
        return [self.weight, None if self._group is None else self._group.fused]

    def _hold(self, weights: Mapping[str, Any], device: Any = None) -> None:
        super()._hold(weights, device)
        if self._group is not None:
            self._group.update(self)


class DropIn(Linear, torch.nn.Linear):
    """A Linear that is also a torch.nn.Linear, for libraries that check the class, as PEFT does."""


class Embedding(Packed, torch.nn.Embedding):
    """A packed embedding. It gives rows in the dtype that the dense table would have."""

    @property
    def weight(self) -> QuantizedWeight:
        return self._weights["weight"]  # type: ignore[no-any-return]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_traced():
            return torch.ops.cuqmv._take(input, *self._operands(), self._dtype)
        return take(self._weights["weight"], input, dtype=self._dtype)

    def extra_repr(self) -> str:
        return repr(self.weight)


def autocast(device_type: str, x: Any) -> Any:
    """Casts x as autocast would for a torch.nn.Linear."""
    if (
        torch.is_autocast_enabled(device_type)
        and isinstance(x, torch.Tensor)
        and x.is_floating_point()
        and x.dtype != torch.float64
    ):
        return x.to(torch.get_autocast_dtype(device_type))
    return x


def is_conv1d(module: torch.nn.Module) -> bool:
    """Whether it is transformers' Conv1D, which is a linear layer with a (K, N) weight."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def pack_in_place(module: torch.nn.Module, w: QuantizedWeight) -> None:
    """Gives a linear layer, Conv1D or embedding a packed weight. A subclass keeps its forward."""
    dtype = module.weight.dtype
    if isinstance(module, torch.nn.Embedding):
        mix_in(module, Embedding, beneath=True)
    elif is_conv1d(module):
        module.__class__ = DropIn
        module.out_features, module.in_features = w.shape
    else:
        mix_in(module, DropIn, beneath=True)
    module.requires_grad_(False)
    module._start({"weight": w}, dtype)


def _as_bias(bias: Any, weight: QuantizedWeight) -> Any:
    if isinstance(bias, torch.Tensor):
        bias = bias.detach()
    with Caller(bias, "bias", handle(weight).device) as caller:
        checks.check_biases([caller.view(bias, "bias")], [weight])
    return bias if isinstance(bias, torch.Tensor) else state.as_tensor(bias, "bias")
