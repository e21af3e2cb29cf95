"""Time act-order weights beside ordinary ones: python -m benchmarks.act_order"""

import tempfile
from pathlib import Path

import cuqmv
from benchmarks import workload
from benchmarks.loading import gptq_layer
from benchmarks.timing import rest
from tests.support.checkpoint_files import write

TOKENS = 1, 2, 4, 8, 16, 64, 256, 1024


def measure():
    rows = []
    for shape in [workload.HEADLINE, *workload.LAYER]:
        with tempfile.TemporaryDirectory() as folder:
            paths = (write(Path(folder), *gptq_layer("w", shape, a)) for a in (False, True))
            weights = [cuqmv.load(path)["w.weight"] for path in paths]
        cuqmv.warmup(weights, workload.BFLOAT16, max(TOKENS))
        products, times = list(map(workload.Product, weights)), {}
        for m in TOKENS:
            times[m] = [rest(m) or product.time(m) for product in products]
        print(shape, *(f"M={m} {b:.1f} ({b / a:.2f})" for m, (a, b) in times.items()))
        rows.append({"shape": shape, "times": times})
    return rows


if __name__ == "__main__":
    measure()
