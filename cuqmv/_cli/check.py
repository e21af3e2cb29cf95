"""`cuqmv check`: every kind of kernel on this card, in a report to paste into a bug report."""

import os
import platform
import textwrap
import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module

from cuqmv._cli import check_speed, info, terminal
from cuqmv._cli.check_cases import Case, list_cases
from cuqmv._cli.check_products import Target
from cuqmv._cli.gpu import current_gpu
from cuqmv._cli.workers import Failure, run_jobs

_CASE_SECONDS = 120
_MOST_WORKERS = 8
_WORKER_BYTES = 1 << 30  # Of the GPU's memory, mostly for a CUDA context.


def run() -> None:
    start = time.monotonic()
    info.run()
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("CUQMV_")]
    print(f"{'System':15}{platform.platform()}\n{'Settings':15}{' '.join(settings) or 'none'}")
    device, (free, _) = current_gpu(), import_module("cupy").cuda.runtime.memGetInfo()
    workers = max(min(_MOST_WORKERS, os.cpu_count() or 1, free // _WORKER_BYTES), 1)
    cases = list_cases()
    print(f"\nChecking {len(cases)} cases on {device}, which takes about a minute.", flush=True)
    failures = check_accuracy(cases, Target(), workers) + _check_speed()
    total, seconds = len(cases) + len(check_speed.TOKENS), time.monotonic() - start
    print(f"\n{total - failures} of {total} checks passed, in {seconds:.0f} s.", flush=True)
    if failures:
        raise RuntimeError(f"{failures} of the checks failed; please report all the above")


def check_accuracy(cases: Sequence[Case], on: Target, workers: int) -> int:
    """Prints each failure at once, and then a line for each kind. Gives the number of failures."""
    passed: dict[str, list[float]] = {case.kind: [] for case in cases}
    jobs = [partial(case.run, on) for case in cases]
    for index, result in run_jobs(jobs, workers, _CASE_SECONDS):
        if isinstance(result, Failure):
            print(f"{cases[index].kind}, {cases[index].name}: {_describe(result)}", flush=True)
        else:
            passed[cases[index].kind].append(result)
    print(f"\n{'':22}{'passed':>8}{'least SNR':>12}")
    for kind, snrs in passed.items():
        count = f"{len(snrs)} of {sum(case.kind == kind for case in cases)}"
        least = f"{min(snrs):.1f} dB".replace("inf dB", "exact") if snrs else "-"
        print(f"{kind:22}{count:>8}{least:>12}")
    return len(cases) - sum(map(len, passed.values()))


def _check_speed() -> int:
    """One at a time, with the GPU to itself."""
    shape = check_speed.N, check_speed.K
    print(f"\nA {check_speed.FORMAT} weight of {shape}, with bfloat16 x:", flush=True)
    jobs, failures = [partial(check_speed.measure, tokens) for tokens in check_speed.TOKENS], 0
    for index, result in run_jobs(jobs, 1, _CASE_SECONDS):
        failures += isinstance(result, Failure)
        text = _describe(result) if isinstance(result, Failure) else result
        print(f"M = {check_speed.TOKENS[index]:<11}{text}", flush=True)
    return failures


def _describe(failure: Failure) -> str:
    return terminal.plain(f"FAILED: {textwrap.shorten(failure.reason, 500)}", terminal.console())
