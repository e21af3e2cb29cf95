"""The mapping that `load` returns, whatever the kind of file."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from cuqmv._arrays import Shape
from cuqmv._checkpoints.files import CheckpointError
from cuqmv._interop.memory import making_room
from cuqmv._runtime.device import Device, Gpu


class Entry(NamedTuple):
    """A tensor that has not been read yet."""

    shape: Shape
    type: str
    size: int  # In the file, or 0 if that is not known.
    quantized: bool  # Whether `read` gives a single QuantizedWeight.
    read: Callable[[Device], Any]
    problem: Exception | None = None
    widened_bits: float | None = None  # For each weight, if it takes more memory than in the file.

    @classmethod
    def unsupported(cls, shape: Shape, type: str, size: int, problem: Exception) -> "Entry":
        def refuse(device: Device) -> NoReturn:
            raise CheckpointError(*problem.args)

        return cls(shape, type, size, False, refuse, problem)


class TensorInfo(NamedTuple):
    """What a file's header says of a tensor."""

    shape: Shape
    format: str  # That of a weight, or the name of a dtype.
    nbytes: int  # In the file, or 0 if that is not known.
    quantized: bool  # Whether a look-up gives a QuantizedWeight.
    problem: str | None  # Why a look-up would fail, if the header shows that.
    widened_bits: float | None  # For each weight in memory, if it is widened as it is read.


def _describe(e: Entry) -> TensorInfo:
    problem = str(e.problem) if e.problem else None
    return TensorInfo(e.shape, e.type, e.size, e.quantized, problem, e.widened_bits)


class Contents(NamedTuple):
    """The inside of a Checkpoint, which the library's other folders use and its users do not."""

    metadata: dict[str, Any]
    entries: dict[str, Entry]
    device: Device
    files: frozenset[Path]


class Checkpoint(Mapping[str, Any]):
    """Tensors by name, from `load`. Every look-up reads the file again, so keep what you need.

    `metadata` has the keys of a GGUF or of config.json, and `files` the paths that are read.
    """

    __module__ = "cuqmv"

    def __init__(self, own: Contents | None = None, /) -> None:
        if not isinstance(own, Contents):
            raise TypeError("a Checkpoint comes from load")
        self.metadata, self.files = own.metadata, own.files
        self._contents, self._entries, self._device = own, own.entries, own.device

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The shape, format, nbytes, quantized and problem of each tensor. It reads none."""
        return {name: _describe(entry) for name, entry in self._entries.items()}

    @making_room
    def __getitem__(self, name: str) -> Any:
        if name not in self._entries:
            close = difflib.get_close_matches(str(name), self._entries, n=1)
            raise KeyError(
                f"no tensor {name!r}" + "".join(f"; the closest is {c!r}" for c in close)
            )
        with self._device.current():
            tensor = self._entries[name].read(self._device)
        if isinstance(self._device, Gpu):
            self._device.synchronize()  # It may be used on any stream.
        return tensor

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._entries else default

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return self is other  # Mapping's would read every tensor.

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self)} tensors for {self._device.name}>"


def contents(checkpoint: Checkpoint) -> Contents:
    return checkpoint._contents
