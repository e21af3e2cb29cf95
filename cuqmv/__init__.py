"""Multiply activations by packed INT4, INT5 and INT6 weights on NVIDIA GPUs."""

import typing as _typing

from cuqmv import testing
from cuqmv._ops.products import dequantize, gather_linear, glu, linear, take, warmup
from cuqmv._quantize.executorch import from_executorch
from cuqmv._quantize.pack import pack
from cuqmv._quantize.quantize import quantize
from cuqmv._weights.fused import FusedWeight, fuse
from cuqmv._weights.weight import QuantizedWeight

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "FusedWeight",
    "QuantizedWeight",
    "dequantize",
    "from_executorch",
    "fuse",
    "gather_linear",
    "glu",
    "linear",
    "load",
    "pack",
    "quantize",
    "save",
    "take",
    "testing",
    "warmup",
]

# The file readers are a quarter of the package, so they are imported when first asked for.
if _typing.TYPE_CHECKING:
    from cuqmv._checkpoints import CheckpointError, load, save
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'cuqmv' has no attribute {name!r}")
        from cuqmv import _checkpoints

        return getattr(_checkpoints, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
