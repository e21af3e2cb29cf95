"""The arguments that scripts give to transformers' `from_pretrained`, in cuqmv's terms."""

from collections.abc import Mapping
from typing import Any

import torch

from cuqmv._interop.frameworks import number_type

# These choose how transformers reads a file, or allow code that cuqmv never runs.
_WITHOUT_EFFECT = "low_cpu_mem_usage", "use_safetensors", "weights_only", "trust_remote_code"
_OF_QUANTIZERS = "quantization_config", "load_in_4bit", "load_in_8bit"
_ANY_DEVICE = None, "auto", "balanced", "sequential"


def choose_device(device: Any, device_map: Any) -> Any:
    """A `device` argument."""
    places = {*device_map.values()} if isinstance(device_map, Mapping) else {device_map}
    if len(places) != 1:
        raise ValueError(f"device_map is {device_map!r}; it must put the model on one device")
    if (place := places.pop()) in _ANY_DEVICE:
        return device
    if device is not None:
        raise ValueError(f"device is {device!r} and device_map is {device_map!r}; give only one")
    return f"cuda:{place}" if type(place) is int else place


def choose_dtype(dtype: Any, torch_dtype: Any) -> torch.dtype | None:
    """None leaves it to the config."""
    given = [own for own in (dtype, torch_dtype) if own is not None and own != "auto"]
    found = {getattr(torch, number_type(own).name) for own in given}
    if len(found) > 1:
        raise ValueError(f"dtype is {dtype!r} and torch_dtype is {torch_dtype!r}; give only one")
    return found.pop() if found else None


def find_changes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of the other keyword arguments, those that must name settings of the config."""
    for name in _OF_QUANTIZERS:
        if options.get(name):
            raise TypeError(f"{name} is for transformers' quantizers; give format='q4_k_m' instead")
    return {k: v for k, v in options.items() if k not in _WITHOUT_EFFECT + _OF_QUANTIZERS}
