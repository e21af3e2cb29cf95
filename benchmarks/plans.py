"""Time every plan that the planner weighs: python -m benchmarks.plans --help

benchmarks.fit refits the planner's costs to these times.
"""

import argparse
import itertools
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import fit, timing, workload
from benchmarks.modes import MODES
from cuqmv._plan.choice import choices
from cuqmv._runtime.facts import Override
from cuqmv._runtime.lookup import find_gpu

# What times each call, and the least and most N and K of its random shapes.
CALLS = {
    "linear": (workload.Product.random, (1024, 32768), (1024, 16384)),
    "glu": (workload.Gated, (512, 32768), (1024, 8192)),
    "gather_linear": (workload.Routed, (512, 4096), (512, 8192)),
}
# The calls and modes of random shapes come in these proportions.
MIX = [("linear", "chained")] * 4 + [("linear", "isolated"), ("linear", "pre_hopper")]
MIX += [("glu", "chained"), ("gather_linear", "chained"), ("linear", "chained")]


def candidates(cell, within):
    facts = find_gpu().facts._replace(**MODES[cell["mode"]])
    ranked = choices([fit.work_of(cell, facts)], facts)
    return [choice for choice in ranked if choice.cost <= within * ranked[0].cost]


def sweep(cases, within, seconds):
    """Each case is a call, a mode, a shape, a format and token counts."""
    groups = [
        [
            {"call": call, "mode": mode, "format": format, "n": n, "k": k, "tokens": m}
            for m in counts
        ]
        for call, mode, (n, k), format, counts in cases
    ]
    kernels = {
        c.launch.kernel for group in groups for cell in group for c in candidates(cell, within)
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(find_gpu().compile, kernels))
    deadline = time.monotonic() + seconds
    for group in itertools.takewhile(lambda _: time.monotonic() < deadline, groups):
        first = group[0]
        product = CALLS[first["call"]][0]((first["n"], first["k"]), first["format"])
        for cell in group:
            times = {}
            for rank, choice in enumerate(candidates(cell, within)):
                with timing.pretending(override=Override(rank), **MODES[cell["mode"]]):
                    times[fit.key_of(choice.plans[0])] = round(product.time(cell["tokens"]), 2)
            print(
                *cell.values(), f"chosen {next(iter(times.values()))}, best {min(times.values())}"
            )
            yield cell | {"times": times}


def random_cases(count, seed, only):
    """Sizes are spread evenly over their logarithms."""
    dice = random.Random(seed)

    def size(least, most, unit=1):
        return unit * round(least / unit * (most / least) ** dice.random())

    mix = itertools.cycle([(only, "chained")] if only else MIX)
    for _, (call, mode), format in zip(range(count), mix, itertools.cycle(workload.FORMATS)):
        _, n, k = CALLS[call]
        tokens = [size(1, 8), size(9, 16), size(17, 1000)]
        yield call, mode, (size(*n, unit=8), size(*k, unit=256)), format, tokens


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--call", choices=CALLS, help="(default: linear, or with --random a mix)")
    parser.add_argument("--shapes", nargs="+", metavar="NxK")
    parser.add_argument("--formats", nargs="+", default=workload.FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=workload.MATVEC_TOKENS)
    parser.add_argument("--random", type=int, metavar="COUNT", help="of shapes, in place of those")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=2, help="of the least predicted cost")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="to stop timing after")
    parser.add_argument("--json", type=Path, default=Path("build/plans.json"))
    options = parser.parse_args()
    if options.call not in (None, "linear") and not (options.shapes or options.random):
        parser.error(f"--call {options.call} needs --shapes or --random")
    shapes = [tuple(map(int, shape.split("x"))) for shape in options.shapes or []]
    each = [options.call or "linear"], ["chained"], shapes or workload.SHAPES, options.formats
    cases = itertools.product(*each, [options.tokens])
    if options.random:
        cases = random_cases(options.random, options.seed, options.call)
    timing.REPLAYS, timing.ROTATED_BYTES = 3, 150e6
    facts = find_gpu().facts._asdict()
    del facts["override"]
    cells = list(sweep(cases, options.within, options.seconds))
    report = {"card": workload.card_name(), "facts": facts, "cells": cells}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(report).replace('{"call"', '\n{"call"') + "\n")
    print(fit.describe(fit.regrets(fit.read_cells(options.json))))


if __name__ == "__main__":
    main()
