"""Time FP8, tables, and 2 and 3 bits beside q4_k: python -m benchmarks.formats"""

import cupy as cp

import cuqmv
from benchmarks import workload
from benchmarks.timing import read_bandwidth, rest
from cuqmv._formats.format import BITSANDBYTES_FORMATS, GGUF_FORMATS
from cuqmv._runtime.lookup import find_gpu
from cuqmv._weights.weight import from_plain
from tests.support import FP8_FORMATS, random_plain

FORMATS = "q4_k", "mxfp4", "iq4_xs", "iq4_nl", "q3_k", "q2_k", *FP8_FORMATS
MATVEC_ONLY = "nvfp4", "nf4", "iq2_s"
MATVEC_TOKENS = 1, 2, 4, 8, 16
GEMM_SHAPE, GEMM_TOKENS = workload.GEMM_SHAPES[0], (32, 64, 128, 1024, 4096)


def products(names, shape, most_tokens):
    """Of random codes, since `quantize` does not make all of these formats."""
    formats = GGUF_FORMATS | BITSANDBYTES_FORMATS | FP8_FORMATS
    weights = {n: from_plain(random_plain(formats[n], shape, cp), find_gpu()) for n in names}
    cuqmv.warmup(list(weights.values()), workload.BFLOAT16, most_tokens)
    return {name: workload.Product(w) for name, w in weights.items()}


def measure():
    bandwidth, matvec = read_bandwidth(), {}
    print(f"{workload.HEADLINE}, reading {bandwidth / 1e6:.3f} TB/s")
    timed = products(FORMATS + MATVEC_ONLY, workload.HEADLINE, max(MATVEC_TOKENS))
    for name, product in timed.items():
        floor, times = product.bytes / bandwidth, {m: product.time(m) for m in MATVEC_TOKENS}
        cells = (f"M={m} {time:.1f} ({floor / time:.0%})" for m, time in times.items())
        print(f"{name:12} floor {floor:.1f} ", *cells, flush=True)
        matvec[name] = {"floor": floor, "times": times}

    timed, gemm = products(FORMATS, GEMM_SHAPE, max(GEMM_TOKENS)), {name: {} for name in FORMATS}
    for m in GEMM_TOKENS:  # Large products come last, since they throttle the card.
        for name, product in timed.items():
            rest(m)
            gemm[name][m] = product.time(m)
    print(f"{GEMM_SHAPE}, with the time over q4_k's")
    for name, times in gemm.items():
        print(
            f"{name:12}", *(f"M={m} {t:.1f} ({t / gemm['q4_k'][m]:.2f})" for m, t in times.items())
        )
    return {"matvec": matvec, "gemm_shape": GEMM_SHAPE, "gemm": gemm}


if __name__ == "__main__":
    measure()
