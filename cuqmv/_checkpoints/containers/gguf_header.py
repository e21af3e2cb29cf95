"""The header of one GGUF file. Nothing in it is trusted.

The gguf package is not used, since its reader takes seconds over a vocabulary.
"""

import math
import mmap
import struct
from typing import Any, NamedTuple

from cuqmv._arrays import Shape, ceil_div
from cuqmv._checkpoints.containers.gguf_keys import ARRAY, SCALARS, STRING, Keys
from cuqmv._checkpoints.files import File, quoted

# Far above what real files need, and low enough that a damaged count fails at once.
MAX_ENTRIES = 1 << 16  # Tensors, keys, and nested arrays.
MAX_VALUES = 3_000_000  # Items of all arrays together.
MAX_HEADER_BYTES = 1 << 27
MAX_NESTING = 8
MAX_RANK = 8  # ggml has 4, but files of video models hold 3-D convolutions.


class Tensor(NamedTuple):
    name: str
    shape: Shape
    type: int
    start: int  # In the file.


def read_header(file: File) -> tuple[dict[str, Any], list[Tensor]]:
    with file.open() as stream:
        _check_magic(file, stream.read(32))
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _Parser(file, data).header()


def _check_magic(file: File, start: bytes) -> None:
    file.check_not_a_pointer(start)
    if not start.startswith(b"GGUF"):
        raise file.error(f"it starts with {start[:4]!r}; a GGUF file starts with b'GGUF'")


class _Parser:
    def __init__(self, file: File, data: mmap.mmap) -> None:
        self.file, self.data = file, data
        self.at, self.end = 4, min(len(data), MAX_HEADER_BYTES)
        self.values = self.arrays = 0

    def header(self) -> tuple[dict[str, Any], list[Tensor]]:
        (version,) = self.unpack("I")
        if version in (2 << 24, 3 << 24):
            raise self.file.error("it is a big-endian GGUF; only little-endian is supported")
        if version not in (2, 3):
            raise self.file.error(f"its GGUF version is {version}; 2 and 3 are supported")
        tensor_count, key_count = self.unpack("2Q")
        self.limit(tensor_count, MAX_ENTRIES, "tensors")
        self.limit(key_count, MAX_ENTRIES, "keys")

        metadata = Keys()
        metadata.types = {}
        for _ in range(key_count):
            (key,) = self.strings(1)
            if key in metadata:
                raise self.file.error(f"the key {quoted(key)} appears twice")
            (kind,), start = self.unpack("I"), self.at
            (metadata[key],) = self.items(kind, 1, depth=0)
            if kind == ARRAY:
                (kind,) = struct.unpack_from("<I", self.data, start)
            metadata.types[key] = kind
        tensors = [self.tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment & alignment - 1:
            raise self.file.error(
                f"general.alignment is {quoted(alignment)}; it must be a power of two"
            )
        for tensor in tensors:
            if tensor.start % alignment:
                raise self.file.error(
                    f"tensor {quoted(tensor.name)} has offset {tensor.start}; "
                    f"it must be a multiple of {alignment}"
                )
        data_start = ceil_div(self.at, alignment) * alignment
        return metadata, [tensor._replace(start=data_start + tensor.start) for tensor in tensors]

    def tensor(self) -> Tensor:
        (name,), (rank,) = self.strings(1), self.unpack("I")
        self.limit(rank, MAX_RANK, f"dimensions for tensor {quoted(name)}")
        *sizes, type, offset = self.unpack(f"{rank}QIQ")
        self.limit(max(sizes, default=0), 1 << 30, f"values along an axis of tensor {quoted(name)}")
        self.limit(math.prod(max(size, 1) for size in sizes), 1 << 48, f"values in {quoted(name)}")
        return Tensor(name, tuple(reversed(sizes)), type, offset)

    def items(self, type: int, count: int, depth: int) -> list[Any]:
        self.values += count
        self.limit(self.values, MAX_VALUES, "metadata values")
        if type in SCALARS:
            return list(self.unpack(f"{count}{SCALARS[type]}"))
        if type == STRING:
            return self.strings(count)
        if type != ARRAY:
            raise self.file.error(
                f"a value before byte {self.at} has type {type}; types are 0 to 12"
            )
        self.arrays += count
        self.limit(self.arrays, MAX_ENTRIES, "arrays")
        self.limit(depth + 1, MAX_NESTING, "levels of nested arrays")
        arrays = []
        for _ in range(count):
            item_type, length = self.unpack("IQ")
            arrays.append(self.items(item_type, length, depth + 1))
        return arrays

    def strings(self, count: int) -> list[str]:
        # A vocabulary is most of a header, so this loop makes no method calls.
        data, at, end, found = self.data, self.at, self.end, []
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = at + 8
            at = start + read_length(data, at)[0] if start <= end else start
            if at > end:
                raise self.overrun(at)
            found.append(data[start:at].decode("utf-8", "surrogateescape"))
        self.at = at
        return found

    def unpack(self, layout: str) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + struct.calcsize(f"<{layout}")
        if self.at > self.end:
            raise self.overrun(self.at)
        return struct.unpack_from(f"<{layout}", self.data, start)

    def limit(self, count: int, most: int, what: str) -> None:
        if count > most:
            raise self.file.error(f"the header claims {count} {what}; the limit is {most}")

    def overrun(self, at: int) -> Exception:
        if at > len(self.data):
            bound = f"the file has only {len(self.data)}: it is truncated or damaged"
        else:
            bound = f"the limit is {MAX_HEADER_BYTES}"
        return self.file.error(f"the header claims {at} bytes or more, but {bound}")
