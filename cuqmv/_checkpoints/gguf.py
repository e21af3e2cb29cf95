"""GGUF models: their parts, and their tensors."""

import math
import re
from functools import partial
from typing import Any

from cuqmv._arrays import Array, DType, named_dtype
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.ggml_blocks import take_apart
from cuqmv._checkpoints.gguf_header import Tensor, read_header
from cuqmv._devices import Device
from cuqmv._formats import GGML_FORMATS, Format, block_size
from cuqmv._plain import Plain
from cuqmv._weight import QuantizedWeight, from_plain

_QUANTIZED = {2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0"}
_QUANTIZED |= {12: "q4_k", 13: "q5_k", 14: "q6_k"}
_ARRAYS = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: "bfloat16"}
_UNSUPPORTED = {9: "Q8_1", 10: "Q2_K", 11: "Q3_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS"}
_UNSUPPORTED |= {18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS"}
_UNSUPPORTED |= {29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"}

_PART_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def read(given: File) -> tuple[dict[str, Any], dict[str, Entry], list[File]]:
    """The metadata, the entries, and the files of all parts."""
    parts = _read_parts(given)
    entries: dict[str, Entry] = {}
    for file, _, tensors in parts:
        end = 0
        found = {}
        for tensor in sorted(tensors, key=lambda tensor: (tensor.start, math.prod(tensor.shape))):
            name = quoted(tensor.name)
            if tensor.name in entries or tensor.name in found:
                raise file.error(f"tensor {name} appears twice")
            if tensor.start < end:
                raise file.error(f"tensor {name} starts at byte {tensor.start}, inside another")
            found[tensor.name] = _describe(file, tensor)
            end = tensor.start + found[tensor.name].size
            if end > file.size:
                raise file.error(
                    f"tensor {name} reaches byte {end}, but the file has only {file.size}: "
                    "it is truncated or damaged"
                )
        entries |= {tensor.name: found[tensor.name] for tensor in tensors}

    file, metadata, _ = parts[0]
    promised = metadata.get("split.tensors.count", len(entries))
    if len(parts) > 1 and promised != len(entries):
        raise file.error(
            f"split.tensors.count is {quoted(promised)}, but the parts hold {len(entries)} tensors"
        )
    return metadata, entries, [file for file, _, _ in parts]


def _read_parts(given: File) -> list[tuple[File, dict[str, Any], list[Tensor]]]:
    header = read_header(given)
    count = header[0].get("split.count", 1)
    if count in (0, 1):  # Merging leaves a count of 0 behind.
        return [(given, *header)]
    name = _PART_NAME.fullmatch(given.path.name)
    if not name or int(name[3]) != count or not 1 <= int(name[2]) <= count:
        raise given.error(
            f"split.count is {quoted(count)}, so the file must keep a name like "
            "'model-00001-of-00003.gguf', with that count, for its other parts to be found"
        )
    parts = []
    for index in range(int(name[3])):
        file = File(given.path.with_name(f"{name[1]}-{index + 1:05}-of-{name[3]}{name[4]}"))
        metadata, tensors = header if file.path == given.path else read_header(file)
        found = metadata.get("split.no"), metadata.get("split.count")
        if found != (index, count):
            raise file.error(
                f"split.no and split.count are {quoted(found)}; its name says {(index, count)}"
            )
        parts.append((file, metadata, tensors))
    return parts


def _describe(file: File, tensor: Tensor) -> Entry:
    shape = tensor.shape

    def unsupported(type: str, size: int, reason: str) -> Entry:
        return Entry.unsupported(
            shape, type, size, file.error(f"tensor {quoted(tensor.name)} {reason}")
        )

    if tensor.type in _ARRAYS:
        dtype = named_dtype(_ARRAYS[tensor.type])
        size = math.prod(shape) * dtype.itemsize
        return Entry(shape, dtype.name, size, False, partial(_read_array, file, tensor, dtype))
    if tensor.type not in _QUANTIZED:
        type = _UNSUPPORTED.get(tensor.type, f"number {tensor.type}")
        supported = ", ".join(name.upper() for name in GGML_FORMATS)
        return unsupported(type, 0, f"has type {type}; the supported ones are {supported}")

    format = GGML_FORMATS[_QUANTIZED[tensor.type]]
    if not shape or shape[-1] % block_size(format):
        raise file.error(
            f"tensor {quoted(tensor.name)} has shape {shape}; "
            f"{format.name.upper()} needs rows that are a multiple of {block_size(format)}"
        )
    size = math.prod(shape[:-1]) * _row_bytes(format, shape[-1])
    if len(shape) not in (2, 3) or 0 in shape:
        reason = f"has shape {shape}; a quantized one must be (N, K) or (E, N, K), and not empty"
        return unsupported(format.name, size, reason)
    return Entry(shape, format.name, size, True, partial(_read_weight, file, tensor, format))


def _row_bytes(format: Format, k: int) -> int:
    return sum(plane.row_bytes(k) for plane in format.planes)


def _read_array(file: File, tensor: Tensor, dtype: DType, device: Device) -> Array:
    data = file.read(tensor.start, math.prod(tensor.shape) * dtype.itemsize, device)
    return data.view(dtype).reshape(tensor.shape)


def _read_weight(file: File, tensor: Tensor, format: Format, device: Device) -> QuantizedWeight:
    row_bytes = _row_bytes(format, tensor.shape[-1])

    def values(rows: slice) -> dict[str, Array]:
        data = file.read(
            tensor.start + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes, device
        )
        block_bytes = _row_bytes(format, block_size(format))
        return take_apart(format, data.reshape(-1, row_bytes), block_bytes)

    return from_plain(Plain.build(format, tensor.shape, device.xp, values), device)
