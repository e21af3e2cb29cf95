"""GGUF models: their shards, and their tensors."""

import math
import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import Array, DType, Shape, named_dtype
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.ggml_blocks import take_apart
from cuqmv._checkpoints.containers.gguf_header import MAX_RANK, Tensor, read_header
from cuqmv._checkpoints.factors import FP8_BY_TENSOR, with_factors
from cuqmv._checkpoints.files import File, quoted
from cuqmv._formats.format import GGUF_FORMATS, WIDENED_FORMATS
from cuqmv._formats.fp8 import check_codes
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU, Device
from cuqmv._weights.weight import QuantizedWeight, from_plain


class _Type(NamedTuple):
    name: str  # A format or a dtype. In capitals, it is not supported.
    block_values: int
    block_bytes: int


_Shard = tuple[File, dict[str, Any], list[Tensor]]  # With its keys.

TYPES = {
    0: _Type("float32", 1, 4),
    1: _Type("float16", 1, 2),
    2: _Type("q4_0", 32, 18),
    3: _Type("q4_1", 32, 20),
    6: _Type("q5_0", 32, 22),
    7: _Type("q5_1", 32, 24),
    8: _Type("q8_0", 32, 34),
    9: _Type("Q8_1", 32, 40),
    10: _Type("q2_k", 256, 84),
    11: _Type("q3_k", 256, 110),
    12: _Type("q4_k", 256, 144),
    13: _Type("q5_k", 256, 176),
    14: _Type("q6_k", 256, 210),
    15: _Type("Q8_K", 256, 292),
    16: _Type("iq2_xxs", 256, 66),
    17: _Type("iq2_xs", 256, 74),
    18: _Type("iq3_xxs", 256, 98),
    19: _Type("iq1_s", 256, 50),
    20: _Type("iq4_nl", 32, 18),
    21: _Type("iq3_s", 256, 110),
    22: _Type("iq2_s", 256, 82),
    23: _Type("iq4_xs", 256, 136),
    24: _Type("int8", 1, 1),
    25: _Type("int16", 1, 2),
    26: _Type("int32", 1, 4),
    27: _Type("int64", 1, 8),
    28: _Type("float64", 1, 8),
    29: _Type("iq1_m", 256, 56),
    30: _Type("bfloat16", 1, 2),
    34: _Type("tq1_0", 256, 54),
    35: _Type("tq2_0", 256, 66),
    39: _Type("mxfp4", 32, 17),
    40: _Type("nvfp4", 64, 36),
    41: _Type("q1_0", 128, 18),
    42: _Type("q2_0", 64, 18),
    43: _Type("fp8", 1, 1),  # ggml calls it F8_E4M3.
}
WEIGHT_TYPES = GGUF_FORMATS | {"fp8": FP8_BY_TENSOR}
# Forks of llama.cpp give these numbers to other blocks, which only a tensor's size gives away.
_CONTESTED = 42, 43

# ComfyUI's converter folds a tensor into rows of 256, and keeps its shape under this key.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def read(given: File) -> tuple[dict[str, Any], dict[str, Entry], list[File]]:
    """The metadata, the entries, and the files of all shards."""
    shards = _read_shards(given)
    entries: dict[str, Entry] = {}
    for file, keys, tensors in shards:
        end = 0
        found, alignment = {}, keys.get("general.alignment", 32)
        in_order = sorted(tensors, key=lambda tensor: (tensor.start, math.prod(tensor.shape)))
        limits = [*(tensor.start for tensor in in_order), file.size][1:]
        for tensor, limit in zip(in_order, limits, strict=True):
            name = quoted(tensor.name)
            if tensor.name in entries or tensor.name in found:
                raise file.error(f"tensor {name} appears twice")
            if tensor.start < end:
                raise file.error(f"tensor {name} starts at byte {tensor.start}, inside another")
            if tensor.type in _CONTESTED:
                _check_size(file, tensor, limit - tensor.start, alignment)
            found[tensor.name] = _describe(
                file, tensor, shards[0][1].get(_TRUE_SHAPE + tensor.name)
            )
            end = tensor.start + found[tensor.name].size
            if end > file.size:
                raise file.error(
                    f"tensor {name} reaches byte {end}, but the file has only {file.size}: "
                    "it is truncated or damaged"
                )
        if in_order:
            _check_end(file, in_order[-1], alignment)
        entries |= {tensor.name: found[tensor.name] for tensor in tensors}

    file, metadata, _ = shards[0]
    promised = metadata.get("split.tensors.count", len(entries))
    if len(shards) > 1 and promised != len(entries):
        raise file.error(
            f"split.tensors.count is {quoted(promised)}, but the parts hold {len(entries)} tensors"
        )
    _join_factors(entries, shards)
    return metadata, entries, [file for file, _, _ in shards]


