"""Time `linear` beside the floor and the peers: python -m benchmarks.products --help"""

import argparse
import itertools
import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks import peers, workload
from benchmarks.timing import pretending, read_bandwidth, rest
from cuqmv._formats.format import FORMAT_NAMES

# Each is (shapes, formats, token counts).
SUITES = {
    "matvec": (workload.SHAPES, workload.FORMATS, workload.MATVEC_TOKENS),
    "formats": ([workload.HEADLINE], [f for f in FORMAT_NAMES if f not in workload.FORMATS], [1]),
    "gemm": (workload.GEMM_SHAPES, workload.FORMATS, workload.GEMM_TOKENS),
}
COLUMNS = "chained", "isolated", "float16", "pre_hopper"


def measure(product, tokens):
    times = {"chained": product.time(tokens), "float16": product.time(tokens, np.float16)}
    with pretending(overlap=False):
        times["isolated"] = product.time(tokens)
    with pretending(capability=80):
        times["pre_hopper"] = product.time(tokens)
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
        times = dict(self.stored.get((format, *shape, tokens), {}))
        if (shape, format) in self.humming:
            rest(tokens)
            times["humming"] = self.humming[shape, format].time(tokens)
        if self.live and format in ("q4_k", "int4") and tokens <= 64:
            times["tinygemm"] = peers.time_tinygemm(shape, format, tokens)
        if self.live and (shape, tokens) not in self.dense:
            rest(tokens)
            self.dense[shape, tokens] = peers.time_cublas(shape, tokens)
        return {"peers": times, "cublas": self.dense.get((shape, tokens))}


def run_suite(name, bandwidth, stored, live):
    shapes, formats, token_counts = SUITES[name]
    products = {w: workload.Product.random(*w) for w in itertools.product(shapes, formats)}
    rivals = Rivals(products, token_counts, stored, live)
    print(f"\n{name:24}" + "".join(f"{c:>11}" for c in COLUMNS), end="")
    print("  of floor (chained, isolated)  over best peer  over cuBLAS")
    cells = []
    for tokens, (shape, format) in itertools.product(token_counts, products):
        product = products[shape, format]
        rest(tokens)
        cell = {"suite": name, "format": format, "n": shape[0], "k": shape[1], "tokens": tokens}
        cell |= {"floor": product.bytes / bandwidth} | measure(product, tokens)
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
    line = "{format:5}{n:6} x{k:6} {tokens:<4}".format(**cell)
    line += "".join(f"{cell[column]:11.2f}" for column in COLUMNS)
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
        times = {m: [product.time(m), product.time(m + 1)] for m in workload.STEP_TOKENS}
        print(f"{format} {shape}", *(f"{m}:{b / a:.2f}" for m, (a, b) in times.items()), flush=True)
        steps.append({"format": format, "n": shape[0], "k": shape[1], "times": times})
    return steps


def main():
    parser = argparse.ArgumentParser(description="Times are microseconds for each call.")
    parser.add_argument("--suites", nargs="+", choices=[*SUITES, "steps"], default=list(SUITES))
    parser.add_argument("--json", type=Path, default=Path("build/products.json"))
    parser.add_argument("--stored", help="a CSV of peers' times: peer, format, N, K, M, us")
    parser.add_argument("--no-live-peers", action="store_true")
    options = parser.parse_args()

    card = workload.card_name()
    bandwidth = read_bandwidth()
    print(f"{card}, reading {bandwidth / 1e6:.3f} TB/s")
    stored = peers.read_stored(options.stored) if options.stored else {}
    report = {"card": card, "bytes_per_microsecond": bandwidth, "cells": []}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in options.suites:
        if name == "steps":
            report["steps"] = run_steps()
        else:
            report["cells"] += run_suite(name, bandwidth, stored, not options.no_live_peers)
        options.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
