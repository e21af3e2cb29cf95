"""Finding what can be fused, by running an example and following its tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import torch

from cuqmv._torch import gated, groups, norms, watch
from cuqmv._torch.classes import unmix
from cuqmv._torch.layers import Linear


class _Flow:
    """Forward hooks that note which layers read which tensor."""

    def __init__(self) -> None:
        self.readers: dict[int, tuple[watch.Watch, list[Linear]]] = {}  # By the watch's id.
        self.norms: dict[torch.nn.Module, Linear | None] = {}  # With the result's first reader.
        self._normed: tuple[Any, Any] = None, None  # The latest norm, and its result.
        self.turns: dict[Linear, int] = {}  # The order of their first calls.
        self._paused: list[watch.Watch | None] = []

    def before_layer(self, layer: Linear, arguments: Any, options: Any) -> None:
        x = next(iter([*arguments, *options.values()]), None)
        own = watch.pause(x) or watch.start(x)
        self._paused.append(own)
        if layer not in self.turns:
            self.turns[layer] = len(self.turns)
            if own:
                self.readers.setdefault(id(own), (own, []))[1].append(layer)
            if x is self._normed[1] and self.norms[self._normed[0]] is None:
                self.norms[self._normed[0]] = layer

    def after_layer(self, *_: object) -> None:
        if (own := self._paused.pop()) and id(own) in self.readers:
            own.resume()

    def after_norm(self, norm: torch.nn.Module, arguments: Any, result: Any) -> None:
        self.norms.setdefault(norm, None)
        self._normed = norm, result


def fuse(model: torch.nn.Module, run: Callable[[], Any]) -> None:
    """`run` calls the model. If that fails, the model is left unfused."""
    _unfuse(model)
    flow = _follow(model, run)
    parents = {child: module for module in model.modules() for child in module.children()}
    for _, readers in flow.readers.values():
        for layers in _split(readers, flow.turns, parents):
            if len(layers) > 1:
                groups.Group(layers)
    with torch.no_grad():
        for module in model.modules():
            gated.fuse_gate(module)
        for norm, reader in flow.norms.items():
            norms.fuse_norm(norm, reader)
    if groups.forget not in model._forward_hooks.values():
        model.register_forward_hook(groups.forget, always_call=True)


def _split(readers: list[Linear], turns: Any, parents: Any) -> list[list[Linear]]:
    """Layers belong together if they are siblings, or if no other runs between them.

    Every layer of a decoder reads the encoder's output. Its results would wait too long.
    """
    found = [readers[:1]]
    for before, layer in pairwise(readers):
        if parents[layer] is not parents[before] and turns[layer] != turns[before] + 1:
            found.append([])
        found[-1].append(layer)
    return found


def _follow(model: torch.nn.Module, run: Callable[[], Any]) -> _Flow:
    flow = _Flow()
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            if type(module).forward is Linear.forward:
                hook = module.register_forward_pre_hook(flow.before_layer, with_kwargs=True)
                stack.enter_context(hook)
                stack.enter_context(module.register_forward_hook(flow.after_layer))
            elif norms.may_be_norm(module):
                stack.enter_context(module.register_forward_hook(flow.after_norm))
        try:
            run()
        finally:
            for own, _ in flow.readers.values():
                watch.pause(own.x)
    return flow


def _unfuse(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Linear):
            module._group, module._follows_norm = None, False
        elif isinstance(module, gated.Gated | norms.Norm):
            unmix(module)
            for name in "_gated", "_formula", "_feeds_product":
                module.__dict__.pop(name, None)
