"""Knowing that a tensor has not changed between two layers, without reading it.

Its version counter is not enough: an inference tensor has none, and `.data` has its own. So while a
tensor is watched it belongs to a subclass that sees each use of it, and which costs other tensors
nothing. Any use that could write it, or hand out its memory, ends the watch.
"""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

_KEY = "_cuqmv_watch"
_COUNTS = "size", "dim", "ndim", "numel", "stride", "__len__"
_Plain, _unseen = torch.Tensor, torch._C.DisableTorchFunctionSubclass


class Watch(NamedTuple):
    x: torch.Tensor
    version: int | None  # It shows writes through views that existed before.

    def resume(self) -> None:
        vars(self.x)[_KEY], self.x.__class__ = self, _Watched


def start(x: Any) -> Watch | None:
    """A watch that is yet to be resumed, or None if x cannot be watched."""
    if type(x) is not _Plain:
        return None
    if not x.is_inference():
        return Watch(x, x._version)
    # The two users are x and the object that stands for its storage.
    return Watch(x, None) if torch._C._storage_Use_Count(x.untyped_storage()._cdata) <= 2 else None


def pause(x: Any) -> Watch | None:
    """Makes x an ordinary tensor again. Gives its watch, if it has not changed under that."""
    if type(x) is not _Watched:
        return None
    x.__class__ = _Plain
    watch: Watch | None = x.__dict__.pop(_KEY, None)
    return watch if watch and (watch.version is None or watch.version == x._version) else None


class _Watched(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        watches = [pause(x) for x in tree_leaves((args, kwargs)) if type(x) is _Watched]
        if watches:
            result = function(*args, **kwargs)
        else:  # Another thread has ended the watch.
            with _unseen():
                result = function(*args, **kwargs)
        for watch in watches:
            if watch and _only_reads(function, kwargs, watch.x, result):
                watch.resume()
        return result


def _only_reads(function: Any, options: Any, x: torch.Tensor, result: Any) -> bool:
    name = getattr(function, "__name__", "_")
    name = function.__self__.__name__ if name == "__get__" else name
    if (
        (name.endswith("_") and not name.endswith("__"))
        or name.startswith(("__i", "__set"))
        or options.get("inplace")
        or "out" in options
        or isinstance(function, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket))
    ):
        return False
    if isinstance(result, torch.Tensor):
        return result is x or not torch._C._is_alias_of(result, x)
    return name in _COUNTS or isinstance(result, (bool, torch.Size, torch.dtype, torch.device))
