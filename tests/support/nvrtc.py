"""Compile kernels for any card, with no GPU and no driver."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cuda.bindings import nvrtc

from cuqmv._runtime import jit as _source


class Compiled(NamedTuple):
    registers: int
    local_bytes: int  # Spills, and arrays that did not stay in registers.
    log: str
    cubin: bytes
    ptx: str


def compile_kernel(kernel, architecture, macros=()):
    _, program = nvrtc.nvrtcCreateProgram(_source.read(kernel.header).encode(), b"k.cu", 0, [], [])
    nvrtc.nvrtcAddNameExpression(program, kernel.name.encode())
    options = [*kernel.options, *macros, "-ftz=true", "--ptxas-options=-v"]  # CuPy adds -ftz.
    if "-arch=sm_90a" not in options:
        options.append(f"-arch=sm_{architecture}")
    if nvrtc.nvrtcVersion()[1:] >= (12, 9):
        options.append("--no-cache")  # Or the log may be empty.
    (error,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    log = log.decode().rstrip("\0")
    assert not error, f"{kernel.name} does not compile for sm_{architecture}:\n{log}"
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)

    def most(pattern):
        return max(int(number) for number in re.findall(pattern, log))

    local_bytes = most(r"(\d+) bytes (?:stack frame|spill)")
    return Compiled(most(r"Used (\d+) registers"), local_bytes, log, bytes(cubin), ptx.decode())


@cache
def _toolchain():
    """NVRTC's full version, which only its PTX names, and our options."""
    ptx = compile_kernel(_source.Kernel("utility/spin.cuh", "spin"), 90).ptx
    return re.search(r"Cuda compilation tools.*", ptx)[0], Path(__file__).read_text()


def registers_without_spills(kernel, architecture, store):
    """Asserts that nothing spills. `store` is pytest's cache, which spares a later run the build
    while the source and the compiler stay the same."""
    inputs = _source.read(kernel.header), kernel, kernel.options, architecture, _toolchain()
    key = f"nvrtc/{hashlib.sha256(repr(inputs).encode()).hexdigest()}"
    if (registers := store.get(key, None)) is None:
        compiled = compile_kernel(kernel, architecture)
        assert compiled.local_bytes == 0, compiled.log
        assert "Performance Loss" not in compiled.log, compiled.log
        store.set(key, registers := compiled.registers)
    return registers
