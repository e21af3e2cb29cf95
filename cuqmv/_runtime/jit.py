"""Kernels and launches, and the text that is compiled for them."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cuqmv._arrays import ceil_div

# A wheel has the sources inside the package, a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "kernels_cu"
if not FOLDER.is_dir():
    FOLDER = _PACKAGE.parent / "kernels_cu"

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


class Kernel(NamedTuple):
    header: str
    name: str  # A name expression.
    needs_sm_90a: bool = False  # For wgmma and setmaxnreg.

    @property
    def options(self) -> tuple[str, ...]:
        return ("-std=c++17", "-arch=sm_90a") if self.needs_sm_90a else ("-std=c++17",)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int = 0
    pdl: bool = False
    cluster: int = 1
    sole_shared_bytes: int = 0  # For a kernel that shares each SM with the next: see graphs.py.

    @classmethod
    def of_threads(cls, kernel: Kernel, threads: int) -> "Launch":
        """At least this many threads, which do not work together."""
        return cls(kernel, ceil_div(threads, 128), 128)


@cache
def read(header: str) -> str:
    """A header with its includes inlined, since CuPy's disk cache would not see them change."""
    seen = set()

    def inline(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (FOLDER / name).read_text(encoding="utf-8").replace("#pragma once", "")
        return _INCLUDE.sub(lambda include: inline(include[1]), text)

    return inline(header)
