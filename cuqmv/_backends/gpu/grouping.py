"""The routes of a call's products, and the steps that group its rows by expert."""

from cuqmv._arrays import ceil_div
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu.staging import Rows
from cuqmv._backends.gpu.steps import StepList
from cuqmv._plan.batching import GROUPING_WARPS, grouping_bytes
from cuqmv._plan.work import Work
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_SLICE_ROWS = 256  # An SM stores about one scattered value in a cycle.
_MOST_SLICES = 32  # Each block adds up the counts of all.
_MOST_RECOUNTED = 4096  # Up to here, counting all rows in every block beats a second launch.


def ungrouped(ids: Rows, choices: int, id_bytes: int, experts: int) -> structs.Routes:
    return structs.Routes(
        ids=ids.address,
        token_stride=ids.token_stride,
        choice_stride=ids.element_stride,
        choices=choices,
        id_bytes=id_bytes,
        experts=experts,
    )


def kernels(facts: Facts) -> list[Kernel]:
    names = "count_by_expert", "group_by_expert"
    return [Kernel("experts/group.cuh", f"{name}<{facts.card}>") for name in names]


def add_grouping(
    routes: structs.Routes, work: Work, positions: int, facts: Facts, steps: StepList
) -> None:
    """Fills in `routes`. `positions` is an address for the inverse of the order, or 0."""
    slices = min(ceil_div(work.tokens, _SLICE_ROWS), _MOST_SLICES)
    recounts = work.tokens <= _MOST_RECOUNTED
    routes.order = steps.scratch(4 * work.tokens)
    routes.batches = steps.scratch(structs.BATCH_BYTES * work.most_batches)
    routes.batch_count = steps.scratch(4)
    arguments = structs.GroupArguments(
        routes=routes,
        positions=positions,
        slice_counts=0 if recounts else steps.scratch(4 * slices * (work.experts + 1)),
        rows=work.tokens,
        slice_rows=ceil_div(work.tokens, slices),
        batch_tokens=work.batch_tokens,
    )
    for kernel in kernels(facts)[recounts:]:
        shared = grouping_bytes(work.experts)
        steps.add(Launch(kernel, slices, 32 * GROUPING_WARPS, shared, facts.uses_pdl), arguments)
