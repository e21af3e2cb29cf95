"""Products on a GPU: stage what is awkward, plan, and launch. The twin of _numpy_path.py."""

import struct
from collections.abc import Sequence
from typing import Any

from cuqmv import _plan
from cuqmv._activations import ACTIVATIONS
from cuqmv._arrays import FLOAT32, Array, DType, number
from cuqmv._devices import Gpu, Launch
from cuqmv._plan import Work
from cuqmv._plan.gemm import GemmPlan
from cuqmv._problem import (
    MAX_PARTS,
    NO_ADDEND,
    RESIDUAL_AT,
    ROUTES,
    Part,
    pack_addend,
    pack_problem,
    part_addresses,
)
from cuqmv._replay import Box, Recording
from cuqmv._rows import Rows, Stage, staging_kernels
from cuqmv._source import Kernel
from cuqmv._tiled import Tiled, count_strips, dequantize_kernel

GROUP_BY_EXPERT = Kernel("routes.cuh", "group_by_expert")

_MAX_SEGMENTS = 3  # Each adds its whole code to the kernel.
_GATE_ARGUMENTS = struct.Struct("3Q3q2i")
_BATCH_BYTES = 12
_X_ARGUMENTS = struct.Struct("128si60x")


def gate_kernel(dtype: DType) -> Kernel:
    return Kernel("activations.cuh", f"gate<{number(dtype)}>")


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
        operands = stage.operands(x)
        packed = [_addend(stage, bias) for bias in biases]
        added = _addend(stage, residual, outs[0])
        results = [stage.result(out, are_new) for out in outs]
        recording = _multiply(operands, x, list(map(Part, weights, results, packed)), added)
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
    gpu, (n, k), which = gate.gpu, gate.shape, list(ACTIVATIONS).index(activation)
    tokens = x.size // k
    with Stage(gpu) as stage:
        operands = stage.operands(x)
        packed = [_addend(stage, bias) for bias in biases]
        y = stage.result(out, is_new)
        if gate.format.cuda == up.format.cuda:
            parts = list(map(Part, weights, (y, y), packed))
            recording = _multiply(operands, x, parts, activation=which, epilogue="Glu")
            return None if stage.used_scratch else recording
        # A block multiplies only one format, so these sums have to meet in memory.
        sums = [Rows(stage.scratch(4 * out.size), 4 * n, 4) for _ in weights]
        _multiply(operands, x, list(map(Part, weights, sums, packed)), result=FLOAT32)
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
    launches = [
        [_work([weights[i] for i in segment], dtype, tokens) for segment in launch]
        for launch in _arrange(weights)
    ]
    if len(weights[0].shape) == 3:
        kernels.append(GROUP_BY_EXPERT)
        launches = [[launches[0][0]._replace(tokens=tokens * weights[0].shape[0])]]
    elif len(weights) == 2 and weights[0].shape == weights[1].shape:
        (works,) = launches
        if len(works) == 1:
            launches.append([works[0]._replace(epilogue="Glu")])
        else:
            kernels.append(gate_kernel(dtype))
            launches.append([work._replace(result=FLOAT32) for work in works])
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
    """Indices by launch and by segment. A segment's parts have one format."""
    by_format: dict[str, list[int]] = {}
    for index, w in enumerate(weights):
        by_format.setdefault(w.format.cuda, []).append(index)
    segments = [
        same[i : i + MAX_PARTS]
        for same in by_format.values()
        for i in range(0, len(same), MAX_PARTS)
    ]
    return [segments[i : i + _MAX_SEGMENTS] for i in range(0, len(segments), _MAX_SEGMENTS)]


def _multiply(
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
        plans: Sequence[_plan.Plan]
        if len(works) == 1:
            plans = [_plan.choose(works[0], gpu.facts)]
            launch = plans[0].launch
        else:
            launch, plans = _plan.choose_together(works, gpu.facts)

        arguments, holes, boxes = b"", [], []
        for segment, plan in zip(segments, plans, strict=True):
            own = [parts[i] for i in segment]
            problem = pack_problem(operands, tokens, x.dtype, own, residual, activation=activation)
            job = _segment(gpu, plan, operands, problem)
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
