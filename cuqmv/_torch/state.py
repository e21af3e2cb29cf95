"""Lets load_state_dict take what `cuqmv.load` gives, whose float tensors are NumPy's or CuPy's.

torch refuses such arrays before any layer of cuqmv is asked, so every module above a packed layer
needs a hook that converts them.
"""

from functools import cache
from typing import Any

import torch

from cuqmv._interop import dlpack
from cuqmv._interop.caller import Caller

_MARK = "_cuqmv_accepts_arrays"


def accept_arrays(module: torch.nn.Module) -> None:
    """Puts the hook on the module, and on any module that later gets it as a child."""
    _watch_for_parents()
    if not vars(module).get(_MARK):
        vars(module)[_MARK] = True
        module._register_load_state_dict_pre_hook(_convert_arrays)


def _convert_arrays(state: dict[str, Any], *_: object) -> None:
    """`state` is torch's own copy of the mapping."""
    for name, value in list(state.items()):
        if hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor):
            state[name] = as_tensor(value, name)


def as_tensor(array: Any, name: str) -> torch.Tensor:
    """A copy of another library's array, on the same device."""
    with Caller(array, name) as caller:
        return torch.from_dlpack(dlpack.offer(caller.view(array, name).copy()))


@cache
def _watch_for_parents() -> None:
    """A module cannot learn of its parent, except through this hook on the whole process."""
    torch.nn.modules.module.register_module_module_registration_hook(_pass_upwards)


def _pass_upwards(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """Models are built from their layers up, so this reaches the top of one built by hand.

    A forward that slices a ModuleList gets here too, and torch.compile cannot trace adding a hook.
    """
    if not torch.compiler.is_compiling() and child is not None and vars(child).get(_MARK):
        accept_arrays(parent)
