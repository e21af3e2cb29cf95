"""Quantizing the layers of a model that is in memory."""

import fnmatch
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from cuqmv._checkpoints.matrices import ROUTER
from cuqmv._checkpoints.mixes import Recipe, is_mix
from cuqmv._quantize.quantize import quantize
from cuqmv._torch import experts, layers, reading, state
from cuqmv._torch.packed import ANCHOR, Packed, parts_of
from cuqmv._torch.stand_in import held
from cuqmv._weights.fused import fuse
from cuqmv._weights.weight import QuantizedWeight

Quantizer = Callable[[str, torch.Tensor], QuantizedWeight]  # It takes a parameter's name too.
_LORA = re.compile(r"(^|\.)lora(_\w+)?\.")


def kind_of(module: torch.nn.Module) -> str | None:
    """The kind of layer, named as in the options of quantize_, or None if it cannot be packed."""
    if isinstance(module, Packed):
        return None
    if experts.is_experts(module):
        return "experts"
    if "weight" not in module._parameters:  # A parametrized layer computes its weight.
        return None
    if isinstance(module, torch.nn.Embedding):
        return "embeddings" if module.max_norm is None else None
    if layers.is_conv1d(module):
        return "conv1d"
    return "linear" if isinstance(module, torch.nn.Linear) else None


def make_quantizer(
    model: torch.nn.Module, format: str, device: Any, fallback: bool, **options: Any
) -> Quantizer:
    """A mix always falls back on stand-in formats, as it does in llama.cpp."""
    settings = getattr(getattr(model, "config", None), "__dict__", {})
    recipe = Recipe(format, model.state_dict(), settings, **options)

    def quantizer(name: str, dense: torch.Tensor) -> QuantizedWeight:
        dense = dense.detach() if device is None else dense.detach().contiguous().to(device)
        own = recipe.choose(name, dense.shape[-1]) if fallback or is_mix(format) else recipe.usual
        return quantize(dense, own, **recipe.options(own))

    return quantizer


def quantize_experts(module: Any, name: str, dense: torch.Tensor, quantizer: Quantizer) -> Any:
    """`name` is the parameter's, in the whole model."""
    parts = experts.dense_parts(module, name.rpartition(".")[2], dense)
    weights = [quantizer(name, part) for part in parts]
    return fuse(*weights) if len(weights) > 1 else weights[0]


def quantize_model(
    model: torch.nn.Module,
    quantizer: Quantizer,
    kinds: Collection[str],
    skip: Collection[str],
    skips_routers: bool,
) -> None:
    """The model changes only after every weight is made."""
    experts.add_flags(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    left = _find_skipped(modules, skip) + _find_adapters(modules)
    if skips_routers:
        left += [
            n for n, m in modules.items() if ROUTER.search(n) or getattr(m, "out_features", 0) == 1
        ]
    chosen = {
        name: module
        for name, module in modules.items()
        if _is_covered(model, name, module, kinds)
        and not any(f"{name}.".startswith(f"{above}.") for above in left)
    }
    # All but plain linear layers are packed in place, which affects every name that they have. So
    # such a layer stays dense if any of its names is skipped.
    kept = {m for name, m in modules.items() if name not in chosen and kind_of(m) != "linear"}
    chosen = {name: module for name, module in chosen.items() if module not in kept}
    weights: dict[Any, Any] = {}  # Tied layers get one weight.
    for name, module in chosen.items():
        try:
            if _key(module) not in weights:
                weights[_key(module)] = _quantize(name, module, quantizer)
        except ValueError as error:
            raise ValueError(f"layer {name!r}: {error}") from error

    packed = {module: _pack(module, weights[_key(module)]) for module in set(chosen.values())}
    for name, module in chosen.items():
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, packed[module])
    for module in modules.values():
        _turn_off_fused_path(module)
        state.accept_arrays(module)
    untie(model)
    if hasattr(model, "all_tied_weights_keys"):
        anchor(model)


