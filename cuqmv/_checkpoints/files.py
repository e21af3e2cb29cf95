"""Reading files, with every failure turned into a CheckpointError."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from cuqmv._arrays import Array
from cuqmv._runtime.device import CPU, Device


class CheckpointError(ValueError):
    """A file is missing or damaged, or holds something that cuqmv does not support."""

    __module__ = "cuqmv"


class UnsupportedError(CheckpointError):
    """The file is sound."""


def quoted(name: object) -> str:
    """Text from a file, made safe to print: on one line, short, and with no control codes."""
    text = repr(name)
    return text if len(text) <= 200 else f"{text[:200]}..."


class File:
    """A file as it was when first seen. Each read opens it anew, so nothing needs closing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            is_file = stat.S_ISREG(path.stat().st_mode)
            if is_file:  # Opening a pipe would wait for a writer.
                with path.open("rb") as stream:
                    self._identity = _identify(stream)
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error
        if not is_file:
            raise self.error("it is a folder or a device, not a file")
        self.size = self._identity[0]

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{str(self.path)!r}: {problem}")

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as stream:
                self._check_unchanged(stream)
                yield stream
                self._check_unchanged(stream)
        except OSError as error:
            raise self._unreadable(error) from error

    def read(self, start: int, size: int, device: Device = CPU) -> Array:
        with self.open() as stream:
            stream.seek(start)

            def fill(buffer: Array) -> None:
                if stream.readinto(buffer.data) != len(buffer):
                    raise self.error(f"the file ends before byte {start + size}")

            return device.receive(size, fill)

    def check_not_a_pointer(self, start: bytes) -> None:
        if start.startswith(b"version https://git-lfs"):
            raise self.error("it is a Git LFS pointer; fetch the file with 'git lfs pull'")

    def _check_unchanged(self, stream: BufferedReader) -> None:
        if _identify(stream) != self._identity:
            raise self.error("the file has changed since it was opened; load it again")

    def _unreadable(self, error: Exception) -> CheckpointError:
        return self.error(f"cannot read the file ({getattr(error, 'strerror', None) or error})")


def _identify(stream: BufferedReader) -> tuple[int, ...]:
    """A copy can be given the old size and mtime, but not the old inode and ctime as well."""
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
