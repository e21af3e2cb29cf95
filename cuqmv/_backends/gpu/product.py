"""Products on a GPU: stage what is awkward, and launch. The twin of _numpy_path.py."""

import struct
from collections.abc import Sequence

from cuqmv import _plan
from cuqmv._arrays import FLOAT32, Array, DType, number
from cuqmv._backends.activations import ACTIVATIONS
from cuqmv._backends.gpu.arguments import (
    NO_ADDEND,
    ROUTES,
    Part,
    pack_addend,
    pack_problem,
)
from cuqmv._backends.gpu.launching import arrange, multiply, pack_job, reorder_kernel, work_of
from cuqmv._backends.gpu.replay import Recording
from cuqmv._backends.gpu.staging import Rows, Stage, staging_kernels
from cuqmv._backends.gpu.tiled import Tiled, dequantize_kernel
from cuqmv._plan.gemm import GemmPlan
from cuqmv._runtime.device import Launch
from cuqmv._runtime.jit import Kernel

GROUP_BY_EXPERT = Kernel("product/routes.cuh", "group_by_expert")

_GATE_ARGUMENTS = struct.Struct("3Q3q2i")
_BATCH_BYTES = 12


def gate_kernel(dtype: DType) -> Kernel:
    return Kernel("product/activations.cuh", f"gate<{number(dtype)}>")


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
        recording = multiply(stage, operands, x, list(map(Part, weights, results, packed)), added)
        return None if stage.used_scratch else recording


def glu(
    x: Array,
    weights: Sequence[Tiled],
    biases: Sequence[Array | None],
    activation: str,
    out: Array,
    is_new: bool,
) -> Recording | None:
    gpu, n, which = weights[0].gpu, weights[0].shape[0], list(ACTIVATIONS).index(activation)
    tokens = x.size // x.shape[-1]
    with Stage(gpu) as stage:
        operands = stage.operands(x, padded=any(w.order for w in weights))
        packed = [_addend(stage, bias) for bias in biases]
        y = stage.result(out, is_new)
        if _share_a_segment(weights):
            parts = list(map(Part, weights, (y, y), packed))
            recording = multiply(stage, operands, x, parts, activation=which, epilogue="Glu")
            return None if stage.used_scratch else recording
        # A block multiplies only one format and order, so these sums have to meet in memory.
        sums = [Rows(stage.scratch(4 * out.size), 4 * n, 4) for _ in weights]
        multiply(stage, operands, x, list(map(Part, weights, sums, packed)), result=FLOAT32)
        arguments = _GATE_ARGUMENTS.pack(sums[0].address, sums[1].address, *y, tokens, n, which)
        gpu.launch_threads(gate_kernel(x.dtype), out.size, arguments)
        return None


def gather_linear(x: Array, w: Tiled, ids: Array, out: Array, is_new: bool) -> None:
    gpu, experts, rows = w.gpu, w.shape[0], ids.size
    plan = _plan.choose(work_of([w], x.dtype, rows), gpu.facts)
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
        gpu.launch(plan.launch, pack_job(gpu, plan, operands, problem).arguments)


def warm_up(weights: Sequence[Tiled], dtype: DType, tokens: int) -> None:
    """For the parts of one weight. One may be a table for take, and two a gate and an up."""
    gpu, kernels = weights[0].gpu, staging_kernels(dtype)
    if len(weights) == 1 and len(weights[0].shape) == 2:
        kernels.append(dequantize_kernel(weights[0].format, dtype))
    if any(w.order for w in weights):
        kernels.append(reorder_kernel(gpu.facts))
    launches = [
        [work_of([weights[i] for i in segment], dtype, tokens) for segment in launch]
        for launch in arrange(weights)
    ]
    if len(weights[0].shape) == 3:
        kernels.append(GROUP_BY_EXPERT)
        launches = [[launches[0][0]._replace(tokens=tokens * weights[0].shape[0])]]
    elif len(weights) == 2 and weights[0].shape[0] == weights[1].shape[0]:
        if _share_a_segment(weights):
            launches.append([launches[0][0]._replace(epilogue="Glu")])
        else:
            kernels.append(gate_kernel(dtype))
            launches += [[work._replace(result=FLOAT32) for work in works] for works in launches]
    for kernel in kernels + [k for works in launches for k in _plan.kernels(works, gpu.facts)]:
        gpu.compile(kernel)


def _share_a_segment(pair: Sequence[Tiled]) -> bool:
    return arrange(pair) == [[[0, 1]]]


def _addend(stage: Stage, array: Array | None, out: Array | None = None) -> bytes:
    return NO_ADDEND if array is None else pack_addend(stage.addend(array, out), array.dtype)
