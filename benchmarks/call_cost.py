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
from benchmarks.workload import BFLOAT16, gaussian, random_weight

CALLS = 200  # Few enough that the driver's queue does not fill.
IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def host_time(call):
    """Microseconds for each call."""
    call()
    cp.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return 1e6 * (time.perf_counter() - start) / CALLS


def import_time(statement, **variables):
    command, environment = [sys.executable, "-c", IMPORT.format(statement)], os.environ | variables
    return statistics.median(
        float(subprocess.check_output(command, env=environment)) for _ in range(3)
    )


def time_imports():
    """pip leaves bytecode beside what it installs. Without it, Python compiles at every import."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as empty:
        cached = {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        bare = {"PYTHONPYCACHEPREFIX": empty, "PYTHONDONTWRITEBYTECODE": "1"}
        return {n: [import_time(n, **cached), import_time(n, **bare)] for n in ("numpy", "cuqmv")}


def time_calls(convert, w, experts):
    x, many, y, bias = (convert(gaussian(s)) for s in [(1, 4096), (32, 4096), (1, 4096), (4096,)])
    wide, ids = convert(gaussian((1, 4096), cp.float32)), convert(cp.arange(4).reshape(1, 4))
    pair = cuqmv.fuse(w, w)
    calls = {
        "`linear`": lambda: cuqmv.linear(x, w),
        "with `bias` and `out`": lambda: cuqmv.linear(x, w, bias=bias, out=y),
        "with 32 tokens": lambda: cuqmv.linear(many, w),
        "with a float32 x": lambda: cuqmv.linear(wide, w),
        "`glu`": lambda: cuqmv.glu(x, pair),
        "`gather_linear`": lambda: cuqmv.gather_linear(x, experts, ids),
        "`take`": lambda: cuqmv.take(w, ids),
    }
    if not isinstance(x, cp.ndarray):
        dense, linear = convert(gaussian(w.shape)), peers.torch.nn.functional.linear
        calls["torch's dense `linear`"] = lambda: linear(x, dense)
    # In turns, so that a change in the host's speed touches all alike.
    rounds = [{name: host_time(call) for name, call in calls.items()} for _ in range(21)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def to_torch(array):
    if array.dtype != BFLOAT16:
        return peers.torch.from_dlpack(array)
    return peers.torch.from_dlpack(array.view(cp.int16)).view(peers.torch.bfloat16)


def measure():
    weights = random_weight((4096, 4096), "q4_k"), random_weight((8, 1024, 4096), "q4_k")
    libraries = {"CuPy": lambda array: array} | (
        {"torch": to_torch} if peers.installed("torch") else {}
    )
    calls = {name: time_calls(convert, *weights) for name, convert in libraries.items()}
    for name, times in calls.items():
        print(f"{name}:", ", ".join(f"{call} {time:.1f} us" for call, time in times.items()))
    print("Seconds to import, with bytecode and without:", imports := time_imports())
    return {"calls": calls, "imports": imports}


if __name__ == "__main__":
    measure()
