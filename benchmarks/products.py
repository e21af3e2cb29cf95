"""Time `linear` beside the floor and the peers: python -m benchmarks.products --help"""

import argparse
import itertools
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np

import cuqmv
from benchmarks import peers, workload
from benchmarks.formats import FORMATS as TIMED_APART
from benchmarks.timing import in_mode, read_bandwidth, rest

FLOATS = "float16", "bfloat16"
SHOWN = *workload.FORMATS, *FLOATS, *TIMED_APART
MOST_AFTER_NORM = 128  # With more tokens, the norm's own time would hide the product's.
# Each is (shapes, formats, token counts).
SUITES = {
    "matvec": (workload.SHAPES, workload.FORMATS, workload.MATVEC_TOKENS),
    "formats": ([workload.HEADLINE], [f for f in cuqmv.FORMATS if f not in SHOWN], [1]),
    "floats": ([workload.HEADLINE], FLOATS, [1, 2, 4, 8, 16]),
    "gemm": (workload.GEMM_SHAPES, workload.FORMATS, workload.GEMM_TOKENS),
}
COLUMNS = "chained", "isolated", "after_norm", "float16", "pre_hopper"
STORED = Path(__file__).parent / "data" / "peers.csv"


def warm_up(products, tokens):
    weights = [product.copies[0] for product in products.values()]
    for mode in ["chained", "pre_hopper"] if tokens > 16 else ["chained"]:
        with in_mode(mode):
            cuqmv.warmup(weights, workload.BFLOAT16, tokens)


def time_modes(product, tokens, shape, format):
    """The rarer modes are timed only where the docs show them."""
    is_headline, times = (shape, format) == (workload.HEADLINE, "q4_k"), {}
    for mode in "chained", "isolated", *(["pre_hopper"] if is_headline or tokens > 16 else []):
        with in_mode(mode):
            times[mode] = product.time(tokens)
    if format in workload.FORMATS and tokens <= MOST_AFTER_NORM:
        times["after_norm"] = product.time(tokens, after_norm=True)
    if is_headline:
        times["float16"] = product.time(tokens, np.float16)
    return times


class Rivals:
    """The peers that are installed. Their times replace stored ones of the same name."""

    def __init__(self, weights, token_counts, stored, live):
        self.stored, self.live = stored, live and peers.installed("torch")
        self.humming, self.dense = {}, {}
        if self.live and peers.installed("humming"):
            self.humming = {w: peers.Humming(*w) for w in weights if w[1] in peers.SCHEMES}
            peers.Humming.compile_all(itertools.product(self.humming.values(), token_counts))

    def measure(self, shape, format, tokens):
        times, after_norm = dict(self.stored.get((format, *shape, tokens), {})), None
        if (shape, format) in self.humming:
            rest(tokens)
            times["humming"] = self.humming[shape, format].time(tokens)
            if tokens <= MOST_AFTER_NORM:
                after_norm = self.humming[shape, format].time(tokens, after_norm=True)
        is_shown = shape in workload.GEMM_SHAPES and format in workload.FORMATS
        if self.live and is_shown and (shape, tokens) not in self.dense:
            rest(tokens)
            self.dense[shape, tokens] = peers.time_cublas(shape, tokens)
        dense = self.dense.get((shape, tokens))
        return {"peers": times, "humming_after_norm": after_norm, "cublas": dense}


def run_suite(name, bandwidth, stored, live):
    shapes, formats, token_counts = SUITES[name]
    products = {w: workload.Product.random(*w) for w in itertools.product(shapes, formats)}
    with ThreadPoolExecutor(1) as pool:
        rivals = pool.submit(Rivals, products, token_counts, stored, live)
        warm_up(products, max(token_counts))
    rivals = rivals.result()
    print(f"\n{name:27}" + "".join(f"{c:>11}" for c in COLUMNS), end="")
    print("  of floor (chained, isolated)  over best peer  over cuBLAS")
    cells = []
    for tokens, (shape, format) in itertools.product(token_counts, products):
        product = products[shape, format]
        rest(tokens)
        cell = {"suite": name, "format": format, "n": shape[0], "k": shape[1], "tokens": tokens}
        cell |= {"floor": product.bytes / bandwidth} | time_modes(product, tokens, shape, format)
        cells.append(cell | rivals.measure(shape, format, tokens))
        print(describe(cells[-1]), flush=True)
    for column in "chained", "isolated":
        ratios = [min(cell["peers"].values()) / cell[column] for cell in cells if cell["peers"]]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print(
                f"{column} over the best peer: geometric mean {mean:.2f}, least {min(ratios):.2f}"
            )
    return cells


def describe(cell):
    line = "{format:8}{n:6} x{k:6} {tokens:<4}".format(**cell)
    line += "".join(f"{cell.get(column, math.nan):11.2f}" for column in COLUMNS)
    line += f"{cell['floor'] / cell['chained']:10.0%}{cell['floor'] / cell['isolated']:6.0%}"
    if cell["peers"]:
        best = min(cell["peers"], key=cell["peers"].get)
        line += f"{cell['peers'][best] / cell['chained']:20.2f} {best:13}"
    if cell["cublas"]:
        line += f"{cell['cublas'] / cell['chained']:6.2f}"
    return line


def run_steps():
    """What one more row costs, at every count where a plan can change."""
    steps = []
    for shape, format in itertools.product(workload.GEMM_SHAPES, workload.FORMATS):
        product = workload.Product.random(shape, format)
        warm_up({(shape, format): product}, max(workload.STEP_TOKENS))
        times = {m: [product.time(m), product.time(m + 1)] for m in workload.STEP_TOKENS}
        print(f"{format} {shape}", *(f"{m}:{b / a:.2f}" for m, (a, b) in times.items()), flush=True)
        steps.append({"format": format, "n": shape[0], "k": shape[1], "times": times})
    return steps


def measure(suites=(*SUITES, "steps"), stored=STORED, live=True):
    bandwidth, stored = read_bandwidth(), peers.read_stored(stored)
    print(f"{workload.card_name()}, reading {bandwidth / 1e6:.3f} TB/s")
    humming = metadata.version("humming-kernels") if live and peers.installed("humming") else None
    report = {"bytes_per_microsecond": bandwidth, "humming": humming, "cells": []}
    for name in suites:
        if name == "steps":
            report["steps"] = run_steps()
        else:
            report["cells"] += run_suite(name, bandwidth, stored, live)
    return report


def main():
    parser = argparse.ArgumentParser(description="Times are microseconds for each call.")
    parser.add_argument("--suites", nargs="+", choices=[*SUITES, "steps"], default=list(SUITES))
    parser.add_argument("--json", type=Path, default=Path("build/products.json"))
    parser.add_argument("--stored", default=STORED, help="peers' times: peer, format, N, K, M, us")
    parser.add_argument("--no-live-peers", action="store_true")
    options = parser.parse_args()
    report = measure(options.suites, options.stored, not options.no_live_peers)
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(report | {"card": workload.card_name()}, indent=1))


if __name__ == "__main__":
    main()
