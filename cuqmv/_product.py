"""Products on a GPU: stage what is awkward, plan, and launch. The twin of _numpy_path.py."""

import struct
from collections.abc import Sequence
from typing import Any

from cuqmv import _plan
from cuqmv._activations import ACTIVATIONS
from cuqmv._arrays import FLOAT32, Array, DType, ceil_div, number
from cuqmv._devices import Facts, Gpu, Launch
from cuqmv._plan import Work
from cuqmv._plan.gemm import GemmPlan
from cuqmv._problem import (
    MAX_PARTS,
    NO_ADDEND,
    NO_SCATTER,
    RESIDUAL_AT,
    ROUTES,
    Part,
    pack_addend,
    pack_problem,
    pack_scatter,
    part_addresses,
)
from cuqmv._replay import Box, Recording
from cuqmv._rows import Rows, Stage, staging_kernels
from cuqmv._source import Kernel
from cuqmv._tiled import Tiled, count_strips, dequantize_kernel

GROUP_BY_EXPERT = Kernel("routes.cuh", "group_by_expert")

_MAX_SEGMENTS = 3  # Each adds its whole code to the kernel.
_GATE_ARGUMENTS = struct.Struct("3Q3q2i")
_REORDER_ARGUMENTS = struct.Struct("2Q2q2i")
_MOST_WINDOW = 16384
_BATCH_BYTES = 12
_X_ARGUMENTS = struct.Struct("128si60x")


def gate_kernel(dtype: DType) -> Kernel:
    return Kernel("activations.cuh", f"gate<{number(dtype)}>")


def reorder_kernel(facts: Facts) -> Kernel:
    return Kernel("scatter.cuh", f"reorder<{_plan.card(facts)}>")


def linear(
    x: Array,
    weights: Sequence[Tiled],
    biases: Sequence[Array | None],
    residual: Array | None,
    outs: Sequence[Array],
    are_new: bool,
) -> Recording | None:
    """Gives a recording if the call was a single launch."""
    with Stage(weights[0].gpu) as stage:
        operands = stage.operands(x, padded=any(w.order for w in weights))
        packed = [_addend(stage, bias) for bias in biases]
        added = _addend(stage, residual, outs[0])
        results = [stage.result(out, are_new) for out in outs]
        recording = _multiply(stage, operands, x, list(map(Part, weights, results, packed)), added)
        return None if stage.used_scratch else recording


def glu(
    x: Array,
    weights: Sequence[Tiled],
    biases: Sequence[Array | None],
    activation: str,
    out: Array,
    is_new: bool,
) -> Recording | None:
    gate, up = weights
    gpu, n, which = gate.gpu, gate.shape[0], list(ACTIVATIONS).index(activation)
    tokens = x.size // x.shape[-1]
    with Stage(gpu) as stage:
        operands = stage.operands(x, padded=any(w.order for w in weights))
        packed = [_addend(stage, bias) for bias in biases]
        y = stage.result(out, is_new)
        if _arrange([gate, up]) == [[[0, 1]]]:
            parts = list(map(Part, weights, (y, y), packed))
            recording = _multiply(stage, operands, x, parts, activation=which, epilogue="Glu")
            return None if stage.used_scratch else recording
        # A block multiplies only one format, so these sums have to meet in memory.
        sums = [Rows(stage.scratch(4 * out.size), 4 * n, 4) for _ in weights]
        _multiply(stage, operands, x, list(map(Part, weights, sums, packed)), result=FLOAT32)
        arguments = _GATE_ARGUMENTS.pack(sums[0].address, sums[1].address, *y, tokens, n, which)
        gpu.launch_threads(gate_kernel(x.dtype), out.size, arguments)
        return None


def gather_linear(x: Array, w: Tiled, ids: Array, out: Array, is_new: bool) -> None:
    gpu, experts, rows = w.gpu, w.shape[0], ids.size
    plan = _plan.choose(_work([w], x.dtype, rows), gpu.facts)
    with Stage(gpu) as stage:
        operands = stage.operands(x)
        stage.reads(ids)
        y = stage.result(out, is_new)
        order = batches = 0
        if isinstance(plan, GemmPlan):
            order = stage.scratch(4 * rows + _BATCH_BYTES * plan.tiles[1])
            batches = order + 4 * rows
        routes = ROUTES.pack(
            *(gpu.address(ids), *ids.strides, order, batches),
            *(ids.shape[1], ids.itemsize, experts, ids.shape[1] if x.ndim == 2 else 1),
        )
        if isinstance(plan, GemmPlan):
            counts = struct.pack("3i", rows, plan.tile_tokens, plan.tiles[1])
            gpu.launch(Launch(GROUP_BY_EXPERT, 1, 1024, 4 * (experts + 1)), routes + counts)
        problem = pack_problem(operands, rows, x.dtype, [Part(w, y)], routes=routes)
        gpu.launch(plan.launch, _segment(gpu, plan, operands, problem).arguments)


def warm_up(weights: Sequence[Tiled], dtype: DType, tokens: int) -> None:
    """For the parts of one weight. One may be a table for take, and two a gate and an up."""
    gpu, kernels = weights[0].gpu, staging_kernels(dtype)
    if len(weights) == 1 and len(weights[0].shape) == 2:
        kernels.append(dequantize_kernel(weights[0].format, dtype))
    if any(w.order for w in weights):
        kernels.append(reorder_kernel(gpu.facts))
    launches = [
        [_work([weights[i] for i in segment], dtype, tokens) for segment in launch]
        for launch in _arrange(weights)
    ]
    if len(weights[0].shape) == 3:
        kernels.append(GROUP_BY_EXPERT)
        launches = [[launches[0][0]._replace(tokens=tokens * weights[0].shape[0])]]
    elif len(weights) == 2 and weights[0].shape[0] == weights[1].shape[0]:
        if _arrange(weights) == [[[0, 1]]]:
            launches.append([launches[0][0]._replace(epilogue="Glu")])
        else:
            kernels.append(gate_kernel(dtype))
            launches += [[work._replace(result=FLOAT32) for work in works] for works in launches]
    for kernel in kernels + [k for works in launches for k in _plan.kernels(works, gpu.facts)]:
        gpu.compile(kernel)


def _segment(gpu: Gpu, plan: _plan.Plan, x: Rows, problem: bytes) -> Recording:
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


def _addend(stage: Stage, array: Array | None, out: Array | None = None) -> bytes:
    return NO_ADDEND if array is None else pack_addend(stage.addend(array, out), array.dtype)


def _work(weights: Sequence[Tiled], dtype: DType, tokens: int) -> Work:
    """For weights that the kernels see as one format."""
    first = weights[0]
    strips = sum(count_strips(w.shape[-2:]) for w in weights)
    work = Work(first.format, dtype, tokens, strips, first.shape[-1])
    if len(first.shape) == 3:
        return work._replace(epilogue="Experts", experts=first.shape[0])
    return work


def _arrange(weights: Sequence[Tiled]) -> list[list[list[int]]]:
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


def _multiply(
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
    residual_slot, launches = 1 + len(parts), _arrange([part.w for part in parts])
    for segments in launches:
        works = tuple(
            _work([parts[i].w for i in segment], x.dtype, tokens)._replace(**changes)
            for segment in segments
        )
        w, rows, scatter = parts[segments[0][0]].w, operands, NO_SCATTER
        if w.order and _plan.can_scatter(works, gpu.facts):
            works, scatter = tuple(work._replace(scatters=True) for work in works), pack_scatter(w)
        elif w.order:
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
            job = _segment(gpu, plan, rows, problem)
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
