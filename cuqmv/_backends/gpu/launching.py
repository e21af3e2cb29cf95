"""From the parts of a product to launches: group them, plan, pack the arguments, and start."""

import struct
from collections.abc import Sequence
from typing import Any

from cuqmv import _plan
from cuqmv._arrays import Array, DType, ceil_div
from cuqmv._backends.gpu.arguments import (
    MAX_PARTS,
    NO_ADDEND,
    NO_SCATTER,
    RESIDUAL_AT,
    Part,
    pack_problem,
    pack_scatter,
    part_addresses,
)
from cuqmv._backends.gpu.replay import Box, Recording
from cuqmv._backends.gpu.staging import Rows, Stage
from cuqmv._backends.gpu.tiled import Tiled, count_strips
from cuqmv._plan import Work
from cuqmv._plan.gemm import GemmPlan
from cuqmv._runtime.device import Facts, Gpu, Launch
from cuqmv._runtime.jit import Kernel

_MAX_SEGMENTS = 3  # Each adds its whole code to the kernel.
_REORDER_ARGUMENTS = struct.Struct("2Q2q2i")
_MOST_WINDOW = 16384  # The columns that one block reorders.
_X_ARGUMENTS = struct.Struct("128si60x")


def multiply(
    stage: Stage,
    operands: Rows,
    x: Array,
    parts: Sequence[Part],
    residual: bytes = NO_ADDEND,
    activation: int = 0,
    **changes: Any,
) -> Recording | None:
    """`changes` are to each segment's Work. Gives a recording if one launch did it all."""
    gpu, tokens = parts[0].w.gpu, x.size // x.shape[-1]
    residual_slot, launches = 1 + len(parts), arrange([part.w for part in parts])
    for segments in launches:
        works = tuple(
            work_of([parts[i].w for i in segment], x.dtype, tokens)._replace(**changes)
            for segment in segments
        )
        w, rows, scatter = parts[segments[0][0]].w, operands, NO_SCATTER
        if w.order and _plan.can_scatter(works, gpu.facts):
            works, scatter = tuple(work._replace(scatters=True) for work in works), pack_scatter(w)
        elif w.order:
            works = tuple(work._replace(reordered=True) for work in works)
            rows = _reorder(stage, operands, tokens * _plan.terms(x.dtype), w)
        plans: Sequence[_plan.Plan]
        if len(works) == 1:
            plans = [_plan.choose(works[0], gpu.facts)]
            launch = plans[0].launch
        else:
            launch, plans = _plan.choose_together(works, gpu.facts)

        arguments, holes, boxes = b"", [], []
        for segment, plan in zip(segments, plans, strict=True):
            own = [parts[i] for i in segment]
            problem = pack_problem(
                rows, tokens, x.dtype, own, residual, activation=activation, scatter=scatter
            )
            job = pack_job(gpu, plan, rows, problem)
            start = len(arguments) + job.holes[0][0]
            holes += [(start, 0), (start + RESIDUAL_AT, residual_slot)]
            for place, i in enumerate(segment):
                y_at, bias_at = part_addresses(place)
                y_slot = residual_slot + 1 + i // plan.work.joined
                holes += [(start + y_at, y_slot), (start + bias_at, 1 + i)]
            boxes += [box._replace(at=len(arguments)) for box in job.boxes]
            arguments += job.arguments
        gpu.launch(launch, arguments)
    return Recording(launch, arguments, holes, boxes) if len(launches) == 1 else None


def work_of(weights: Sequence[Tiled], dtype: DType, tokens: int) -> Work:
    """For weights that the kernels see as one format."""
    first = weights[0]
    strips = sum(count_strips(w.shape[-2:]) for w in weights)
    work = Work(first.format, dtype, tokens, strips, first.shape[-1])
    if len(first.shape) == 3:
        return work._replace(epilogue="Experts", experts=first.shape[0])
    return work


def arrange(weights: Sequence[Tiled]) -> list[list[list[int]]]:
    """Indices by launch and by segment. A launch has one order of x, and a segment one format."""
    kinds: dict[object, dict[str, list[int]]] = {}
    for index, w in enumerate(weights):
        kinds.setdefault((w.order, w.shape[-1]), {}).setdefault(w.format.cuda, []).append(index)
    launches = []
    for by_format in kinds.values():
        segments = [piece for same in by_format.values() for piece in _pieces(same, MAX_PARTS)]
        launches += _pieces(segments, _MAX_SEGMENTS)
    return launches


def _pieces(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def pack_job(gpu: Gpu, plan: _plan.Plan, x: Rows, problem: bytes) -> Recording:
    """One job's arguments. The only hole is x's, at the start of the problem."""
    if not isinstance(plan, GemmPlan):
        head = struct.pack("Q", gpu.turnstiles if plan.takes_turns else 0)
        return Recording(plan.launch, head + problem + plan.schedule, [(len(head), 0)], [])
    shape, rows = (plan.work.tokens * _plan.terms(plan.work.dtype), plan.work.k), plan.box_rows
    tensor_map = gpu.tensor_map(x.address, x.token_stride, shape, rows) if rows else b""
    packed = _X_ARGUMENTS.pack(tensor_map, 128 * rows) + problem + plan.schedule
    boxes = [Box(0, x.token_stride, shape, rows)] if rows else []
    return Recording(
        plan.launch, packed + bytes(-len(packed) % 64), [(_X_ARGUMENTS.size, 0)], boxes
    )


def _reorder(stage: Stage, x: Rows, rows: int, w: Tiled) -> Rows:
    """x in the order of the weight's stored columns."""
    gpu, pieces = stage.gpu, ceil_div(w.shape[-1], 8)
    reordered = Rows(stage.scratch(rows * pieces * 16), pieces * 16, 2)
    window = 8 * ceil_div(pieces, ceil_div(8 * pieces, _MOST_WINDOW))
    windows = ceil_div(8 * pieces, window)
    launch = Launch(
        reorder_kernel(gpu.facts), rows * windows, 512, 2 * window, _plan.overlaps(gpu.facts)
    )
    fields = x.address, reordered.address, x.token_stride, reordered.token_stride, windows, window
    gpu.launch(launch, pack_scatter(w) + _REORDER_ARGUMENTS.pack(*fields))
    return reordered


def reorder_kernel(facts: Facts) -> Kernel:
    return Kernel("product/scatter.cuh", f"reorder<{_plan.card(facts)}>")
