"""Multiply activations by packed INT4, INT5 and INT6 weights on NVIDIA GPUs."""

from cuqmv import testing
from cuqmv._checkpoints import CheckpointError, load, save
from cuqmv._executorch import from_executorch
from cuqmv._fused import FusedWeight, fuse
from cuqmv._ops import dequantize, gather_linear, glu, linear, take, warmup
from cuqmv._pack import pack
from cuqmv._quantize import quantize
from cuqmv._weight import QuantizedWeight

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