def _join_factors(entries: dict[str, Entry], shards: list[_Shard]) -> None:
    """An NVFP4 or FP8 weight may have a factor for each matrix in another tensor, which becomes
    part of it. Further ones serve only to quantize x or the cache."""
    for file, tensor in ((file, tensor) for file, _, tensors in shards for tensor in tensors):
        if tensor.name.endswith((".attn_k.k_scale", ".attn_v.v_scale")):
            del entries[tensor.name]
        weight, stem = entries.get(tensor.name), tensor.name.removesuffix(".weight")
        if not (weight and weight.quantized and weight.type in ("nvfp4", "fp8")):
            continue
        entries.pop(f"{stem}.input_scale", None)
        if not (factors := entries.pop(f"{stem}.scale", None)):
            continue
        if factors.type == "float32" and math.prod(factors.shape) in (
            1,
            math.prod(weight.shape[:-2]),
        ):
            tensor = tensor._replace(shape=weight.shape)
            read = partial(_read_weight, file, tensor, TYPES[tensor.type], factors=factors)
            entries[tensor.name] = weight._replace(read=read)
        else:
            error = file.error(
                f"tensor {quoted(f'{stem}.scale')} is {factors.type} of shape {factors.shape}; it "
                f"must be float32, with a factor for each matrix of {weight.shape}, or one for all"
            )
            entries[tensor.name] = Entry.unsupported(weight.shape, weight.type, weight.size, error)


def _read_shards(given: File) -> list[_Shard]:
    header = read_header(given)
    count = header[0].get("split.count", 1)
    if count in (0, 1):  # Merging leaves a count of 0 behind.
        return [(given, *header)]
    name = _SHARD_NAME.fullmatch(given.path.name)
    if not name or int(name[3]) != count or not 1 <= int(name[2]) <= count:
        raise given.error(
            f"split.count is {quoted(count)}, so the file must keep a name like "
            "'model-00001-of-00003.gguf', with that count, for its other shards to be found"
        )
    shards = []
    for index in range(int(name[3])):
        file = File(given.path.with_name(f"{name[1]}-{index + 1:05}-of-{name[3]}{name[4]}"))
        metadata, tensors = header if file.path == given.path else read_header(file)
        found = metadata.get("split.no"), metadata.get("split.count")
        if found != (index, count):
            raise file.error(
                f"split.no and split.count are {quoted(found)}; its name says {(index, count)}"
            )
        shards.append((file, metadata, tensors))
    return shards


def _check_end(file: File, last: Tensor, alignment: int) -> None:
    """Bytes past the last tensor's padding are the only sign that the data have shifted."""
    if last.type in TYPES:
        spare = file.size - last.start - _size(last.shape, TYPES[last.type])
        if spare > alignment:
            raise file.error(
                f"{spare} bytes follow its last tensor, where only padding may: "
                "it is damaged, as by a badly resumed download"
            )


