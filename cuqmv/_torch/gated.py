"""Modules that are a gated MLP and nothing else, whose gate and up become one `glu`."""

import operator
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from cuqmv._torch import activations, reading, tracing
from cuqmv._torch.classes import mix_in
from cuqmv._torch.groups import Group
from cuqmv._torch.layers import Linear, autocast
from cuqmv._torch.operations import glu
from cuqmv._torch.packed import is_traced

_TORCHS_NAMES = {"torch", "nn", "functional", "F", "silu", "gelu", "relu", "mul"}


class _Shape(NamedTuple):
    gate: str  # `gate`, `up` and `activates` are names of child modules.
    up: str
    activates: str | None  # None if the activation is a function.
    activating: Any  # The child that `activates` named when the module was fused.
    activation: str  # Its name in `glu`.
    after: tuple[str, ...]  # The children that the product then goes through.


class Gated(torch.nn.Module):
    """An MLP that calls `glu` in place of its gate, up and activation.

    It runs the model's own forward whenever skipping those modules would show, as when one of them
    has a hook or a LoRA adapter.
    """

    _gated: _Shape

    def forward(self, *arguments: Any, **options: Any) -> Any:
        shape, children = self._gated, self._modules
        gate, up = children[shape.gate], children[shape.up]
        if options or len(arguments) != 1 or not _can_skip(shape, children, gate, up):
            return super().forward(*arguments, **options)
        x, group = arguments[0], gate._group
        if torch.compiler.is_dynamo_compiling():
            y = group.trace(up if group.leader else gate, x, shape.activation)[0]
        else:
            x = autocast(gate._device_type, x)
            y = glu(x, group.fused, activation=shape.activation, bias=group.biases())
        for name in shape.after:
            y = children[name](y)
        return y


def _can_skip(shape: _Shape, children: Any, gate: Any, up: Any) -> bool:
    if not (isinstance(gate, Linear) and isinstance(up, Linear)):
        return False
    group, skipped = gate._group, [gate, up]
    if group is None or group is not up._group or group.fused is None or gate._place > up._place:
        return False
    if shape.activates is not None:
        if children[shape.activates] is not shape.activating:
            return False
        skipped.append(shape.activating)
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    for child in skipped:
        if child._forward_hooks or child._forward_pre_hooks or "forward" in child.__dict__:
            return False
    return tracing.is_compiling() or not is_traced()


class _Tracer(torch.fx.Tracer):
    def is_leaf_module(self, module: torch.nn.Module, name: str) -> bool:
        return True


def find_shape(module: torch.nn.Module) -> _Shape | None:
    """None unless the module is a gated MLP.

    Its code must have no branch, and name nothing but its children and torch's functions. The one
    path that a trace shows is then the path of every call.
    """
    if sum(isinstance(child, Linear) for child in module.children()) < 2:
        return None
    names = reading.straight_names(module)
    if names is None or not names <= module._modules.keys() | _TORCHS_NAMES:
        return None
    try:
        x, *nodes, output = _Tracer().trace(module).nodes
    except (torch.fx.proxy.TraceError, TypeError, RuntimeError):
        return None
    if len(nodes) < 4 or nodes[3].target not in (operator.mul, torch.mul) or nodes[3].kwargs:
        return None
    product, *after = nodes[3:]
    chain = zip([product, *after], [*after, output], strict=True)
    if any(node.args != (before,) or node.kwargs for before, node in chain) or not all(
        node.op == "call_module" for node in after
    ):
        return None
    for active, up in product.args, product.args[::-1]:
        if {active, up} < set(nodes[:3]) and active.args and _is_layer(module, up, x):
            gate = active.args[0]
            if _is_layer(module, gate, x) and (activation := _activation(module, active)):
                name = active.target if active.op == "call_module" else None
                later = tuple(node.target for node in after)
                child = module._modules.get(name)
                return _Shape(gate.target, up.target, name, child, activation, later)
    return None


def fuse_gate(module: torch.nn.Module, shape: _Shape) -> None:
    """It does nothing unless the gate and up are a group of their own."""
    gate, up = module._modules[shape.gate], module._modules[shape.up]
    is_pair = gate._group is not None and gate._group is up._group and len(gate._group) == 2
    if is_pair and gate is not up and gate.weight.shape == up.weight.shape:
        Group([gate, up], leader=int(up._place == gate._group.leader))
        module._gated = shape
        mix_in(module, Gated)


def _is_layer(module: torch.nn.Module, node: Any, x: Any) -> bool:
    return (
        getattr(node, "op", None) == "call_module"
        and (node.args, node.kwargs) == ((x,), {})
        and type(module._modules.get(node.target)).forward is Linear.forward
    )


def _activation(module: torch.nn.Module, node: Any) -> str | None:
    if node.op == "call_module":
        child = module._modules.get(node.target)
        is_simple = child is not None and not [*child.children()] and len(node.args) == 1
        return activations.name_of(child) if is_simple and not node.kwargs else None
    if node.op != "call_function" or len(node.all_input_nodes) != 1:
        return None
    return activations.name_of(lambda x: node.target(x, *node.args[1:], **node.kwargs))
