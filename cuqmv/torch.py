"""PyTorch modules. Nothing else that is public imports torch, except cuqmv.transformers."""

from collections.abc import Collection as _Collection
from typing import Any as _Any

import torch as _torch

from cuqmv._checkpoints import mixes as _mixes
from cuqmv._runtime import lookup as _lookup
from cuqmv._torch import fusing as _fusing
from cuqmv._torch import quantizing as _quantizing
from cuqmv._torch.layers import Linear
from cuqmv._transformers import saving as _saving

__all__ = ["Linear", "fuse_", "quantize_"]


def quantize_(
    model: _torch.nn.Module,
    format: str,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    skip: _Collection[str] = (),
    embeddings: bool = False,
    conv1d: bool = False,
    experts: bool = False,
    fallback: bool = False,
    device: _lookup.DeviceLike = None,
) -> _torch.nn.Module:
    """Put a quantized Linear in place of each torch.nn.Linear of `model`, and return `model`.

    `skip` names modules to leave, as named_modules() does, or with patterns such as '*.gate'.
    Adapters are left too, and so are subclasses of torch.nn.Linear, which may do something else.
    `embeddings`, `conv1d` and `experts` also pack torch's embeddings, and transformers' Conv1D
    layers and experts. Tied layers share one weight. It warns if most of the model stays dense.

    With `fallback`, a layer whose K does not fit the format gets the one that `load` would give it.
    A mix, such as 'q4_k_m', always does that, and also leaves the routers of experts in float.
    With a `device`, the layers go there one at a time to be quantized, and then the rest of the
    model follows. After an error in quantizing, the model is unchanged.
    """
    if not isinstance(model, _torch.nn.Module) or type(model) is _torch.nn.Linear:
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a module that contains linear layers"
        )
    kinds = {"embeddings": embeddings, "conv1d": conv1d, "experts": experts}
    for name, flag in (kinds | {"fallback": fallback}).items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; it must be True or False")
    target = None if device is None else _lookup.resolve(device).name
    quantizer = _quantizing.make_quantizer(
        model, format, target, fallback, group_size=group_size, symmetric=symmetric
    )
    wanted = [kind for kind in kinds if kinds[kind]]
    _quantizing.quantize_model(model, quantizer, wanted, skip, _mixes.is_mix(format))
    if target:
        model.to(target)
    _saving.attach(model)
    advice = "embeddings=True, conv1d=True and experts=True cover more kinds of layer"
    _quantizing.warn_if_mostly_dense(model, advice)
    return model


def fuse_(model: _torch.nn.Module, /, *args: _Any, **kwargs: _Any) -> _torch.nn.Module:
    """Let `model` run in fewer launches, and return it.

    It calls `model(*args, **kwargs)` once, without gradients, and fuses only what leaves that
    call's values as they were. A gated MLP becomes `glu`, and an RMS norm one kernel. Under
    torch.compile, packed layers that read the same tensor also share a launch, and a norm becomes
    a part of the next product.

    The model's code and state_dict do not change. A later call that takes another path, or changes
    the tensor between two layers, only launches more.
    """
    if not isinstance(model, _torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    _fusing.fuse(model, lambda: model(*args, **kwargs))
    return model
