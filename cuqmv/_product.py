"""Products on a GPU: stage what is awkward, plan, and launch. The twin of _numpy_path.py."""

import struct
from collections.abc import Sequence

from cuqmv import _plan
from cuqmv._activations import ACTIVATIONS
from cuqmv._arrays import FLOAT32, NUMBERS, Array, DType
from cuqmv._devices import Gpu, Launch
from cuqmv._plan import Work
from cuqmv._plan.gemm import GemmPlan
from cuqmv._problem import MAX_PARTS, NO_ADDEND, ROUTES, Part, pack_addend, pack_problem
from cuqmv._rows import Rows, Stage, staging_kernels
from cuqmv._source import Kernel
from cuqmv._tiled import Tiled, count_strips

GROUP_BY_EXPERT = Kernel("routes.cuh", "group_by_expert")

_MAX_SEGMENTS = 3  # Each adds its whole code to the kernel.
_GATE_ARGUMENTS = struct.Struct("3Q3q2i")
_BATCH_BYTES = 12


def gate_kernel(dtype: DType) -> Kernel:
    return Kernel("activations.cuh", f"gate<{NUMBERS[dtype]}>")


def linear(
    x: Array,
    weights: Sequence[Tiled],
    biases: Sequence[Array | None],
    residual: Array | None,
    outs: Sequence[Array],
    are_new: bool,
) -> None:
    with Stage(weights[0].gpu) as stage:
        operands = stage.operands(x)
        packed = [_addend(stage, bias) for bias in biases]
        added = _addend(stage, residual, outs[0])
        results = [stage.result(out, are_new) for out in outs]
        _multiply(operands, x, list(map(Part, weights, results, packed)), added)


def glu(
    x: Array,
    weights: Sequence[Tiled],
    biases: Sequence[Array | None],
    activation: str,
    out: Array,
    is_new: bool,
) -> None:
    gate, up = weights
    gpu, (n, k), number = gate.gpu, gate.shape, list(ACTIVATIONS).index(activation)
    tokens = x.size // k
    with Stage(gpu) as stage:
        operands = stage.operands(x)
        packed = [_addend(stage, bias) for bias in biases]
        y = stage.result(out, is_new)
        if gate.format.cuda == up.format.cuda:
            plan = _plan.choose(_work(weights, x.dtype, tokens)._replace(epilogue="Glu"), gpu.facts)
            parts = list(map(Part, weights, (y, y), packed))
            problem = pack_problem(operands, tokens, x.dtype, parts, activation=number)
            gpu.launch(plan.launch, _arguments(gpu, plan, operands, problem))
            return
        # A block multiplies only one format, so these sums have to meet in memory.
        sums = [Rows(stage.scratch(4 * out.size), 4 * n, 4) for _ in weights]
        _multiply(operands, x, list(map(Part, weights, sums, packed)), result=FLOAT32)
        arguments = _GATE_ARGUMENTS.pack(sums[0].address, sums[1].address, *y, tokens, n, number)
        gpu.launch_threads(gate_kernel(x.dtype), out.size, arguments)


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
        gpu.launch(plan.launch, _arguments(gpu, plan, operands, problem))


def warm_up(weights: Sequence[Tiled], dtype: DType, tokens: int) -> None:
    """For the parts of one weight. Two of the same shape may also be a gate and an up."""
    gpu, kernels = weights[0].gpu, staging_kernels(dtype)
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


def _arguments(gpu: Gpu, plan: _plan.Plan, x: Rows, problem: bytes) -> bytes:
    if not isinstance(plan, GemmPlan):
        return problem + plan.schedule
    shape, rows = (plan.work.tokens * _plan.terms(plan.work.dtype), plan.work.k), plan.box_rows
    tensor_map = gpu.tensor_map(x.address, x.token_stride, shape, rows) if rows else b""
    packed = struct.pack("128si60x", tensor_map, 128 * rows) + problem + plan.schedule
    return packed + bytes(-len(packed) % 64)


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
    result: DType | None = None,
) -> None:
    gpu, tokens = parts[0].w.gpu, x.size // x.shape[-1]
    for indices in _arrange([part.w for part in parts]):
        segments = [[parts[i] for i in segment] for segment in indices]
        works = tuple(
            _work([p.w for p in s], x.dtype, tokens)._replace(result=result) for s in segments
        )
        plans: Sequence[_plan.Plan]
        if len(works) == 1:
            plans = [_plan.choose(works[0], gpu.facts)]
            launch = plans[0].launch
        else:
            launch, plans = _plan.choose_together(works, gpu.facts)
        arguments = (
            _arguments(
                gpu, plan, operands, pack_problem(operands, tokens, x.dtype, segment, residual)
            )
            for segment, plan in zip(segments, plans, strict=True)
        )
        gpu.launch(launch, b"".join(arguments))
