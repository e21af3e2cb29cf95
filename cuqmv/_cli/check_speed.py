"""The times in the report of `cuqmv check`."""

from importlib import import_module

import numpy as np
from ml_dtypes import bfloat16

import cuqmv
from cuqmv._cli.check_cases import judge
from cuqmv._cli.check_products import Target, few_rows, gaussian, on_host, pick_rows
from cuqmv._cli.gpu import time_in_graph

FORMAT, N, K = "q4_k", 28672, 4096  # Gate and up of Llama-3-8B.
TOKENS = 1, 16, 512


def measure(tokens: int) -> str:
    cuda, on = import_module("cupy").cuda, Target()

    def attribute(name: str) -> int:
        number = getattr(cuda.runtime, f"cudaDevAttr{name}")
        return int(cuda.runtime.deviceGetAttribute(number, cuda.Device().id))

    few, rows, x = few_rows(FORMAT, K), pick_rows(N), gaussian(tokens, K)
    w = few[rows]
    # Calls go round so many copies that none finds its weight in L2.
    copies = [w.to(on.device) for _ in range(2 + 4 * attribute("L2CacheSize") // w.nbytes)]
    on_device, y = on.put(x), on.put(np.full((tokens, N), np.nan, bfloat16))

    def multiply() -> None:
        for copy in copies:
            cuqmv.linear(on_device, copy, out=y)

    seconds = time_in_graph(multiply, repeats=10) / len(copies)
    judge(y, (on_host(x) @ on_host(cuqmv.dequantize(few)).T)[:, rows], 50)
    time, speed = f"{1e6 * seconds:.1f} us", w.nbytes / seconds / 1e9
    if tokens > 16:
        return f"{time}, {2 * tokens * N * K / seconds / 1e12:.0f} TFLOP/s"
    # The clock is in kHz, the bus is in bits, and each cycle moves data twice.
    peak = attribute("MemoryClockRate") * attribute("GlobalMemoryBusWidth") / 4e6
    share = f", {speed / peak:.0%} of the memory's {peak:.0f} GB/s" if peak else ""
    return f"{time}, {speed:.0f} GB/s{share}"