def anchor(model: torch.nn.Module) -> None:
    """transformers asks a model's first parameter for its device and dtype, at every step. So a
    model that begins with a packed layer gets an empty one there."""
    for module in model.modules():
        if any(p is not None and p.is_floating_point() for p in module._parameters.values()):
            return
        if isinstance(module, Packed):
            module.register_parameter(ANCHOR, torch.nn.Parameter(module._marker(), False))
            return


def untie(model: torch.nn.Module) -> None:
    """transformers ties parameters by name, and would fail on a weight that is no parameter."""
    for module in model.modules():
        if ties := getattr(module, "all_tied_weights_keys", None):
            own = dict(module.named_parameters(remove_duplicate=False))
            own |= module.named_buffers(remove_duplicate=False)
            kept = {a: b for a, b in ties.items() if a in own and own[a] is own.get(b)}
            if len(kept) < len(ties):
                module.all_tied_weights_keys, module._tied_weights_keys = kept, dict(kept)


def count_packed(modules: Iterable[torch.nn.Module]) -> int:
    """The number of weights. Tied ones count once."""
    weights = (w for m in modules if isinstance(m, Packed) for w in m._weights.values())
    return sum(math.prod(part.shape) for part in {part for w in weights for part in parts_of(w)})


def warn_if_mostly_dense(model: torch.nn.Module, advice: str) -> None:
    dense = {name: p.numel() for name, p in model.named_parameters() if p.ndim > 1}
    packed = count_packed(model.modules())
    if (total := sum(dense.values())) > packed:
        warnings.warn(
            f"{total / (total + packed):.0%} of the model's weights stay dense, of which the "
            f"largest is {max(dense, key=dense.__getitem__)!r}; {advice}",
            stacklevel=3,
        )


def _is_covered(model: Any, name: str, module: Any, kinds: Collection[str]) -> bool:
    kind = kind_of(module)
    if kind == "linear":
        return type(module) is torch.nn.Linear
    return bool(name) and kind in kinds and not reading.needs_dense(model, name)


def _find_skipped(modules: dict[str, Any], skip: Collection[str]) -> list[str]:
    skipped = []
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip holds {pattern!r}; it must hold names or patterns, as strings")
        found = [n for n in modules if n == pattern or fnmatch.fnmatchcase(n, pattern)]
        if not found:
            raise ValueError(f"skip names {pattern!r}, and the model has no such layer")
        skipped += found
    return skipped


def _find_adapters(modules: dict[str, Any]) -> list[str]:
    """The names of LoRA adapters. PEFT's layers list theirs, and others have "lora" in them."""
    found = [name for name in modules if _LORA.search(f"{name}.".lower())]
    for name, module in modules.items():
        found += [f"{name}.{own}" for own in getattr(type(module), "adapter_layer_names", ())]
    return found


def _key(module: Any) -> Any:
    return id(module) if kind_of(module) in ("experts", "conv1d") else id(module.weight)


def _quantize(name: str, module: Any, quantizer: Quantizer) -> Any:
    if kind_of(module) == "experts":
        return [
            quantize_experts(module, f"{name}.{own}", getattr(module, own), quantizer)
            for own in experts.MATRICES
        ]
    dense = module.weight.T if kind_of(module) == "conv1d" else module.weight
    return quantizer(f"{name}.weight", dense)


def _pack(module: Any, w: Any) -> Any:
    if kind_of(module) == "linear":
        bias = module.bias if module.bias is None else module.bias.to(w.device)
        return layers.Linear(held(w, None, module.weight.dtype), bias).train(module.training)
    if kind_of(module) == "experts":
        experts.pack_in_place(module, *w)
    else:
        layers.pack_in_place(module, w)
    return module


def _turn_off_fused_path(module: torch.nn.Module) -> None:
    """torch's own encoder has a path that reads dense weights, and never calls its layers."""
    if isinstance(module, torch.nn.TransformerEncoderLayer):
        module.activation_relu_or_gelu = 0
    elif isinstance(module, torch.nn.TransformerEncoder):
        module.use_nested_tensor = False
