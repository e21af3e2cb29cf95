"""Time opening, loading and quantizing: python -m benchmarks.loading"""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import cupy as cp
import numpy as np

import cuqmv
from benchmarks import workload
from tests.support import checkpoint_files, gguf_files

N, K = 14336, 4096
Q4_K = 12


def write_gguf(path, count=1, n=N):
    """A vocabulary, and tensors of random blocks with sound steps. Gives the bytes of one."""
    blocks = np.random.default_rng(0).integers(0, 256, (n * K // 256, 144), np.uint8)
    blocks[:, :4] = np.float16([0.001, 0.002]).view(np.uint8)
    tensors = [(f"w{i}", (n, K), Q4_K, b"", i * blocks.nbytes) for i in range(count)]
    keys = [
        (key, gguf_files.words(*(f"{key} {i}" for i in range(150_000))))
        for key in ("tokens", "merges")
    ]
    with path.open("wb") as file:
        file.write(gguf_files.gguf(tensors, keys))
        for _ in range(count):
            file.write(blocks)
    return blocks.nbytes


def gptq_layer(name, shape, act_order):
    """Symmetric 4 bits in groups of 128."""
    (n, k), random = shape, np.random.default_rng(0)
    groups = np.arange(k, dtype=np.int32) // 128
    tensors = {
        f"{name}.qweight": random.integers(-(2**31), 2**31, (k // 8, n), np.int32),
        f"{name}.qzeros": np.full((k // 128, n // 8), 0x77777777, np.int32),
        f"{name}.scales": random.uniform(0.002, 0.004, (k // 128, n)).astype(np.float16),
        f"{name}.g_idx": random.permutation(groups) if act_order else groups,
    }
    return tensors, {
        "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
    }


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def free_gpu_bytes():
    cp.get_default_memory_pool().free_all_blocks()
    return cp.cuda.runtime.memGetInfo()[0]


def load_all(warm_up, path, largest):
    """In a process of its own, whose memory can be watched."""
    dict(cuqmv.load(warm_up, device="cuda"))
    start = time.perf_counter()
    model = cuqmv.load(path, device="cuda")
    opening, free = time.perf_counter() - start, free_gpu_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    weights = dict(model)
    loading, growth = time.perf_counter() - start, resident_bytes("VmHWM") - before
    size = sum(w.nbytes for w in weights.values())
    sizes = {"bytes": size, "largest": largest, "gpu_bytes": free - free_gpu_bytes()}
    return sizes | {"host_bytes": growth, "opening": opening, "loading": loading}


def time_loading(folder):
    found = []

    def report(kind, *arguments):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found.append({"kind": kind} | pool.apply(load_all, arguments))
        print(found[-1])

    write_gguf(one := folder / "one.gguf")
    for count, n in (15, N), (151, N), (212, 4096):  # 0.5, 5 and 2 GB
        report("GGUF", one, folder / "model.gguf", write_gguf(folder / "model.gguf", count, n))
    layer, config = gptq_layer("w", (N, K), act_order=False)
    tensors = {f"{i}{name}": tensor for i in range(16) for name, tensor in layer.items()}
    paths = (
        checkpoint_files.write(folder / n, t, config) for n, t in (("one", layer), ("all", tensors))
    )
    report("GPTQ", *paths, N * K // 2)
    return found


def time_quantizing():
    dense, times = workload.gaussian((28672, 4096), scale=0.02), {}
    for format in 2 * ["q4_k", "q5_k", "q6_k", "q4_0", "int4"]:  # The first round compiles.
        cp.cuda.Device().synchronize()
        start = time.perf_counter()
        cuqmv.quantize(dense, format)
        times[format] = round(time.perf_counter() - start, 3)
    print("Seconds to quantize (28672, 4096):", json.dumps(times))
    return times


def measure():
    with tempfile.TemporaryDirectory() as folder:
        return {"files": time_loading(Path(folder)), "quantizing": time_quantizing()}


if __name__ == "__main__":
    measure()
