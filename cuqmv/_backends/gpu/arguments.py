"""The ctypes twins of the structs that kernels take. The C++ side explains their members."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

from cuqmv._backends.operations.activations import GATES
from cuqmv._plan.chosen import ChosenSchedule
from cuqmv._plan.divisor import Divisor
from cuqmv._plan.gemm import GemmSchedule
from cuqmv._plan.grouped import GroupedSchedule
from cuqmv._plan.matvec import MatvecSchedule
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, constant, make_struct, twin

MAX_PARTS = constant("kMaxParts", 4)
MAX_AXES = constant("Strided::kMaxAxes", 31)
BATCH_BYTES = constant("sizeof(Batch)", 12)
TERM_BYTES = constant("sizeof(Term)", 12)
COMBINED_CHANNELS = constant("kCombinedChannels", 8)
POST_BYTES = constant("sizeof(Post)", 16)
MOST_ROUTER_WARPS = constant("kMostRouterWarps", 4)
# A warp's shared memory, by the number of experts that each of its lanes has registers for.
CHOOSER_BYTES = {n: constant(f"sizeof(ChooserMemory<{32 * n}>)", 512 * n + 32) for n in (4, 8, 32)}
LOGIT_TOKENS = constant("kLogitTokens", 32)
LOGIT_WARPS, LOGIT_ROWS = constant("kLogitWarps", 8), constant("kLogitRows", 32)

NUMBER_TYPES = {
    name: constant(f"NumberType::k{name}", value)
    for value, name in enumerate(["Absent", "F16", "BF16", "F32"])
}
ACTIVATION_NUMBERS = {
    name: constant(f"Activation::k{name.title().replace('_', '')}", value)
    for value, name in enumerate(GATES)
}

# ---- kernels_cu/product/


@twin()
class Addend(Struct):
    data: Address
    token_stride: Long
    channel_stride: Long
    type: Long


@twin()
class Part(Struct):
    tiles: Address
    channels: Int
    first_strip: Int
    gain: Address
    y: Address
    token_stride: Long
    channel_stride: Long
    bias: Addend


@twin()
class Routes(Struct):
    ids: Address
    token_stride: Long
    choice_stride: Long
    order: Address
    batches: Address
    batch_count: Address
    choices: Int
    id_bytes: Int
    experts: Int
    rows_per_token: Int
    drops: Int
    are_settled: Int


@twin()
class Scatter(Struct):
    positions: Address
    k: Int


@twin()
class Norm(Struct):
    gain: Address
    gain_type: Long
    k: Int
    eps: Float
    is_settled: Int
    factors: Address


@twin()
class Problem(Struct):
    x: Address
    x_stride: Long
    tokens: Int
    k: Int
    parts: Annotated[tuple[Part, ...], Part * MAX_PARTS]
    residual: Addend
    routes: Routes
    scatter: Scatter
    norm: Norm
    activation: Int


# ---- kernels_cu/matvec/ and gemm/


@twin()
class MatvecArguments(Struct):
    turnstiles: Address
    problem: Problem
    schedule: MatvecSchedule


@twin()
class ChosenArguments(Struct):
    turnstiles: Address
    problem: Problem
    expert_weights: Addend
    schedule: ChosenSchedule


@twin()
class GroupedArguments(Struct):
    problem: Problem
    schedule: GroupedSchedule


@twin(alignment=64)
class XArguments(Struct):
    map: Annotated[Any, ctypes.c_uint64 * 16]
    box_bytes: Int


@twin()
class PartialSums(Struct):
    data: Address
    sources: Int
    token_tiles: Int
    strips: Int
    strip_pieces: Int


@twin()
class HandedSums(Struct):
    flags: Address
    data: Address


@twin(alignment=64)
class GemmArguments(Struct):
    x_source: XArguments
    problem: Problem
    schedule: GemmSchedule
    partial: PartialSums
    handed: HandedSums


@twin()
class AddingArguments(Struct):
    problem: Problem
    partial: PartialSums
    tile_tokens: Int


def segments(jobs: Sequence[Struct]) -> Struct:
    """The twin of Segments, which holds the arguments of its jobs one after another."""
    kind: Any = type(jobs[0]) * len(jobs)
    return _holder_of(kind)(tuple(jobs))


@cache
def _holder_of(jobs: Any) -> type[Struct]:
    return make_struct("Segments", [("jobs", jobs)])


# ---- kernels_cu/experts/


@twin()
class GroupArguments(Struct):
    routes: Routes
    positions: Address
    slice_counts: Address
    rows: Int
    slice_rows: Int
    batch_tokens: Int


@twin()
class CombineArguments(Struct):
    routes: Routes
    positions: Address
    rows: Address
    row_stride: Long
    weights: Addend
    bias: Addend
    residual: Addend
    y: Address
    token_stride: Long
    channel_stride: Long
    channels: Int
    token_blocks: Int


@twin()
class RouteResult(Struct):
    data: Address
    token_stride: Long
    choice_stride: Long


@twin()
class RouteArguments(Struct):
    x: Address
    router: Address
    x_stride: Long
    router_stride: Long
    norm: Norm
    bias: Addend
    corrections: Addend
    scales: Addend
    logits: Address
    ids: RouteResult
    weights: RouteResult
    tokens: Int
    experts: Int
    rows: Int
    choices: Int
    first_shared: Int
    shared: Int
    group_size: Divisor
    groups: Int
    top_groups: Int
    tile_blocks: Int
    is_sigmoid: Int
    normalizes: Int
    scale: Float


# ---- kernels_cu/utility/


@twin()
class Axis(Struct):
    size: Long
    stride: Long


@twin()
class Strided(Struct):
    start: Address
    count: Long
    axes: Annotated[tuple[Axis, ...], Axis * MAX_AXES]


@twin()
class StagingArguments(Struct):
    array: Strided
    rows: Address
    row_stride: Long
    element_stride: Long
    first: Long
    tokens: Long
    length: Long
    to_array: Long


@twin()
class ReorderArguments(Struct):
    scatter: Scatter
    x: Address
    reordered: Address
    x_stride: Long
    reordered_stride: Long
    windows: Int
    window: Int


@twin()
class NormalizeArguments(Struct):
    norm: Norm
    x: Address
    normed: Address
    x_stride: Long
    normed_stride: Long


@twin()
class GateArguments(Struct):
    gate: Address
    up: Address
    y: Address
    token_stride: Long
    channel_stride: Long
    tokens: Long
    channels: Int
    activation: Int


@twin()
class DequantizeArguments(Struct):
    ids: Strided
    tiles: Address
    sources: Address
    dense: Address
    rows: Long
    channels: Int
    k: Int
    dense_k: Int
    id_bytes: Int


@twin()
class RepackArguments(Struct):
    plain: Address
    tiled: Address
    table: Address
    strips: Long
    matrix_bytes: Long
    row_bytes: Long
    channels: Int
    k_tiles: Int
    tile_stride: Int
    tile_words: Int
    span: Int
