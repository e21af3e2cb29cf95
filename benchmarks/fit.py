"""Refit the planner's costs to the times of forced plans: python -m benchmarks.fit --help

It needs no GPU. Only the order of a problem's plans matters, so each problem may have a constant
time of its own, and errors count relative to its best time.
"""

import argparse
import json
import re
from pathlib import Path

import numpy as np

from benchmarks.modes import MODES, ROUTED_CHOICES, ROUTED_EXPERTS
from cuqmv._arrays import FLOAT16, named_dtype
from cuqmv._formats.fields import NO_OFFSET, Fixed, Floats
from cuqmv._formats.format import GGML_FORMATS, INT_FORMATS, Format
from cuqmv._formats.tile_layout import count_strips
from cuqmv._plan import costs as costs_module
from cuqmv._plan.batching import batch_tokens
from cuqmv._plan.choice import choices
from cuqmv._plan.costs import COSTS, Costs
from cuqmv._plan.gemm import GemmPlan
from cuqmv._plan.grouped import GroupedPlan
from cuqmv._plan.work import Store, Work
from cuqmv._runtime.facts import Facts

TIMES = Path(__file__).parent / "data" / "plans.json"
PULL = 0.1  # Towards the present costs, so that one which the data say nothing of stays.


def work_of(cell, facts):
    """As the call would make it, for the formats of benchmarks.workload."""
    name, half = cell["format"], Floats(FLOAT16)
    zero, offsets = (Fixed(8), NO_OFFSET) if name == "int4" else (Fixed(0), half)
    format = GGML_FORMATS.get(name) or Format(name, INT_FORMATS[name], 128, half, zero, offsets)
    strips = count_strips((cell["n"], cell["k"]))
    work = Work(format, named_dtype("bfloat16"), cell["tokens"], strips, cell["k"])
    if cell["call"] == "gather_linear":
        tokens = ROUTED_CHOICES * work.tokens
        work = work._replace(tokens=tokens, experts=ROUTED_EXPERTS, store=Store.BARE)
        return work._replace(batch_tokens=batch_tokens((work,), False, facts))
    return work._replace(strips=2 * strips, store=Store.GATED) if cell["call"] == "glu" else work


def key_of(plan):
    if isinstance(plan, GemmPlan):
        block = f"{plan.consumers}/{plan.warp_splits}/{plan.block_splits}"
        block += " stream-K" if plan.streams else ""
        return f"{plan.tiling.rows}x{plan.tiling.warp_strips} {block}"
    kind = "grouped " if isinstance(plan, GroupedPlan) else ""
    return f"{kind}{plan.consumers}x{plan.resident}/{plan.block_splits}"


def read_cells(path):
    """For each problem, the plans that were timed and that still exist, and their nanoseconds."""
    report = json.loads(path.read_text())
    facts = Facts(**report["facts"] | {"clusters": tuple(report["facts"]["clusters"])})
    cells = []
    for cell in report["cells"]:
        own = facts._replace(**MODES[cell["mode"]])
        plans = [choice.plans[0] for choice in choices([work_of(cell, own)], own)]
        if plans := [plan for plan in plans if key_of(plan) in cell["times"]]:
            cells.append((plans, 1e3 * np.array([cell["times"][key_of(plan)] for plan in plans])))
    return cells


def regrets(cells, costs=COSTS):
    """How much slower each choice is than the best plan."""
    chosen = (np.argmin([plan.cost(costs) * plan.handicap for plan in plans]) for plans, _ in cells)
    return np.array(
        [times[i] / times.min() - 1 for i, (_, times) in zip(chosen, cells, strict=True)]
    )


def describe(found):
    return (
        f"slower than the best plan by {found.mean():.1%} on average, and by over 7% in "
        f"{(found > 0.07).sum()} of {len(found)} problems (at worst {found.max():.0%})"
    )


def scaled(logarithms):
    """The present costs, each times a factor."""
    factors = iter(np.exp(logarithms).tolist())
    return Costs(*(type(group)(*(value * next(factors) for value in group)) for group in COSTS))


def fit(cells):
    from scipy.optimize import least_squares

    def residuals(logarithms):
        costs, found = scaled(logarithms), [PULL * logarithms]
        for plans, times in cells:
            errors = (np.array([plan.cost(costs) for plan in plans]) - times) / times.min()
            weights = (times.min() / times) ** 4  # Plans far from the best hardly matter.
            found.append(weights * (errors - np.average(errors, weights=weights**2)))
        return np.concatenate(found)

    start = np.zeros(sum(map(len, COSTS)))
    return scaled(least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=10).x)


def rewritten(source, costs):
    """The text of cuqmv/_plan/costs.py, with these values."""
    for group in costs:
        for name, value in group._asdict().items():
            pattern = rf"(class {type(group).__name__}\(.*?\n    {name}: float = )[\d.]+"
            source = re.sub(
                pattern, rf"\g<1>{float(f'{value:.3g}'):g}", source, count=1, flags=re.S
            )
    return source


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="*", type=Path, default=[TIMES], help="from benchmarks.plans")
    parser.add_argument("--write", action="store_true", help="put the result into the planner")
    options = parser.parse_args()
    cells = [cell for path in options.json for cell in read_cells(path)]
    print("The present costs choose plans that are", describe(regrets(cells)))
    halves = cells[::2], cells[1::2]
    held_out = [regrets(half, fit(other)) for half, other in (halves, halves[::-1])]
    print("Refitted on one half and tried on the other:", describe(np.concatenate(held_out)))
    costs = fit(cells)
    for old, new in zip(COSTS, costs, strict=True):
        for name, before, after in zip(old._fields, old, new, strict=True):
            print(f"{type(old).__name__:15}{name:28}{before:8.4g} -> {after:.3g}")
    if options.write:
        path = Path(costs_module.__file__)
        path.write_text(rewritten(path.read_text(), costs))


if __name__ == "__main__":
    main()
