"""Time a first call and load, with the disk cache cold and warm: python -m benchmarks.first_call"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.loading import gptq_layer, write_gguf
from benchmarks.workload import FORMATS
from tests.support import checkpoint_files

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


def report(name, program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a disk cache of its own.
        environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    print(f"{name}: {cold:.3f} s cold, {warm:.3f} s warm")


def main():
    for format, tokens in zip(FORMATS, (1, 16, 8, 4), strict=True):
        report(f"{format} M={tokens}", CALL, format, tokens)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(gguf := Path(folder, "one.gguf"))
        report("A GGUF weight", LOAD, gguf)
        layer = gptq_layer("w", (4096, 4096), act_order=False)
        report("A GPTQ weight", LOAD, checkpoint_files.write(Path(folder, "gptq"), *layer))


if __name__ == "__main__":
    main()
