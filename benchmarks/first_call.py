"""Time a first call, with a cold disk cache and a warm one: python -m benchmarks.first_call"""

import os
import subprocess
import sys
import tempfile

from benchmarks.workload import FORMATS

PROGRAM = """
import sys, time
import cupy, ml_dtypes, numpy, cuqmv
random = numpy.random.default_rng(0)
w = cuqmv.quantize(random.standard_normal((256, 4096)), sys.argv[1]).to("cuda")
x = cupy.asarray(random.standard_normal((int(sys.argv[2]), 4096)).astype(ml_dtypes.bfloat16))
start = time.perf_counter()
cuqmv.linear(x, w).get()
print(time.perf_counter() - start)
"""


def first_call(format, tokens, cache):
    # NVRTC has a disk cache of its own.
    environment = os.environ | {"CUPY_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-c", PROGRAM, format, str(tokens)]
    return float(subprocess.check_output(command, env=environment))


def main():
    for format, tokens in zip(FORMATS, (1, 16, 8, 4), strict=True):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (first_call(format, tokens, cache) for _ in range(2))
        print(f"{format} M={tokens}: {cold:.3f} s cold, {warm:.3f} s warm")


if __name__ == "__main__":
    main()
