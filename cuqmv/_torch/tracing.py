"""Looking at values while torch.compile traces them.

Dynamo runs a `comptime` callback, and a function that is marked constant, for real as it traces.
Neither leaves anything in the graph. Only is_compiling() may be called at other times.
"""

import operator
import threading
from typing import Any

import torch

from cuqmv._interop.dynamo import constant
from cuqmv._ops.kv_cache import KvCache, memory_of
from cuqmv._torch import operands
from cuqmv._weights.weight import torch_state

_answer = threading.local()
_KNOWN_OPERATORS = "aten", "prims", "cuqmv"
_KNOWN_MODULES = "torch", "_operator", "builtins", "math"


def is_compiling() -> bool:
    """True under torch.compile only. The graphs of torch.export must read weights from buffers."""
    return bool(torch.compiler.is_dynamo_compiling() and not _is_exporting())


def take_apart(weights: Any) -> tuple[list[torch.Tensor], str]:
    for w in weights:  # noqa: B007 (the callback reads it)
        torch._dynamo.comptime.comptime(_make_operand)
    return operands.take_apart(weights)


def _make_operand(context: Any) -> None:
    """Makes the weight's operand for real, since Dynamo would otherwise trace its constructor."""
    torch_state(_real(context, "w")).operand  # noqa: B018


def take_cache_apart(cache: KvCache) -> tuple[torch.Tensor, list[int]]:
    memory = memory_of(cache)
    torch._dynamo.comptime.comptime(_make_tensor)
    return memory.tensor, [memory.sequences, *memory.layout]


def _make_tensor(context: Any) -> None:
    _real(context, "memory").tensor  # noqa: B018


def watch(x: torch.Tensor, watcher: object) -> None:
    """Notes x's version for is_unchanged(). The callback reads both arguments from this frame."""
    torch._dynamo.comptime.comptime(_note_version)


def is_unchanged(x: torch.Tensor, watcher: object) -> bool:
    """Whether this graph has called watch() with both, and nothing can have written x since."""
    torch._dynamo.comptime.comptime(_compare_version)
    return _recall()


def has_opaque_call(start: torch.fx.Node, end: torch.fx.Node) -> bool:
    """Whether the nodes after `start`, up to `end`, run code that torch cannot see into.

    Such code, as in a custom operator or a Triton kernel, may write any tensor unnoticed.
    """
    while end is not start and end.op != "root":
        if end.op == "call_function" and _is_opaque(end.target):
            return True
        end = end.prev
    return False


def _is_opaque(function: Any) -> bool:
    if function is operator.setitem:  # torch 2.10 traces it without changing the tensor's version.
        return True
    if isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return str(function).partition(".")[0] not in _KNOWN_OPERATORS
    return (getattr(function, "__module__", "") or "torch").partition(".")[0] not in _KNOWN_MODULES


def _note_version(context: Any) -> None:
    fake = context.get_local("x").as_fake()
    notes = vars(fake).setdefault("_cuqmv_versions", {})
    notes[id(_real(context, "watcher"))] = _version(fake), _last_node(context)


def _compare_version(context: Any) -> None:
    fake, graph = context.get_local("x").as_fake(), context.graph()
    notes = vars(fake).get("_cuqmv_versions", {})
    version, node = notes.get(id(_real(context, "watcher")), (None, None))
    # Through `.data`, torch itself can change a tensor and leave its version.
    evasions = torch._C._autograd._get_data_attr, torch.Tensor.set_
    _answer.value = (
        version is not None
        and version == _version(fake)
        and not any(graph.find_nodes(op="call_function", target=target) for target in evasions)
        and not has_opaque_call(node, _last_node(context))
    )


def _last_node(context: Any) -> Any:
    return next(iter(reversed(context.graph().nodes)))  # torch 2.11 needs the iter().


def _version(fake: Any) -> int | None:
    return None if fake.is_inference() else fake._version


@constant
def _recall() -> bool:
    return bool(_answer.value)


@constant
def _is_exporting() -> bool:
    """This runs untraced, because in torch 2.11 a traced is_exporting() is always true."""
    return bool(torch.compiler.is_exporting())


def _real(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value
