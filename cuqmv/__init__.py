"""Multiply activations by packed weights of 2 to 8 bits on NVIDIA GPUs."""

import importlib as _importlib
import typing as _typing

from cuqmv import testing
from cuqmv._api import attention, dequantize, gather_linear, glu, linear, moe, route, take
from cuqmv._formats.format import FORMATS
from cuqmv._ops.kv_cache import KvCache
from cuqmv._ops.norm import RmsNorm
from cuqmv._ops.warmup import warmup
from cuqmv._quantize.executorch import from_executorch
from cuqmv._quantize.pack import pack
from cuqmv._quantize.quantize import quantize
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.stacking import stack
from cuqmv._weights.weight import QuantizedWeight

__version__ = "0.1.0"

__all__ = [
    "FORMATS",
    "Checkpoint",
    "CheckpointError",
    "FusedWeight",
    "KvCache",
    "QuantizedWeight",
    "RmsNorm",
    "attention",
    "dequantize",
    "from_executorch",
    "fuse",
    "gather_linear",
    "glu",
    "linear",
    "load",
    "models",
    "moe",
    "pack",
    "quantize",
    "route",
    "save",
    "stack",
    "take",
    "testing",
    "warmup",
]

# The file readers and the models are half of the package, so they are imported when first used.
if _typing.TYPE_CHECKING:
    from cuqmv import models
    from cuqmv._checkpoints.checkpoint import Checkpoint
    from cuqmv._checkpoints.files import CheckpointError
    from cuqmv._checkpoints.loading import load
    from cuqmv._checkpoints.saving import save
else:
    _LATE = {"Checkpoint": "checkpoint", "CheckpointError": "files", "load": "loading"}
    _LATE |= {"save": "saving"}

    def __getattr__(name: str) -> object:
        if name == "models":
            return _importlib.import_module("cuqmv.models")
        if name not in _LATE:
            raise AttributeError(f"module 'cuqmv' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"cuqmv._checkpoints.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
