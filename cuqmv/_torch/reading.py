"""What a module's forward can do on any call, as far as its bytecode shows.

Running an example shows only one path through the code. The bytecode shows all of them.
"""

import dis
import inspect
from functools import cache
from types import CodeType
from typing import Any

import torch

from cuqmv._torch.layers import is_conv1d
from cuqmv._torch.stand_in import StandIn

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_DESCRIPTIONS = {*StandIn.ATTRIBUTES, "shape", "ndim", "device"}
# A packed weight also supports `isinstance(w, torch.Tensor)` and `x @ w.T`. These are the words
# that follow `.weight` in their bytecode.
_PACKED_USES = ["torch", "Tensor"], ["T", "@"]
_TORCHS_OWN = torch.nn.Module, torch.nn.Linear, torch.nn.Embedding


def straight_names(module: torch.nn.Module) -> set[str] | None:
    """The attributes and globals that forward uses, or None if it branches or is wrapped."""
    instructions = _instructions(module.__class__)
    if (
        "forward" in vars(module)
        or hasattr(type(module).forward, "__wrapped__")
        or any(i.opcode in _JUMPS or i.opname.startswith("STORE_ATTR") for i in instructions)
    ):
        return None
    return {i.argval for i in instructions if i.opcode in dis.hasname}


def needs_dense(model: torch.nn.Module, name: str) -> bool:
    """Whether the named layer, or a module above it, computes with its `.weight` as a tensor."""
    path = ["self", *name.split(".")]
    # Packing replaces a Conv1D's forward, so what that does with its weight does not count.
    for depth in range(len(path) - is_conv1d(model.get_submodule(name))):
        wanted = [step for step in path[depth + 1 :] if not step.isdigit()] + ["weight"]
        owner = model.get_submodule(".".join(path[1 : depth + 1]))
        if ("self", *wanted) in _tensor_uses(owner.__class__) and not _never_reaches(owner):
            return True
    return False


def _never_reaches(owner: Any) -> bool:
    """Gemma 4 reads its huge embedding as a tensor only to make inputs for each layer.

    Its large models have no such inputs, and its text model does so only if it is given no ids.
    """
    if type(owner).__name__ == "Gemma4Model":
        return not owner.config.text_config.hidden_size_per_layer_input
    return type(owner).__name__ == "Gemma4TextModel"


@cache
def _tensor_uses(kind: type) -> set[tuple[str, ...]]:
    """The attribute chains that forward uses as tensors, such as ('self', 'head', 'weight')."""
    words = [_word(i) for i in _instructions(kind) if i.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    return {
        tuple(words[start : at + 1])
        for at, word in enumerate(words[:-1])
        if word == "weight"
        and words[at + 1] not in _DESCRIPTIONS
        and words[at + 1 : at + 3] not in _PACKED_USES
        for start in range(max(at - 6, 0), at)
    }


def _word(instruction: dis.Instruction) -> str:
    value = instruction.argval
    value = value[-1] if isinstance(value, tuple) and "LOAD_FAST" in instruction.opname else value
    return value if isinstance(value, str) else instruction.argrepr


@cache
def _instructions(kind: type) -> list[dis.Instruction]:
    """The instructions of forward, and of every method of the class that forward can call."""
    classes = [base for base in kind.__mro__ if base not in _TORCHS_OWN]
    found: list[dis.Instruction] = []
    seen: set[str] = set()
    waiting: list[Any] = ["forward"]
    while waiting:
        if isinstance(item := waiting.pop(), CodeType):
            found += dis.get_instructions(item)
            waiting += [*item.co_names, *(c for c in item.co_consts if isinstance(c, CodeType))]
        elif item not in seen:
            seen.add(item)
            members = (vars(base)[item] for base in classes if item in vars(base))
            functions = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
            waiting += [function.__code__ for function in functions if inspect.isfunction(function)]
    return found
