"""Writing a GGUF, one tensor at a time. The gguf package writes its header."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from cuqmv._arrays import Array, Shape, file_bytes, row_slices
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.containers.ggml_blocks import put_together
from cuqmv._checkpoints.containers.gguf import TYPES, WEIGHT_TYPES
from cuqmv._checkpoints.containers.gguf_header import MAX_ENTRIES
from cuqmv._checkpoints.containers.gguf_keys import Keys, Typed, with_types
from cuqmv._checkpoints.factors import find_factors
from cuqmv._checkpoints.files import CheckpointError, quoted
from cuqmv._formats.format import FLOAT_NAMES, WIDENED_FORMATS, nvfp4
from cuqmv._formats.plain import Plain
from cuqmv._interop.caller import on_host
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight

_NUMBERS = {type.name: number for number, type in TYPES.items() if type.name.islower()}
_MOST_AXES, _MOST_NAME_BYTES = 4, 63  # ggml's limits.
_WEIGHTS = [*(name for name in WEIGHT_TYPES if name not in WIDENED_FORMATS), *FLOAT_NAMES]
_ARRAYS = [name for name in _NUMBERS if name not in WEIGHT_TYPES]


def write_data(
    data: IO[bytes], mapping: Mapping[str, Any], metadata: Mapping[str, Any] | None, spare: Path
) -> bytes:
    """Gives the header that goes before them. `spare` names a file that it may use."""
    import gguf

    keys = _keys(mapping, metadata)
    alignment = keys.get("general.alignment", Typed(32, 0)).value
    if type(alignment) is not int or not 0 < alignment <= 1 << 20 or alignment & alignment - 1:
        raise ValueError(
            f"general.alignment is {quoted(alignment)}; it must be a power of two, up to 2**20"
        )
    _check_all(mapping, keys)

    writer = gguf.GGUFWriter(spare, "")
    writer.data_alignment = alignment
    writer.kv_data[0].clear()  # It has named an architecture.
    for key, (value, kind, item_kind) in keys.items():
        sub_type = None if item_kind is None else gguf.GGUFValueType(item_kind)
        writer.add_key_value(key, value, gguf.GGUFValueType(kind), sub_type)
    for name, tensor, number in (each for key in mapping for each in _tensors(key, mapping)):
        start = data.tell()
        for piece in _pieces(tensor, number):
            data.write(file_bytes(piece))
        # The package writes any number as a type, also one that it has no name for yet.
        writer.tensors[0][name] = gguf.TensorInfo(
            tensor.shape, cast(Any, number), data.tell() - start
        )
        data.write(bytes(-data.tell() % alignment))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    header = spare.read_bytes()
    return header + bytes(-len(header) % alignment)


def _keys(mapping: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> dict[str, Typed]:
    own = mapping.metadata if isinstance(mapping, Checkpoint) else {}
    if metadata is None:  # A config.json means nothing to a GGUF's readers.
        metadata = own if isinstance(own, Keys) or "general.architecture" in own else {}
    known = next((each.types for each in (metadata, own) if isinstance(each, Keys)), {})
    return with_types(metadata, known)


def _check_all(mapping: Mapping[str, Any], keys: Mapping[str, Typed]) -> None:
    """Before the work. Any other kind of mapping might compute a tensor at each look-up."""
    if max(len(mapping), len(keys)) > MAX_ENTRIES:
        raise ValueError(
            f"there are {len(mapping)} tensors and {len(keys)} keys; load accepts a GGUF with at "
            f"most {MAX_ENTRIES} of each"
        )
    if isinstance(mapping, Checkpoint):
        for name, info in mapping.tensors.items():
            if info.problem:
                raise CheckpointError(info.problem)
            if info.format in ("fused", "tuple"):
                raise ValueError(f"{quoted(name)} is fused, which no GGUF holds; load without fuse")
            _check(name, info.shape, info.format, info.quantized)
        # Only the weight itself says what kind of factor it has.
        names = [name for name, info in mapping.tensors.items() if info.format in ("nvfp4", "fp8")]
    else:
        names = list(mapping) if isinstance(mapping, dict) else []
    for name in names:
        tensor, _ = _checked(name, mapping[name])
        if _has_factors(tensor):
            _split_off_factors(name, tensor, mapping)


def _tensors(name: str, mapping: Mapping[str, Any]) -> list[tuple[str, Plain | Array, int]]:
    """What the file holds for a name, on the host, with the number of each type."""
    tensor, number = _checked(name, mapping[name])
    if _has_factors(tensor):
        return _split_off_factors(name, tensor, mapping)
    return [
        (name, handle(tensor).on_host() if isinstance(tensor, QuantizedWeight) else tensor, number)
    ]


def _has_factors(tensor: QuantizedWeight | Array) -> bool:
    if not isinstance(tensor, QuantizedWeight):
        return False
    return tensor.format == "fp8" or handle(tensor).stored.format in (nvfp4(1), nvfp4(-1))


def _split_off_factors(
    name: str, w: QuantizedWeight, mapping: Mapping[str, Any]
) -> list[tuple[str, Plain | Array, int]]:
    factors = find_factors(plain := handle(w).on_host())
    if plain.format == nvfp4(-1) or factors is None:
        raise ValueError(
            f"{quoted(name)} has scales that are divided by a factor, or that vary within a "
            "matrix; in a GGUF one factor multiplies all of a matrix"
        )
    other = f"{name.removesuffix('.weight')}.scale"
    if other in mapping:
        raise ValueError(
            f"{quoted(name)} needs the name {quoted(other)}, which is taken; rename one"
        )
    return [(name, plain, _NUMBERS[w.format]), (other, *_checked(other, factors))]


def _checked(name: str, tensor: Any) -> tuple[QuantizedWeight | Array, int]:
    """The weight, or the array on the host; and the number of its type."""
    if isinstance(tensor, QuantizedWeight):
        return tensor, _check(name, tensor.shape, tensor.format, is_weight=True)
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(
            f"{quoted(name)} is a {type(tensor).__name__}; "
            "a GGUF holds only arrays, and weights that are not fused"
        )
    array = on_host(tensor, quoted(name))
    return array, _check(name, array.shape, array.dtype.name, is_weight=False)


def _check(name: str, shape: Shape, format: str, is_weight: bool) -> int:
    """Gives the number of its type."""
    if len(name.encode()) > _MOST_NAME_BYTES:
        raise ValueError(
            f"a name is {quoted(name)}; in a GGUF it has {_MOST_NAME_BYTES} bytes at most"
        )
    if len(shape) > _MOST_AXES:
        raise ValueError(f"{quoted(name)} has shape {shape}; a GGUF holds up to {_MOST_AXES} axes")
    if format in WIDENED_FORMATS:
        raise ValueError(
            f"{quoted(name)} is in {format}, which was widened as it was read, and cannot go back "
            "into a GGUF; save it as safetensors"
        )
    # The format int8 has scales, unlike the dtype.
    held = _WEIGHTS if is_weight else _ARRAYS
    if format not in held:
        what = "weights" if is_weight else "arrays"
        raise ValueError(
            f"{quoted(name)} is in {format}, but a GGUF holds {what} only in {', '.join(held)}"
        )
    number = _NUMBERS[format]
    if is_weight and shape[-1] % (block := TYPES[number].block_values):
        raise ValueError(
            f"{quoted(name)} has K = {shape[-1]}; in a GGUF, {format} needs a multiple of {block}"
        )
    return number


def _pieces(tensor: Plain | Array, number: int) -> Iterator[Array]:
    if not isinstance(tensor, Plain):
        yield tensor
        return
    # The type's own format lacks the plane of any factors.
    format = WEIGHT_TYPES.get(tensor.format.name, tensor.format)
    k, block = tensor.shape[-1], TYPES[number].block_values
    for rows in row_slices(math.prod(tensor.shape[:-1]), k, np):
        streams = {name: stream[rows] for name, stream in tensor.streams.items()}
        is_bare = format.is_float or format.is_fp8
        yield streams["codes"] if is_bare else put_together(format, streams, k, block)
