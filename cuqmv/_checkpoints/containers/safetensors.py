"""safetensors files and their indexes, as tensors that have not been read. Nothing is trusted.

The safetensors package is not used: it maps files into memory, and cannot write one tensor at a
time, and either would hold a whole model on the host.
"""

import math
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from cuqmv._arrays import Array, Shape, named_dtype
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers import json_text
from cuqmv._checkpoints.containers.finding import kind_of
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._runtime.device import Device

MAX_RANK = 8
MAX_SHARDS = 10_000
_SAVED_START = b'{"__metadata__":{"cuqmv.version"'

FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
DTYPES = FLOATS | {"BOOL": "bool", "C64": "complex64"}
DTYPES |= {f"{k}{b}": f"{n}{b}" for k, n in (("I", "int"), ("U", "uint")) for b in (8, 16, 32, 64)}


class Tensor(NamedTuple):
    file: File
    name: str
    type: str
    shape: Shape
    start: int
    size: int

    @property
    def is_fp8(self) -> bool:
        """Whether it holds 8-bit floats of any kind that a weight may have."""
        return self.type.startswith("F8_") and self.type != "F8_E8M0"

    def read(self, device: Device) -> Array:
        return self.read_bytes(device).view(named_dtype(DTYPES[self.type])).reshape(self.shape)

    def read_bytes(self, device: Device) -> Array:
        return self.file.read(self.start, self.size, device)

    def error(self, problem: str) -> CheckpointError:
        return self.file.error(f"tensor {quoted(self.name)} {problem}")

    def entry(self) -> Entry:
        if self.type in DTYPES:
            return Entry(self.shape, DTYPES[self.type], self.size, False, self.read)
        error = self.error(f"has type {quoted(self.type)}, which is not supported")
        return Entry.unsupported(self.shape, self.type, self.size, error)


class Contents(NamedTuple):
    metadata: dict[str, Any]  # Of the first file.
    tensors: dict[str, Tensor]


class Index(NamedTuple):
    file: File
    shards: dict[str, Path]  # By tensor.


def read_files(files: list[File], index: Index | None = None) -> Contents:
    """Where shards have the same tensor, the index says which one counts."""
    headers = [_read_header(file) for file in files]
    listed = index.shards if index else {}
    tensors: dict[str, Tensor] = {}
    for tensor in (tensor for _, found in headers for tensor in found.values()):
        if tensor.file.path == listed.get(tensor.name):
            tensors[tensor.name] = tensor
    counted = dict(tensors)
    # A shard that a layer has been moved out of may still hold other tensors of that layer.
    homes: dict[str, set[Path]] = {}
    if len(counted) == len(listed):
        for name, path in listed.items():
            homes.setdefault(name.rpartition(".")[0], set()).add(path)
    homes.pop("", None)
    for tensor in (tensor for _, found in headers for tensor in found.values()):
        own = tensor.file.path
        if tensor.name in counted or own not in homes.get(tensor.name.rpartition(".")[0], [own]):
            continue
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise tensor.error(f"is also in {quoted(tensors[tensor.name].file.path.name)}")
    if index and (missing := sorted(listed.keys() - tensors.keys())):
        shard = listed[missing[0]].name
        raise index.file.error(f"it puts {quoted(missing[0])} in {quoted(shard)}, which lacks it")
    return Contents(headers[0][0], tensors)


def read_index(index: File) -> Index:
    shard_of = json_text.read_object(index).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise index.error("it has no 'weight_map', so it is not an index of shards")
    for shard in shard_of.values():
        if not isinstance(shard, str):
            raise index.error(f"it names the shard {quoted(shard)}; a shard is a file's name")
    shards = dict.fromkeys(shard_of.values())
    if len(shards) > MAX_SHARDS:
        raise index.error(f"it names {len(shards)} shards; the limit is {MAX_SHARDS}")
    for shard in shards:
        path = PureWindowsPath(shard)  # It knows both kinds of separator.
        if path.anchor or ".." in path.parts:
            raise index.error(f"it names the shard {quoted(shard)}, which is outside its folder")
    paths = {shard: index.path.parent / shard for shard in shards}
    return Index(index, {name: paths[shard] for name, shard in shard_of.items()})


def is_saved(file: File) -> bool:
    """Whether cuqmv wrote it."""
    return bytes(file.read(0, min(file.size, 8 + len(_SAVED_START))))[8:] == _SAVED_START


def _read_header(file: File) -> Contents:
    if kind_of(file) != "safetensors":
        raise file.error("it is not a safetensors file")
    size = int.from_bytes(file.read(0, 8).tobytes(), "little")
    if 8 + size > file.size:
        raise file.error(
            f"the header claims {size} bytes, but the file has only {file.size}: "
            "it is truncated or damaged"
        )
    limits = json_text.SAVED if is_saved(file) else json_text.USUAL
    header = json_text.read_object(file, 8, size, limits)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise file.error(f"its __metadata__ is {quoted(metadata)}; it must be an object")
    tensors = {name: _describe(file, name, each, 8 + size) for name, each in header.items()}
    _check_coverage(file, tensors.values(), 8 + size)
    return Contents(metadata, tensors)


def _check_coverage(file: File, tensors: Iterable[Tensor], data_start: int) -> None:
    """The format has no checksum, so bytes of no tensor are the only sign of shifted data."""
    end, unowned = data_start, 0
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start < end:
            raise tensor.error(f"starts at byte {tensor.start}, inside another")
        unowned += tensor.start - end
        end = tensor.start + tensor.size
        if end > file.size:
            raise tensor.error(
                f"reaches byte {end}, but the file has only {file.size}: it is truncated or damaged"
            )
    if unowned := unowned + file.size - end:
        raise file.error(
            f"{unowned} bytes belong to no tensor, but the tensors must cover the data exactly: "
            "it is damaged, as by a badly resumed download"
        )


def _describe(file: File, name: str, fields: Any, data_start: int) -> Tensor:
    match fields:
        case {"dtype": str(type), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= MAX_RANK
            and all(map(json_text.is_count, (*shape, start, end)))
            and math.prod(max(size, 1) for size in shape) < 1 << 48
            and start <= end < 1 << 63
        ):
            tensor = Tensor(file, name, type, tuple(shape), data_start + start, end - start)
        case _:
            raise file.error(
                f"tensor {quoted(name)} is described as {quoted(fields)}; it needs a dtype, two "
                f"rising data_offsets, and a shape of up to {MAX_RANK} axes and 2**48 values"
            )
    if type in DTYPES:
        needed = math.prod(shape) * (1 if type == "BOOL" else int(type.lstrip("BCFIU")) // 8)
        if tensor.size != needed:
            raise tensor.error(f"has {tensor.size} bytes; {type} of shape {shape} takes {needed}")
    return tensor
