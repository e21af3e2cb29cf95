"""Making room on a full GPU. Each library keeps a cache that the others cannot use."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from cuqmv._runtime.lookup import open_gpus

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def is_out_of_memory(error: BaseException) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError) if torch else MemoryError)


def making_room(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """If memory runs out, the caches are emptied and the function runs once more.

    So it must have changed nothing by then.
    """

    @wraps(function)
    def attempt_twice(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        try:
            return function(*arguments, **options)
        except (MemoryError, RuntimeError) as error:
            if not (is_out_of_memory(error) and open_gpus()):
                raise
        # Only here has the error let go of the first attempt's arrays.
        _free_idle_memory()
        return function(*arguments, **options)

    return attempt_twice


def _free_idle_memory() -> None:
    torch = sys.modules.get("torch")
    for gpu in open_gpus():
        gpu.free_idle_memory()
        with gpu.current():
            if (
                torch
                and torch.cuda.is_initialized()
                and not torch.cuda.is_current_stream_capturing()
            ):
                torch.cuda.empty_cache()
