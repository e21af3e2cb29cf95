"""Time a first call and load, with the disk cache cold and warm: python -m benchmarks.first_call"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.loading import write_gguf

CALL = """
import sys, time
import cupy, ml_dtypes, numpy, cuqmv
random = numpy.random.default_rng(0)
w = cuqmv.quantize(random.standard_normal((256, 4096)), sys.argv[1]).to("cuda")
x = cupy.asarray(random.standard_normal((int(sys.argv[2]), 4096)).astype(ml_dtypes.bfloat16))
start = time.perf_counter()
cuqmv.linear(x, w).get()
print(time.perf_counter() - start)
"""
LOAD = """
import sys, time
import cuqmv
model = cuqmv.load(sys.argv[1], device="cuda")
start = time.perf_counter()
dict(model)
print(time.perf_counter() - start)
"""


def cold_and_warm(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a disk cache of its own.
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def measure():
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(gguf := Path(folder, "one.gguf"))
        times = {
            "A first call": cold_and_warm(CALL, "q4_k", 1),
            "Loading a first weight": cold_and_warm(LOAD, gguf),
        }
    for name, (cold, warm) in times.items():
        print(f"{name}: {cold:.3f} s cold, {warm:.3f} s warm")
    return times


if __name__ == "__main__":
    measure()
