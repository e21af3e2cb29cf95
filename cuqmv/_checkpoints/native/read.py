"""Reading cuqmv's own files, which docs/files.md describes. Every version must stay readable."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT16, FLOAT32, named_dtype
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers import json_text
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.fusing import fused_entry, tuple_entry
from cuqmv._formats.act_order import MOST_COLUMNS, Order
from cuqmv._formats.format import (
    BITSANDBYTES_FORMATS,
    FLOAT_FORMATS,
    GGUF_FORMATS,
    GROUP_SIZES,
    INT_FORMATS,
    NO_OFFSET,
    WHOLE_ROW,
    Field,
    Fixed,
    Floats,
    Format,
    Integers,
    Stepped,
    block_size,
    nvfp4,
)
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU, Device
from cuqmv._weights.weight import QuantizedWeight, from_plain

VERSION = 3  # The newest that can be read.
_NAMED = GGUF_FORMATS | FLOAT_FORMATS  # Their names say all.
VERSION_KEY, CONTENTS_KEY, METADATA_KEY = "cuqmv.version", "cuqmv.contents", "cuqmv.metadata"

_FIELDS: dict[str, Field] = {
    "float16": Floats(FLOAT16),
    "float32": Floats(FLOAT32),
    "uint4": Integers(4),
    "uint8": Integers(8),
    "uint8*step": Stepped(Integers(8)),
    "int8*step": Stepped(Integers(8, signed=True)),
}
_FLOATS = "float16", "bfloat16", "float32"
_WITH_FACTORS = {"multiply": nvfp4(1), "divide": nvfp4(-1)}
FUSED_EXPERTS_VERSION = 3
_IN_VERSION_1 = "int4 int5 int6 int8 q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k"


def version_for(format: Format) -> int:
    """The oldest that can hold it."""
    return 1 if format.name in _IN_VERSION_1.split() else 2 if format.is_float else 3


def describe_format(format: Format) -> dict[str, Any]:
    """The inverse of read_format."""
    for factors, known in _WITH_FACTORS.items():
        if format == known:
            return {"format": format.name, "factors": factors}
    if format.name in _NAMED:
        return {"format": format.name}
    described: dict[str, Any] = {"format": format.name, "group_size": format.group_size}
    if format.name in BITSANDBYTES_FORMATS:
        return described
    for role, field in format.fields.items():
        names = (name for name, known in _FIELDS.items() if known == field)
        described[role] = field.value if isinstance(field, Fixed) else next(names, "bfloat16")
    return described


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
            if format and (format.name in INT_FORMATS or shape[-1] % block_size(format) == 0):
                return _weight_entry(
                    file, format, tuple(shape), stem, described.get("act_order"), tensors
                )
    raise file.error(f"{quoted(name)} is described as {quoted(described)}, which is damaged")


def read_format(described: dict[str, Any]) -> Format | None:
    """None unless cuqmv could have written it: a format becomes part of a kernel's source."""
    name, size, *fields = map(described.get, ("format", "group_size", "scales", "zeros", "offsets"))
    if "factors" in described:
        return _WITH_FACTORS.get(str(described["factors"])) if name == "nvfp4" else None
    if name in [*_NAMED]:
        return _NAMED[name]
    if type(size) is not int or size not in GROUP_SIZES:
        return None
    if name in [*BITSANDBYTES_FORMATS] and size != WHOLE_ROW:
        return replace(BITSANDBYTES_FORMATS[name], group_size=size)
    if name not in [*INT_FORMATS]:
        return None
    stepped = ("uint8*step", "int8*step") if size != WHOLE_ROW else ()
    zeros = *_FLOATS, *stepped, "uint4", "uint8", *range(1 << INT_FORMATS[name])
    allowed: list[Any] = [(*_FLOATS, *stepped), zeros, (*_FLOATS, NO_OFFSET.value)]
    if any(field not in each for field, each in zip(fields, allowed, strict=True)):
        return None
    scale, zero, offset = map(_read_field, fields)
    return Format(name, INT_FORMATS[name], size, scale, zero, offset)


def _read_field(name: Any) -> Field:
    if not isinstance(name, str):
        return Fixed(int(name))
    return _FIELDS.get(name) or Floats(named_dtype(name))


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
    fits = len(shape) == 2 and block_size(format) == format.group_size and not format.table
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
    return from_plain(Plain(format, shape, streams, order), device)