def _check_size(file: File, tensor: Tensor, room: int, alignment: int) -> None:
    """`room` is the bytes up to the next tensor, or to the end of the file."""
    type = TYPES[tensor.type]
    if not 0 <= room - (size := _size(tensor.shape, type)) <= alignment:
        raise file.error(
            f"tensor {quoted(tensor.name)} has {room} bytes, but in ggml's type {tensor.type} "
            f"({type.name}) it takes {size}: the file is truncated or damaged, or comes from a "
            "fork of llama.cpp that gives this number to another type"
        )


def _size(shape: Shape, type: _Type) -> int:
    return math.prod(shape) // type.block_values * type.block_bytes


def _describe(file: File, tensor: Tensor, true_shape: Any) -> Entry:
    type = TYPES.get(tensor.type, _Type(f"NUMBER {tensor.type}", 1, 0))
    name, shape, size = quoted(tensor.name), tensor.shape, _size(tensor.shape, type)

    def unsupported(reason: str) -> Entry:
        return Entry.unsupported(shape, type.name, size, file.error(f"tensor {name} {reason}"))

    if type.name.isupper():
        size, supported = 0, ", ".join(name.upper() for name in GGUF_FORMATS) + ", F8_E4M3"
        return unsupported(f"has type {type.name}; the supported ones are {supported}")
    rule = f"{type.name.upper()} needs rows that are a multiple of {type.block_values}"
    if math.prod(shape[-1:]) % type.block_values:
        raise file.error(f"tensor {name} has shape {shape}; {rule}")
    if true_shape is not None:
        if not _is_shape(true_shape) or math.prod(true_shape) != math.prod(shape):
            return unsupported(f"has shape {shape}, but {_TRUE_SHAPE}* says {quoted(true_shape)}")
        shape = tuple(true_shape)
        tensor = tensor._replace(shape=shape)

    if type.name not in WEIGHT_TYPES:
        dtype = named_dtype(type.name)
        return Entry(shape, type.name, size, False, partial(_read_array, file, tensor, dtype))
    if len(shape) not in (2, 3) or 0 in shape:
        return unsupported(
            f"has shape {shape}; a quantized one must be (N, K) or (E, N, K), and not empty"
        )
    if shape[-1] % type.block_values:
        return unsupported(f"has the true shape {shape}, so its blocks cross rows; {rule}")
    widened = WIDENED_FORMATS.get(type.name)
    bits = widened.row_bits(shape[-1]) / shape[-1] if widened else None
    return Entry(
        shape, type.name, size, True, partial(_read_weight, file, tensor, type), None, bits
    )


def _is_shape(value: Any) -> bool:
    sizes = value if isinstance(value, list) else [None]
    return len(sizes) <= MAX_RANK and all(type(size) is int and size > 0 for size in sizes)


def _read_array(file: File, tensor: Tensor, dtype: DType, device: Device) -> Array:
    data = file.read(tensor.start, math.prod(tensor.shape) * dtype.itemsize, device)
    return data.view(dtype).reshape(tensor.shape)


def _read_weight(
    file: File, tensor: Tensor, type: _Type, device: Device, factors: Entry | None = None
) -> QuantizedWeight:
    format, row_bytes = WEIGHT_TYPES[type.name], _size(tensor.shape[-1:], type)

    def values(rows: slice) -> dict[str, Array]:
        data = file.read(
            tensor.start + rows.start * row_bytes, (rows.stop - rows.start) * row_bytes, device
        )
        return take_apart(format, data.reshape(-1, row_bytes), type.block_bytes)

    if format.is_fp8:  # Its codes need no taking apart, and its scales are its factors.
        codes = file.read(tensor.start, math.prod(tensor.shape), device).reshape(-1, row_bytes)
        plain = Plain(format, tensor.shape, {"codes": codes})
    else:
        plain = Plain.build(format, tensor.shape, device.xp, values)
    try:
        if factors or format.is_fp8:
            each = factors.read(CPU) if factors else np.ones(1, np.float32)
            plain = with_factors(check_codes(plain), each, 1, device)
    except ValueError as error:
        raise file.error(f"tensor {quoted(tensor.name)} is damaged: {error}") from error
    return from_plain(plain, device)
