"""Time every plan that the planner weighs, to tune its costs: python -m benchmarks.plans --help"""

import argparse
import itertools
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks import timing, workload
from cuqmv import _plan
from cuqmv._runtime.device import find_gpu

# What times each call, and the least and most N and K of its random shapes.
CALLS = {
    "linear": (workload.Product.random, (1024, 32768), (1024, 16384)),
    "glu": (workload.Gated, (512, 32768), (1024, 8192)),
    "gather_linear": (workload.Routed, (512, 4096), (512, 8192)),
}


def sweep(product, tokens, within):
    """(plan, microseconds), with the planner's choice first."""
    with timing.pretending(), mock.patch.object(_plan, "choose", wraps=_plan.choose) as choose:
        product.time(tokens)
    plans = sorted(_plan.plans(*choose.call_args.args), key=lambda plan: plan.cost())
    plans = [plan for plan in plans if plan.cost() <= within * plans[0].cost()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(find_gpu().compile, {plan.launch.kernel for plan in plans}))
    for plan in plans:
        timing.rest(tokens)
        with timing.pretending(), mock.patch.object(_plan, "choose", return_value=plan):
            yield plan, product.time(tokens)


def run(call, cases, within):
    """Each case is a shape, a format and token counts."""
    make, _, _ = CALLS[call]
    for shape, format, token_counts in cases:
        product = make(shape, format)
        for tokens in token_counts:
            times = list(sweep(product, tokens, within))
            best, least = min(times, key=lambda timed: timed[1])
            print(f"{format} {shape} {tokens}: {times[0][1]:.2f} us, best {least:.2f} by {best}")
            cell = {"format": format, "n": shape[0], "k": shape[1], "tokens": tokens}
            yield cell | {"regret": times[0][1] / least, "plans": {repr(p): t for p, t in times}}


def random_cases(call, count, seed):
    """Sizes are spread evenly over their logarithms."""
    dice, (_, n, k) = random.Random(seed), CALLS[call]

    def size(least, most, unit=1):
        return unit * round(least / unit * (most / least) ** dice.random())

    for format in itertools.islice(itertools.cycle(workload.FORMATS), count):
        yield (
            (size(*n, unit=8), size(*k, unit=256)),
            format,
            [size(1, 8), size(9, 16), size(17, 1000)],
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--call", choices=CALLS, default="linear")
    parser.add_argument("--shapes", nargs="+", metavar="NxK")
    parser.add_argument("--formats", nargs="+", default=workload.FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=workload.MATVEC_TOKENS)
    parser.add_argument("--random", type=int, metavar="COUNT", help="of shapes, in place of those")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--within", type=float, default=2, help="of the least predicted cost")
    parser.add_argument("--json", type=Path, default=Path("build/plans.json"))
    options = parser.parse_args()
    if options.call != "linear" and not (options.shapes or options.random):
        parser.error(f"--call {options.call} needs --shapes or --random")
    shapes = [tuple(map(int, shape.split("x"))) for shape in options.shapes or []]
    cases = itertools.product(shapes or workload.SHAPES, options.formats, [options.tokens])
    if options.random:
        cases = random_cases(options.call, options.random, options.seed)
    timing.REPLAYS = 3
    cells = list(run(options.call, cases, options.within))
    regrets = [cell["regret"] - 1 for cell in cells]
    print(
        f"The choice is slower than the best plan by {statistics.mean(regrets):.1%} on average, "
        f"by {max(regrets):.1%} at most, "
        f"and by over 7% in {sum(r > 0.07 for r in regrets)} of {len(cells)}"
    )
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(cells, indent=1))


if __name__ == "__main__":
    main()
