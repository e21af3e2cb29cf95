"""The trial run of fuse_, which finds the fusions that leave an example's values as they were.

A model's own kernels can write a tensor without torch's knowledge, so neither a tensor's identity
nor its version shows that it is unchanged. The trial keeps copies and compares them. It calls the
model only once, since a call may change state, such as a KV cache.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from cuqmv._torch import activations, gated, norms
from cuqmv._torch.layers import Linear


class _Input:
    """A tensor that packed layers read, over a time in which its values stay the same."""

    def __init__(self, x: torch.Tensor, earlier: "_Input | None") -> None:
        self.values = x.clone()
        self.readers: set[Linear] = set()
        self.earlier_readers: set[Linear] = earlier.readers if earlier else set()
        self.newest: Linear | None = None  # The last reader that had never been called before.


class Trial:
    def __init__(self, model: torch.nn.Module, run: Callable[[], Any]) -> None:
        """`run` calls the model."""
        # Each layer, in the order of first calls, with the layer before it that read the same x.
        self.links: dict[Linear, Linear | None] = {}
        self._norm_readers: dict[torch.nn.Module, Linear | None] = {}
        self._verdicts: dict[torch.nn.Module, bool] = {}  # Whether all calls met their formula.
        self._formulas = {m: own for m in model.modules() if (own := norms.find_formula(m))}
        self._shapes = {m: shape for m in model.modules() if (shape := gated.find_shape(m))}
        layers: list[Any] = [m for m in model.modules() if type(m).forward is Linear.forward]
        self._biases = {layer: layer.bias.clone() for layer in layers if layer.bias is not None}
        self._inputs = WeakIdKeyDictionary()  # A copy is dropped along with its tensor.
        self._copies: dict[Any, torch.Tensor] = {}  # Those of the norms and MLPs that are running.
        self._normed: Any = None  # The last norm, and its result, input and gain with their copies.
        with ExitStack() as stack:
            for hook in self._hooks(layers):
                stack.enter_context(hook)
            run()

    def rms_norms(self) -> list[tuple[torch.nn.Module, norms._Formula, Linear | None]]:
        """Each RMS norm, with the layer that could apply it in its place, if there is one."""
        confirmed = (norm for norm in self._formulas if self._verdicts.get(norm))
        return [(norm, self._formulas[norm], self._norm_readers.get(norm)) for norm in confirmed]

    def gated_mlps(self) -> list[tuple[torch.nn.Module, gated._Shape]]:
        return [(mlp, shape) for mlp, shape in self._shapes.items() if self._verdicts.get(mlp)]

    def _hooks(self, layers: list[Linear]) -> Any:
        for layer in layers:
            yield layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
        for norm in self._formulas:
            yield norm.register_forward_pre_hook(self._before_norm)
            yield norm.register_forward_hook(self._after_norm, prepend=True)
        for mlp, shape in self._shapes.items():
            for name in shape.gate, shape.up:
                yield mlp._modules[name].register_forward_hook(partial(self._copy, (mlp, name)))
            check = partial(self._check_product, mlp)
            if shape.after:
                yield mlp._modules[shape.after[0]].register_forward_pre_hook(check, prepend=True)
            else:
                yield mlp.register_forward_hook(check, prepend=True)

    def _before_layer(self, layer: Linear, arguments: Any, options: Any) -> None:
        x = next(iter([*arguments, *options.values()]), None)
        if type(x) is not torch.Tensor:
            self.links.setdefault(layer, None)
            return
        own = self._inputs.get(x)
        if own is None or not _is_same(x, own.values):
            own = self._inputs[x] = _Input(x, own)
        if layer not in self.links:
            self.links[layer], own.newest = own.newest, layer
        elif self.links[layer] in own.earlier_readers - own.readers:  # As in a loop's second pass.
            self.links[layer] = None
        if layer in self._biases and not _is_same(layer.bias, self._biases[layer]):
            self.links[layer] = None
        own.readers.add(layer)
        if self._normed and x is self._normed[1][0][0]:
            (norm, pairs), self._normed = self._normed, None
            self._norm_readers.setdefault(norm, layer)
            if not all(_is_same(*pair) for pair in pairs):
                self._norm_readers[norm] = None

    def _before_norm(self, norm: torch.nn.Module, arguments: Any) -> None:
        if len(arguments) == 1 and isinstance(arguments[0], torch.Tensor):
            self._copies[norm] = arguments[0].clone()

    def _after_norm(self, norm: torch.nn.Module, arguments: Any, y: Any) -> None:
        if (given := self._copies.pop(norm, None)) is None:
            return
        x, formula = arguments[0], self._formulas[norm]
        gain, eps = getattr(norm, formula.gain), getattr(norm, formula.eps)
        expected = norms.apply(formula, given.float(), gain.float(), eps)
        self._judge(norm, _is_same(x, given) and _is_close(y, expected, x, gain))
        self._normed = norm, [(y, y.clone()), (x, given), (gain, gain.clone())]

    def _copy(self, key: Any, layer: Linear, arguments: Any, y: torch.Tensor) -> None:
        self._copies[key] = y.clone()

    def _check_product(self, mlp: Any, _: Any, arguments: Any, result: Any = None) -> None:
        """A hook before the layer that takes the product, or else after the MLP itself."""
        shape = self._shapes[mlp]
        gate, up = (self._copies.pop((mlp, name), None) for name in (shape.gate, shape.up))
        if gate is not None and up is not None:
            expected = activations.IN_TORCH[shape.activation](gate.float()) * up.float()
            self._judge(mlp, _is_close(arguments[0] if shape.after else result, expected, gate))

    def _judge(self, module: torch.nn.Module, agrees: bool) -> None:
        self._verdicts[module] = agrees and self._verdicts.get(module, True)


def _is_same(x: torch.Tensor, copy: torch.Tensor) -> bool:
    is_alike = (x.shape, x.dtype, x.device) == (copy.shape, copy.dtype, copy.device)
    return is_alike and torch.allclose(x, copy, rtol=0, atol=0, equal_nan=True)


def _is_close(found: torch.Tensor, expected: torch.Tensor, *sources: torch.Tensor) -> bool:
    """Whether they differ by no more than a few roundings in the coarsest of the types."""
    if found.shape != expected.shape:
        return False
    rounding = max(torch.finfo(t.dtype).eps for t in (found, *sources))
    found, expected = (t.float().nan_to_num(0, 0, 0) for t in (found, expected))
    return bool((found - expected).norm() <= max(4 * rounding, 1e-5) * expected.norm())
