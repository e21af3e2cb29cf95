"""Bringing the many layouts of one model's tensors to one, before any is read."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from cuqmv._checkpoints.checkpoint import Checkpoint, Entry, contents
from cuqmv._checkpoints.experts import is_expert, stack_entries
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.matrices import find_matrices
from cuqmv._quantize.quantize import quantize
from cuqmv._runtime.device import Device
from cuqmv._weights.weight import QuantizedWeight

# A model that also sees or hears has its text model in `language_model`, at one of two depths.
_WRAPPED = re.compile(r"(model\.)?(language_model\.)+(model\.)?(?P<outside>(?=lm_head\.|mtp\.))?")
# Tables that follow from the settings. Early releases of transformers saved theirs.
_DERIVED = r".*rotary_emb\.\w*inv_freq"


def prepared(
    checkpoint: Checkpoint, file: File, renamed: Mapping[str, str], passed_over: Iterable[str]
) -> Checkpoint:
    """With the new names, and with experts stacked. Float experts become 16-bit weights."""

    def read(name: str, entry: Entry, device: Device) -> QuantizedWeight:
        return as_weight(name, entry.read(device), device, file)

    unwanted = re.compile("|".join([_DERIVED, *passed_over]))
    entries: dict[str, Entry] = {}
    for name, entry in contents(checkpoint).entries.items():
        new_name = _renamed(name, renamed)
        if not unwanted.fullmatch(new_name):
            entries[name if new_name in checkpoint or new_name in entries else new_name] = entry

    experts = {name: e for name, e in entries.items() if is_expert(name, e) and not e.problem}
    experts |= find_matrices(experts, checkpoint.metadata)  # Those of gpt-oss lie transposed.
    for name, entry in experts.items():
        entries[name] = entry._replace(quantized=True, read=partial(read, name, entry))
    stacked = stack_entries(entries, checkpoint.metadata)
    return Checkpoint(contents(checkpoint)._replace(entries=stacked))


def as_weight(name: str, tensor: Any, device: Device, file: File) -> QuantizedWeight:
    if isinstance(tensor, QuantizedWeight):
        return tensor
    format = "bfloat16" if tensor.dtype.name == "bfloat16" else "float16"
    try:
        return quantize(tensor, format).to(device)
    except (TypeError, ValueError) as error:
        raise file.error(f"tensor {quoted(name)} cannot be a weight: {error}") from error


def _renamed(name: str, renamed: Mapping[str, str]) -> str:
    if found := _WRAPPED.match(name):
        name = ("model." if found["outside"] is None else "") + name[found.end() :]
    for old, new in renamed.items():
        name = name.replace(old, new)
    return name
