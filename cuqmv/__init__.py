"""Multiply activations by packed INT4, INT5 and INT6 weights on NVIDIA GPUs."""

from cuqmv import testing
from cuqmv._checkpoints import CheckpointError, load
from cuqmv._ops import dequantize, linear, warmup
from cuqmv._pack import from_executorch, pack
from cuqmv._quantize import quantize
from cuqmv._weight import QuantizedWeight

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "QuantizedWeight",
    "dequantize",
    "from_executorch",
    "linear",
    "load",
    "pack",
    "quantize",
    "testing",
    "warmup",
]
