"""Time the host's side of an eager call, and the import: python -m benchmarks.call_cost"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import cupy as cp

import cuqmv
from benchmarks import peers
from benchmarks.workload import gaussian, random_weight

CALLS = 500  # Few enough that the driver's queue does not fill.
IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def host_time(call):
    """The median microseconds for each call."""
    times = []
    for _ in range(21):
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        times.append(1e6 * (time.perf_counter() - start) / CALLS)
    return statistics.median(times)


def import_time(statement, **variables):
    command, environment = [sys.executable, "-c", IMPORT.format(statement)], os.environ | variables
    return statistics.median(
        float(subprocess.check_output(command, env=environment)) for _ in range(5)
    )


def time_imports():
    """pip leaves bytecode beside what it installs. Without it, Python compiles at every import."""
    with tempfile.TemporaryDirectory() as folder:
        cached = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        for statement in "numpy", "cuqmv", "cuqmv; cuqmv.load":
            print(
                f"import {statement}: {import_time(statement, **cached):.2f} s with bytecode, "
                f"{import_time(statement):.2f} s as installed here"
            )


def main():
    w = random_weight((4096, 4096), "q4_k")
    pair = cuqmv.fuse(w, w)
    libraries = {"CuPy": lambda array: array}
    if peers.installed("torch"):
        torch = peers.torch
        libraries["torch"] = lambda a: torch.from_dlpack(a.view(cp.int16)).view(torch.bfloat16)
    for name, convert in libraries.items():
        x, many, y, bias = (
            convert(gaussian(s)) for s in [(1, 4096), (32, 4096), (1, 4096), (4096,)]
        )
        calls = {
            "linear": lambda x=x: cuqmv.linear(x, w),
            "with bias and out": lambda x=x, y=y, bias=bias: cuqmv.linear(x, w, bias=bias, out=y),
            "32 tokens": lambda x=many: cuqmv.linear(x, w),
            "glu": lambda x=x: cuqmv.glu(x, pair),
        }
        print(f"{name}:", ", ".join(f"{n} {host_time(c):.1f} us" for n, c in calls.items()))
    time_imports()


if __name__ == "__main__":
    main()
