"""Keeping torch.compile out of the library's own code."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant(function: _Function) -> _Function:
    """Dynamo calls it as it traces, and keeps the result. This needs no import of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant  # Dynamo fails on sys.modules, which grows while it reads it.
def _has_dynamo() -> bool:
    return "torch._dynamo" in sys.modules


def eager(function: _Function, trace: Callable[[str, Any, Any], Any]) -> _Function:
    """Inside a compiled function, the call is an operator of the graph, or else one graph break.

    Dynamo would otherwise rewrite every frame below it, which gains nothing and can go wrong.
    `trace` takes the function's name and arguments, and gives None where it has no operator.
    """
    name = function.__name__

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if not _has_dynamo():
            return function(*arguments, **options)
        import torch

        if torch.compiler.is_dynamo_compiling():
            result = trace(name, arguments, options)
            if result is not None:
                return result
        # Dynamo passes over this frame if it sees no tensor in it, and would go on with the next.
        elif not getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", bool)():
            return function(*arguments, **options)
        return torch.compiler.disable(function)(*arguments, **options)

    return cast(_Function, call)


def is_compiling(array: object) -> bool:
    """Whether it stands for a tensor in torch.compile. Its operator will check the real one."""
    if not _has_dynamo():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling() and isinstance(array, torch.Tensor))
