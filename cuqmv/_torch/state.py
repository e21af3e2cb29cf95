"""Lets load_state_dict take what `cuqmv.load` gives, whose float tensors are NumPy's or CuPy's.

torch refuses those before a layer of cuqmv is asked, so a hook on the modules above it converts
them.
"""

from typing import Any

import torch

from cuqmv._interop import dlpack
from cuqmv._interop.caller import Caller

_MARK = "_cuqmv_accepts_arrays"


def accept_arrays(module: torch.nn.Module) -> None:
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


def _pass_upwards(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """Models are built from their layers up, so this reaches the top of one built by hand.

    A forward that slices a ModuleList gets here too, and torch.compile cannot trace adding a hook.
    """
    if not torch.compiler.is_compiling() and child is not None and vars(child).get(_MARK):
        accept_arrays(parent)


torch.nn.modules.module.register_module_module_registration_hook(_pass_upwards)
