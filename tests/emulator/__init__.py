"""A GPU made of the CPU: the real kernel source, built with g++, behind the real planner."""

import ctypes
import fcntl
import hashlib
import math
import re
import struct
import subprocess
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import numpy as np

from cuqmv._runtime import jit
from cuqmv._runtime.device import TURNSTILES_SHAPE, Gpu
from cuqmv._runtime.facts import Facts
from tests.emulator.twins import assertions

HERE = Path(__file__).parent
BUILT = HERE.parent.parent / "build" / "emulator"
FLAGS = ["-std=c++17", "-fPIC", "-w", "-pipe", "-fno-strict-aliasing", "-ffp-contract=off"]
RUNTIME_FLAGS = ["-O3", "-march=native", "-fno-semantic-interposition"]
# Misaligned loads are harmless here and fatal on a GPU.
KERNEL_FLAGS = ["-Og", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
# These nearly halve a build. The few library functions that kernels call are loaded already.
KERNEL_FLAGS += ["-nostdlib", "-fno-exceptions", "-fno-asynchronous-unwind-tables"]
KERNEL_FLAGS += ["-fvisibility-inlines-hidden", "-fno-plt"]

ENTRY = """
extern "C" bool run(const void* bytes, unsigned size, const emulator::Grid& grid) {
  return launch_kernel(%s, bytes, size, grid);
}
"""


@cache
def toolchain():
    """All that a build depends on besides its text and flags: g++, this CPU and our headers."""
    command = ["g++", "-march=native", "-dM", "-E", "-xc++", "/dev/null"]
    macros = sorted(subprocess.check_output(command, text=True).splitlines())
    return macros, [path.read_text() for path in sorted(HERE.glob("*.h"))]


def build(text, flags, source_suffix, target_suffix):
    """Compiles once for all processes and later runs. The file is named by a hash of its inputs."""
    key = hashlib.sha256(repr((text, FLAGS, flags, toolchain())).encode()).hexdigest()[:24]
    source, target, partial = (BUILT / (key + s) for s in (source_suffix, target_suffix, ".part"))
    BUILT.mkdir(parents=True, exist_ok=True)
    with source.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            source.write_text(text)
            command = ["g++", *FLAGS, *flags, f"-I{HERE}", source, "-o", partial]
            result = subprocess.run(command, text=True, capture_output=True)
            assert result.returncode == 0, result.stderr
            partial.replace(target)
    return target


def load(text, flags, mode=ctypes.DEFAULT_MODE):
    return ctypes.CDLL(str(build(text, [*flags, "-shared"], ".cpp", ".so")), mode)


@cache
def runtime():
    library = load((HERE / "runtime.cpp").read_text(), RUNTIME_FLAGS, ctypes.RTLD_GLOBAL)
    library.take_failure.restype = ctypes.c_char_p
    return library


@cache
def precompiled(text, macros):
    """The flags that include this text. Building it also checks the host's twins of its structs."""
    flags = [*KERNEL_FLAGS, *macros]
    header = build(text + assertions(text), flags, ".h", ".h.gch")
    return [*flags, "-include", str(header.with_suffix(""))]


@cache
def host_source(header):
    """The text that NVRTC gets, with the twin in place of the PTX."""
    namespace = re.compile(r"namespace ptx \{.*\}  // namespace ptx", re.DOTALL)
    twin = namespace.search((HERE / "ptx.cuh").read_text())[0]
    return '#include "builtins.h"\n' + namespace.sub(lambda _: twin, jit.read(header))


class Emulator(Gpu):
    """Its arrays are NumPy's. `edit` changes the source, for tests that plant faults."""

    name = "emulator"

    def __init__(self, edit=lambda text: text):
        # So few processors that small weights already give each block several strips.
        clusters = 2, 1, 0, 0, 0, 0, 0
        self.facts = Facts(90, 4, clusters, 227 << 10, 3352, pdl=True, wgmma=True)
        # One block too many has entered the first, so that a wait there has to give up.
        self.counts = np.zeros(math.prod(TURNSTILES_SHAPE) + 128, np.uint8)
        self.turnstiles = -(-self.address(self.counts) // 128) * 128
        self.counts[self.turnstiles - self.address(self.counts)] = 1
        self.edit = edit
        self.kernels = {}

    def empty(self, shape, dtype):
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 0xFF
        return array

    def allocate_weight(self, shape):
        return self.empty(shape, np.uint8)

    def wrap(self, *description):
        raise AssertionError("no other library has arrays on the emulator")

    def stream(self):
        return 0

    def on_stream(self, stream):
        return nullcontext()

    def is_current(self):
        return True

    def borrowing(self, stream, homes, arrays):
        return nullcontext()

    def free_idle_memory(self):
        pass

    def bind(self, launch, arguments):
        return lambda stream: self.run(launch, bytes(arguments))

    def compile(self, kernel):
        macros = self.facts.macros
        if (kernel, macros) not in self.kernels:
            runtime()
            flags = precompiled(self.edit(host_source(kernel.header)), macros)
            run = load(ENTRY % kernel.name, flags).run
            run.restype = ctypes.c_bool
            self.kernels[kernel, macros] = run
        return self.kernels[kernel, macros]

    def run(self, launch, arguments):
        assert launch.blocks > 0
        assert launch.blocks % launch.cluster == 0
        assert launch.shared_bytes <= self.facts.shared_bytes
        run = self.compile(launch.kernel)
        runtime().seed(launch.blocks + launch.shared_bytes)
        grid = launch.blocks, launch.threads, launch.shared_bytes, launch.cluster
        started = run(arguments, len(arguments), (ctypes.c_uint * 4)(*grid))
        assert started, f"{launch.kernel.name} does not take {len(arguments)} bytes of arguments"
        failure = runtime().take_failure()
        assert not failure, f"{failure.decode()} in {launch}"

    def take_scratch(self, size, stream, allocate):
        memory = self.empty(size + 64, np.uint8)
        return memory, self.address(memory)

    def return_scratch(self, scratch):
        assert (scratch[0][-64:] == 0xFF).all(), "write past the end of scratch memory"

    def tensor_map(self, address, stride, shape, box_rows):
        assert address % 16 == stride % 16 == 0
        assert stride >= 2 * shape[1]
        assert 0 < box_rows <= 256
        return struct.pack("5q88x", address, stride, *shape, box_rows)

    def synchronize(self):
        pass
