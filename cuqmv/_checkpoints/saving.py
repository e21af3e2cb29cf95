"""Saving a mapping, so that a failure loses nothing."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from cuqmv._checkpoints.containers import gguf_writing
from cuqmv._checkpoints.native import write as native

_PIECE_BYTES = 4 << 20


def save(
    path: str | os.PathLike[str],
    mapping: Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write weights and arrays by name to a file, which `load` reads back exactly.

    The values may be anything that `load` gives, or arrays of any library, on any device.
    `metadata` is anything that JSON can hold, and defaults to that of a mapping from `load`. A
    failure leaves an old file as it was.

    The file is safetensors, or GGUF if its name ends in `.gguf`. A GGUF holds no `int` format and
    no fused weight, and its metadata only numbers, strings and flat lists of them.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; it must be a string or a path")
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping is a {type(mapping).__name__}; it must map names to tensors")
    for name in mapping:
        if not isinstance(name, str):
            raise TypeError(f"a name is {name!r}; it must be a string")
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"metadata is a {type(metadata).__name__}; it must be a mapping")
    path = _check_target(os.fspath(path))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".cuqmv-") as folder:
        whole = Path(folder, "whole")
        with whole.open("w+b") as stream:
            if path.name.lower().endswith(".gguf"):
                header = gguf_writing.write_data(stream, mapping, metadata, Path(folder, "header"))
            else:
                header = native.write_data(stream, mapping, metadata)
            _put_first(stream, header)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, whole)
        os.replace(whole, path)


def _check_target(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or name.endswith(("/", os.sep)):
        raise ValueError(f"path is the folder {name!r}; it must name a file")
    if path.exists() and not path.is_file():
        raise ValueError(f"path is {name!r}, a device, pipe or socket; it must name a regular file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {str(path.parent)!r} does not exist")
    return path


def _put_first(stream: IO[bytes], header: bytes) -> None:
    """The header is known last. The data move back for it, so that no second copy needs room."""
    for start in reversed(range(0, stream.tell(), _PIECE_BYTES)):
        stream.seek(start)
        piece = stream.read(_PIECE_BYTES)
        stream.seek(start + len(header))
        stream.write(piece)
    stream.seek(0)
    stream.write(header)
