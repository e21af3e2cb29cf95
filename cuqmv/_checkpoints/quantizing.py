"""Quantizing a model's float matrices as they are read."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.files import CheckpointError, quoted
from cuqmv._checkpoints.matrices import find_matrices
from cuqmv._checkpoints.mixes import Recipe
from cuqmv._quantize.quantize import quantize
from cuqmv._runtime.device import Device
from cuqmv._weights.weight import QuantizedWeight


def quantized_entries(
    entries: dict[str, Entry], metadata: Mapping[str, Any], format: str, **options: Any
) -> dict[str, Entry]:
    """New entries for the float matrices among these. `options` go to `quantize`."""
    recipe, found = Recipe(format, entries, metadata, **options), {}
    for name, entry in find_matrices(entries, metadata).items():
        type = recipe.choose(name, entry.shape[-1])
        read = partial(_read, name, entry, type, recipe.options(type))
        found[name] = entry._replace(type=type, quantized=True, read=read)
    return found


def _read(name: str, entry: Entry, format: str, options: Any, device: Device) -> QuantizedWeight:
    dense = entry.read(device)
    try:
        return quantize(dense, format, **options)
    except ValueError as error:
        raise CheckpointError(f"tensor {quoted(name)} cannot be quantized: {error}") from error
