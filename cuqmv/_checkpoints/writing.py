"""Writing one file of tensors, so that a failure loses nothing."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from cuqmv._checkpoints.containers import gguf_writing
from cuqmv._checkpoints.files import CheckpointError, File
from cuqmv._checkpoints.loading import read_model
from cuqmv._checkpoints.native import write as native

_PIECE_BYTES = 4 << 20


def is_gguf(path: Path) -> bool:
    return path.name.lower().endswith(".gguf")


def write_file(path: Path, mapping: Mapping[str, Any], metadata: Mapping[str, Any] | None) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(
            f"path is {str(path)!r}, a device, pipe or socket; it must name a regular file"
        )
    check_parent(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".cuqmv-") as folder:
        whole = Path(folder, "whole")
        with whole.open("w+b") as stream:
            if is_gguf(path):
                header = gguf_writing.write_data(stream, mapping, metadata, Path(folder, "header"))
            else:
                header = native.write_data(stream, mapping, metadata)
            _put_first(stream, header)
            stream.flush()
            os.fsync(stream.fileno())
        if problem := _find_problem(whole, mapping):
            problem = problem.removeprefix(f"{str(whole)!r}: ")
            raise ValueError(f"{str(path)!r} is not written, since load would refuse it: {problem}")
        replace(whole, path)


def check_parent(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {str(path.parent)!r} does not exist")


def replace(new: Path, old: Path) -> None:
    """A link is replaced and not followed, since in a Hugging Face cache others share its file."""
    if old.exists():
        shutil.copymode(old, new)
    os.replace(new, old)


def _find_problem(path: Path, mapping: Mapping[str, Any]) -> str | None:
    """The reader itself is asked, so that none of its rules and limits is missed."""
    try:
        _, entries, _ = read_model([File(path)])
    except CheckpointError as error:
        return str(error)
    if lost := [name for name in mapping if name not in entries]:
        return f"{lost[0]!r} would be taken for a part of another tensor"
    return next((str(entry.problem) for entry in entries.values() if entry.problem), None)


def _put_first(stream: IO[bytes], header: bytes) -> None:
    """The header is known last. The data move back for it, so that no second copy needs room."""
    for start in reversed(range(0, stream.tell(), _PIECE_BYTES)):
        stream.seek(start)
        piece = stream.read(_PIECE_BYTES)
        stream.seek(start + len(header))
        stream.write(piece)
    stream.seek(0)
    stream.write(header)
