"""Looking at values while torch.compile traces them.

Dynamo runs a `comptime` callback, and a function that is marked constant, for real as it traces.
Neither leaves anything in the graph. Only is_compiling() may be called at other times.
"""

import threading
from typing import Any

import torch

from cuqmv._interop.dynamo import constant
from cuqmv._torch import operands
from cuqmv._weights.weight import torch_state

_answer = threading.local()


def is_compiling() -> bool:
    """For torch.compile, and not for torch.export, whose graphs read weights from buffers."""
    return bool(torch.compiler.is_dynamo_compiling() and not _is_exporting())


def take_apart(weights: Any) -> tuple[list[torch.Tensor], str]:
    for w in weights:  # noqa: B007 (the callback reads it)
        torch._dynamo.comptime.comptime(_make_operand)
    return operands.take_apart(weights)


def _make_operand(context: Any) -> None:
    """Before Dynamo looks for it, and would trace its making."""
    torch_state(_real(context, "w")).operand  # noqa: B018


def watch(x: torch.Tensor, watcher: object) -> None:
    torch._dynamo.comptime.comptime(_note_version)


def is_unchanged(x: torch.Tensor, watcher: object) -> bool:
    """Whether this graph has called watch() with both, and nothing can have written x since."""
    torch._dynamo.comptime.comptime(_compare_version)
    return _recall()


def _note_version(context: Any) -> None:
    fake = context.get_local("x").as_fake()
    vars(fake).setdefault("_cuqmv_versions", {})[id(_real(context, "watcher"))] = _version(fake)


def _compare_version(context: Any) -> None:
    fake, graph = context.get_local("x").as_fake(), context.graph()
    noted = vars(fake).get("_cuqmv_versions", {}).get(id(_real(context, "watcher")))
    # Reading and setting `.data` are the ways to change a tensor but not its version.
    evasions = torch._C._autograd._get_data_attr, torch.Tensor.set_
    evaded = any(graph.find_nodes(op="call_function", target=target) for target in evasions)
    _answer.value = noted is not None and noted == _version(fake) and not evaded


def _version(fake: Any) -> int | None:
    return None if fake.is_inference() else fake._version


@constant
def _recall() -> bool:
    return bool(_answer.value)


@constant
def _is_exporting() -> bool:
    """Traced, torch 2.11's function always says so."""
    return bool(torch.compiler.is_exporting())


def _real(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().value
