"""Reading cuqmv's own files, which docs/files.md describes. Every version must stay readable."""

import math
from functools import partial
from typing import Any

import numpy as np

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers import json_text
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.fusing import fused_entry, tuple_entry
from cuqmv._formats.act_order import MOST_COLUMNS, Order
from cuqmv._formats.description import VERSION, read_format
from cuqmv._formats.format import INT_FORMATS, Format, block_size
from cuqmv._formats.fp8 import check_codes
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU, Device
from cuqmv._weights.weight import QuantizedWeight, from_plain

VERSION_KEY, CONTENTS_KEY, METADATA_KEY = "cuqmv.version", "cuqmv.contents", "cuqmv.metadata"

FUSED_EXPERTS_VERSION = 3


def read(
    file: File, header: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata that was saved, and the entries."""
    if header[VERSION_KEY] not in map(str, range(1, VERSION + 1)):
        raise file.error(
            f"its format version is {quoted(header[VERSION_KEY])}, and this cuqmv reads versions "
            f"up to {VERSION}; a newer file needs a newer cuqmv"
        )
    contents, metadata = (
        json_text.parse_object(file, str(header.get(key)).encode(errors="replace"), json_text.SAVED)
        for key in (CONTENTS_KEY, METADATA_KEY)
    )
    return metadata, {name: _entry(file, name, each, tensors) for name, each in contents.items()}


def _entry(file: File, name: str, described: Any, tensors: dict[str, Tensor]) -> Entry:
    match described:
        case {"array": str(tensor)} if tensor in tensors:
            return tensors[tensor].entry()
        case {"fused": [_, *_] as parts}:
            entries = [_entry(file, name, part, tensors) for part in parts]
            kinds = {(*e.shape[:-2], *e.shape[-1:]) for e in entries}  # All but the rows.
            if len(kinds) == 1 and all(e.quantized for e in entries):
                return fused_entry(entries)
        case {"tuple": list(parts)}:
            return tuple_entry(
                [None if p is None else _entry(file, name, p, tensors) for p in parts]
            )
        case {"shape": [_, _] | [_, _, _] as shape, "tensors": str(stem)} if all(
            type(size) is int and 0 < size <= 1 << 30 for size in shape
        ):
            format = read_format(described)
            takes_any_k = format and (format.name in INT_FORMATS or format.is_fp8)
            if format and (takes_any_k or shape[-1] % block_size(format) == 0):
                return _weight_entry(
                    file, format, tuple(shape), stem, described.get("act_order"), tensors
                )
    raise file.error(f"{quoted(name)} is described as {quoted(described)}, which is damaged")


def _weight_entry(
    file: File,
    format: Format,
    shape: tuple[int, ...],
    stem: str,
    k: Any,
    tensors: dict[str, Tensor],
) -> Entry:
    """`k` is the weight's own, if its columns are stored in another order."""

    def find(plane: str, type: str, needed: tuple[int, ...]) -> Tensor:
        tensor = tensors.get(f"{stem}:{plane}")
        if not tensor or (tensor.type, tensor.shape) != (type, needed):
            raise file.error(
                f"tensor {quoted(f'{stem}:{plane}')} must be {type} of shape {quoted(needed)}"
            )
        return tensor

    rows = math.prod(shape[:-1])
    planes = {p.name: find(p.name, "U8", (rows, p.row_bytes(shape[-1]))) for p in format.planes}
    places = None if k is None else find("places", "U16", (k,))
    fits = len(shape) == 2 and not format.is_float
    if places and not (fits and 0 < k <= shape[-1] <= MOST_COLUMNS):
        raise places.error(f"does not fit a weight of shape {shape}")
    size = sum(tensor.size for tensor in planes.values())
    read = partial(_read_weight, format, shape, planes, places)
    return Entry((shape[0], *places.shape) if places else shape, format.name, size, True, read)


def _read_weight(
    format: Format,
    shape: tuple[int, ...],
    planes: dict[str, Tensor],
    places: Tensor | None,
    device: Device,
) -> QuantizedWeight:
    order = None
    if places:
        values = places.read(CPU)
        if values.max() >= shape[-1] or len(np.unique(values)) < len(values):
            raise places.error(f"must hold different columns, below {shape[-1]}")
        order = Order.of(values)
    streams = {name: tensor.read(device) for name, tensor in planes.items()}
    try:
        plain = check_codes(Plain(format, shape, streams, order))
    except ValueError as error:
        raise planes["codes"].error(f"is damaged: {error}") from error
    return from_plain(plain, device)
