"""Time whole models, through the public API and by the host's clock: python -m benchmarks.model"""

import gc
import math
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

import cuqmv
from benchmarks import random_models
from benchmarks.first_call import cold_and_warm
from benchmarks.loading import free_gpu_bytes
from benchmarks.model_pages import DRAFTS
from benchmarks.timing import read_bandwidth

SHORT, LONG, LONGEST, NEW = 32, 4096, 32768, 128
BATCH_PROMPT = 256
# Each has its sequences, and the first one's prompt.
BATCHES = {
    "Llama-3-8B": [(16, BATCH_PROMPT), (64, BATCH_PROMPT), (16, LONGEST), (64, LONGEST)],
    "Qwen3.5-27B": [(32, BATCH_PROMPT)],
}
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
        tokens = model.generate(prompt(length), max_tokens=NEW + 1, stop=(), speculate=0, **options)
        times = [time.perf_counter() for _ in tokens]
        return NEW / (times[-1] - times[0])

    return median_of(measure) if length < LONGEST else measure()


def round_of_drafts(model):
    """The seconds of a round of three. Random weights accept next to no draft."""

    def measure():
        tokens = model.generate(prompt(SHORT), max_tokens=NEW + 1, stop=(), speculate=3)
        times = [time.perf_counter() for _ in tokens]
        return (times[-1] - times[0]) / (tokens.rounds - 1)

    return median_of(measure)


def while_not_paying(model, tokens=900):
    """The time by default over that of plain steps, once the drafter's first trial is over."""

    def seconds(speculate):
        written = model.generate([1], max_tokens=tokens, stop=(), speculate=speculate)
        times = [time.perf_counter() for _ in written]
        return times[-1] - times[SHORT]

    seconds(None)  # Compiles.
    return seconds(None) / seconds(0)


def batch(model, count, first):
    """Tokens a second of all sequences together, from when each has its first."""

    def measure():
        prompts = [prompt(first), *(prompt(BATCH_PROMPT) for _ in range(count - 1))]
        times = [
            time.perf_counter() for _ in model.generate_many(prompts, max_tokens=NEW + 1, stop=())
        ]
        return count * NEW / (times[-1] - times[count - 1])

    return median_of(measure, runs=1)


def prefill(model, length):
    """Tokens of a prompt a second, until the first new one is known."""

    def measure():
        ids = prompt(length)
        start = time.perf_counter()
        next(model.generate(ids, max_tokens=1, stop=(), speculate=0))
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


def load(path, **options):
    gc.collect()
    return cuqmv.models.load(path, device="cuda", **options)


def measure_alone(path, shape):
    bandwidth, free, lengths = 1e6 * read_bandwidth(), free_gpu_bytes(), (1, LONG, LONGEST)
    model = load(path)
    found = {
        "floors": [bandwidth / (shape.step_bytes() + shape.cache_bytes(n)) for n in lengths],
        "decode": [decode(model, length) for length in lengths[:2]],
        "sampled": decode(model, 1, temperature=0.8, top_k=40, top_p=0.95),
        "four_over_one": step(model, 4) / step(model, 1),
        "prompts": [prefill(model, length) for length in (512, LONG)],
        "short_prompt_seconds": SHORT / prefill(model, SHORT),
    }
    cache = shape.cache_bytes(LONG + NEW)
    found["spare_bytes"] = free - free_gpu_bytes() - path.stat().st_size - cache
    found["decode"].append(decode(model, LONGEST))
    return found | (measure_drafts(model) if shape.mtp else {})


def measure_drafts(model):
    """Random weights write tokens from all of the vocabulary, unlike English and code. So a head's
    short form has to be forced."""
    found = {"round_seconds": round_of_drafts(model), "not_paying": while_not_paying(model)}
    if model._engine.decoder.drafter.common_tokens:
        with mock.patch("cuqmv._models.writer._MOST_RARE", math.inf):
            found["common_round_seconds"] = round_of_drafts(model)
    return found


def measure_model(name, folder):
    path, shape = Path(folder, "model.gguf"), random_models.MODELS[name]()
    random_models.write(path, shape)
    found = measure_alone(path, shape)
    found["batches"] = [
        [n, first, batch(load(path, sequences=n), n, first)] for n, first in BATCHES.get(name, ())
    ]
    if name in DRAFTS:
        random_models.write(
            draft := Path(folder, "draft.gguf"), random_models.MODELS[DRAFTS[name]]()
        )
        found |= measure_drafts(load(path, draft=draft))
        found["first_token"] = cold_and_warm(FIRST_TOKEN, path)
    return found


def measure(names=tuple(random_models.MODELS)):
    found = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            found[name] = measure_model(name, folder)
        print(name, found[name], flush=True)
    return found


if __name__ == "__main__":
    measure()
