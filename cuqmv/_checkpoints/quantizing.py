"""Quantizing a model's float matrices as they are read."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.files import CheckpointError, quoted
from cuqmv._checkpoints.matrices import find_matrices
from cuqmv._checkpoints.mixes import MIXES, find_exceptions
from cuqmv._formats.format import GGML_FORMATS, block_size
from cuqmv._quantize.quantize import check_format, quantize
from cuqmv._runtime.device import Device
from cuqmv._weights.weight import QuantizedWeight

_SHORTER_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}  # As llama.cpp chooses.
_SHORTER_BLOCKS |= {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl"}


def quantized_entries(
    entries: dict[str, Entry], metadata: Mapping[str, Any], format: str, **options: Any
) -> dict[str, Entry]:
    """New entries for the float matrices among these. `options` go to `quantize`."""
    format, found = check_format(format, MIXES), {}
    exceptions = find_exceptions(entries, metadata) if format in MIXES else {}
    format = MIXES.get(format, format)
    for name, entry in find_matrices(entries, metadata).items():
        type = fitting_format(exceptions.get(name, format), entry.shape[-1])
        read = partial(_read, name, entry, type, options if type == format else {})
        found[name] = entry._replace(type=type, quantized=True, read=read)
    return found


def fitting_format(format: str, k: int) -> str:
    """The format itself, or its stand-in if rows of K columns do not fill its blocks."""
    for name in format, _SHORTER_BLOCKS.get(format, format):
        if name not in GGML_FORMATS or k % block_size(GGML_FORMATS[name]) == 0:
            return name
    return f"int{GGML_FORMATS[name].bits}"


def _read(name: str, entry: Entry, format: str, options: Any, device: Device) -> QuantizedWeight:
    dense = entry.read(device)
    try:
        return quantize(dense, format, **options)
    except ValueError as error:
        raise CheckpointError(f"tensor {quoted(name)} cannot be quantized: {error}") from error
