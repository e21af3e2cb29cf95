"""Keeping torch.compile out of the library's own code."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def eager(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Inside a compiled function, the call is one graph break.

    Dynamo would otherwise rewrite every frame below it, which gains nothing and can go wrong.
    """

    @wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            result: _Result = torch.compiler.disable(function)(*arguments, **options)
            return result
        return function(*arguments, **options)

    return call
