"""Time whole models, through the public API and by the host's clock: python -m benchmarks.model"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import cuqmv
from benchmarks import random_models
from benchmarks.first_call import cold_and_warm
from benchmarks.loading import free_gpu_bytes
from benchmarks.timing import read_bandwidth

SHORT, LONG, NEW = 32, 4096, 128
CONTEXT = LONG + 2 * NEW
FIRST_TOKEN = """
import time
start = time.perf_counter()
import sys, cuqmv
next(cuqmv.models.load(sys.argv[1], device="cuda").generate(range(32), stop=()))
print(time.perf_counter() - start)
"""

random = np.random.default_rng(0)


def prompt(length):
    """A new one each time, so that nothing in the cache can be used again."""
    return random.integers(0, random_models.VOCABULARY, length).tolist()


def median_of(measure, runs=3):
    measure()  # Compiles.
    return statistics.median(measure() for _ in range(runs))


def decode(model, length, **options):
    """Tokens a second, from the first new one to the last."""

    def measure():
        tokens = model.generate(prompt(length), max_tokens=NEW + 1, stop=(), **options)
        times = [time.perf_counter() for _ in tokens]
        return NEW / (times[-1] - times[0])

    return median_of(measure)


def prefill(model, length):
    """Tokens of a prompt a second, until the first new one is known."""

    def measure():
        ids = prompt(length)
        start = time.perf_counter()
        next(model.generate(ids, max_tokens=1, stop=()))
        return length / (time.perf_counter() - start)

    return median_of(measure)


def step(model, tokens):
    """The seconds of one `forward` at a short context."""

    def measure():
        model.reset()
        model.forward(prompt(16))
        steps = [prompt(tokens) for _ in range(16)]
        start = time.perf_counter()
        for ids in steps:
            model.forward(ids)
        return (time.perf_counter() - start) / len(steps)

    return median_of(measure)


def measure_model(path, shape):
    read = random_models.write(path, shape)
    bandwidth, free = 1e6 * read_bandwidth(), free_gpu_bytes()
    model = cuqmv.models.load(path, device="cuda", context=CONTEXT)
    return {
        "floors": [bandwidth / (read + shape.cache_bytes(length)) for length in (0, LONG)],
        "decode": [decode(model, length) for length in (1, LONG)],
        "sampled": decode(model, 1, temperature=0.8, top_k=40, top_p=0.95),
        "four_over_one": step(model, 4) / step(model, 1),
        "prompts": [prefill(model, length) for length in (512, LONG)],
        "short_prompt_seconds": SHORT / prefill(model, SHORT),
        "spare_bytes": free - free_gpu_bytes() - path.stat().st_size - shape.cache_bytes(CONTEXT),
    }


def measure():
    found = {}
    for name, shape in random_models.SHAPES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.gguf")
            found[name] = measure_model(path, shape)
            if len(found) == 1:
                found[name]["first_token"] = cold_and_warm(FIRST_TOKEN, path)
        print(name, found[name], flush=True)
    return found


if __name__ == "__main__":
    measure()
