"""The steps of attention, and the twins of its structs in kernels_cu/attention/."""

from typing import Annotated

from cuqmv._arrays import number
from cuqmv._backends.gpu.arguments import NUMBER_TYPES
from cuqmv._backends.gpu.layouts import Layout, Placement
from cuqmv._backends.gpu.staging import Staging
from cuqmv._backends.gpu.steps import TURNSTILES, StepList
from cuqmv._backends.operations.attend import Attend
from cuqmv._plan.attention import (
    MOST_PARTS,
    PAGE_TOKENS,
    AttentionWork,
    DecodePlan,
    plan_decode,
    plan_prefill,
)
from cuqmv._plan.divisor import Divisor, divisor
from cuqmv._plan.shared_memory import PipelineLayout
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, twin

# A Divisor needs the product of a KV head's queries in one launch and their group below 2**31.
_MOST_QUERIES, _MOST_GROUP = 1 << 20, 1 << 10


@twin()
class PageTable(Struct):
    base: Address
    offsets: Address
    oldest: Address
    slot_pages: Int
    head_tiles: Int
    ring_tokens: Int


@twin()
class FloatVector(Struct):
    data: Address
    stride: Int
    type: Long


@twin()
class HeadArray(Struct):
    data: Address
    sequence_stride: Long
    token_stride: Long
    head_stride: Long
    stride: Int


@twin()
class HeadNorm(Struct):
    gain: FloatVector
    eps: Float
    is_applied: Int


@twin()
class Rotation(Struct):
    cos_sin: FloatVector
    position_stride: Long
    sin_offset: Long
    frequencies: Address
    magnitude: Float
    pairs: Int
    interleaved: Int


@twin()
class Attention(Struct):
    inputs: Annotated[tuple[HeadArray, ...], HeadArray * 3]
    gate: HeadArray
    norms: Annotated[tuple[HeadNorm, ...], HeadNorm * 3]
    rotation: Rotation
    sinks: FloatVector
    pages: PageTable
    starts: Address
    start_stride: Long
    seats: Address
    y: Address
    start_bytes: Int
    call_tokens: Int
    first_token: Int
    tokens: Int
    kv_heads: Int
    head: Int
    group: Divisor
    context: Int
    window: Int
    scale: Float


@twin()
class Splits(Struct):
    most: Int
    first_rounds: Divisor


@twin()
class DecodeArguments(Struct):
    attention: Attention
    turnstiles: Address
    partials: Address
    finished: Address
    tiles: PipelineLayout
    meeting: PipelineLayout
    queries_at: Int
    new_heads_at: Int
    flag_at: Int
    sequence_units: Int
    units: Int
    unit_blocks: Divisor
    splits: Splits
    slots: Int
    slot_queries: Int
    is_one_wave: Int
    is_settled: Int


@twin()
class PrefillArguments(Struct):
    attention: Attention
    tiles: PipelineLayout
    values: PipelineLayout
    queries_at: Int
    sequences: Int


def add_attention(op: Attend, placement: Placement, facts: Facts, steps: StepList) -> None:
    (sequences, tokens, heads, _), cache = op.q.shape, op.cache
    types, group = (op.q.dtype, op.results[0].dtype), heads // cache.kv_heads
    if group > _MOST_GROUP:
        raise ValueError(
            f"q has {group} heads for each KV head; on a GPU the limit is {_MOST_GROUP}"
        )
    work = AttentionWork(
        cache, sequences, tokens, group, *types, bool(op.gate), op.planned_sequences, op.is_skewed
    )
    staging = Staging(op, placement, steps)
    attention = _describe(op, group, steps)
    attention.y = staging.contiguous_result("out 0")
    if plan := plan_decode(work, facts):
        _add_decode(attention, plan, work, op.is_settled, steps)
    else:
        chunk = min(cache.chunk_tokens or tokens, _MOST_QUERIES // group)
        for first in range(0, tokens, chunk):
            attention.first_token, attention.tokens = first, min(chunk, tokens - first)
            _add_prefill(attention, work._replace(tokens=attention.tokens), facts, steps)
    staging.finish()


def _add_decode(
    attention: Attention, plan: DecodePlan, work: AttentionWork, is_settled: bool, steps: StepList
) -> None:
    shares, takes_turns = plan.shares, is_settled and plan.launch.sole_shared_bytes
    arguments = DecodeArguments(
        attention=attention,
        turnstiles=steps.address(TURNSTILES) if takes_turns else 0,
        finished=steps.scratch(8 * shares.units * shares.slots * MOST_PARTS),
        partials=steps.scratch(shares.partial_bytes(work.cache)),
        tiles=plan.tiles.layout,
        meeting=plan.meeting.layout,
        queries_at=plan.queries_at,
        new_heads_at=plan.new_heads_at,
        flag_at=plan.flag_at,
        sequence_units=shares.units // work.sequences,
        units=shares.units,
        unit_blocks=divisor(shares.unit_blocks),
        splits=Splits(shares.splits, divisor(shares.first_rounds)),
        slots=shares.slots,
        slot_queries=shares.slot_queries,
        is_one_wave=plan.is_one_wave,
        is_settled=is_settled,
    )
    steps.add(plan.launch, arguments)


def _add_prefill(attention: Attention, work: AttentionWork, facts: Facts, steps: StepList) -> None:
    plan = plan_prefill(work, facts)
    arguments = PrefillArguments(
        attention, plan.tiles.layout, plan.values.layout, plan.queries_at, work.sequences
    )
    if attention.inputs[1].data:
        steps.add(plan.writing, arguments)
    steps.add(plan.launch, arguments)


def _describe(op: Attend, group: int, steps: StepList) -> Attention:
    layouts: dict[str, Layout] = op.inputs

    def address(slot: str) -> int:
        return steps.address(slot) if layouts[slot] else 0

    def short_stride(slot: str, axis: int) -> int:
        stride = layouts[slot].strides[axis]
        if (span := abs(stride) * (layouts[slot].shape[axis] - 1)) >= 1 << 31:
            raise ValueError(f"axis {axis} of {slot} spans {span} bytes; it must be under 2**31")
        return stride

    def heads(slot: str) -> HeadArray:
        if not (layout := layouts[slot]):
            return HeadArray()
        return HeadArray(address(slot), *layout.strides[:3], short_stride(slot, 3))

    def floats(slot: str, axis: int = 0) -> FloatVector:
        if not (layout := layouts[slot]):
            return FloatVector()
        type = NUMBER_TYPES[str(number(layout.dtype))]
        return FloatVector(data=address(slot), stride=short_stride(slot, axis), type=type)

    rotation = Rotation(magnitude=op.magnitude, interleaved=op.interleaved)
    if op.frequencies:
        rotation.frequencies, rotation.pairs = address("frequencies"), op.frequencies.size
    elif op.cos_sin:
        rotation.cos_sin, rotation.pairs = floats("cos_sin", axis=1), op.cos_sin.shape[1]
        rotation.position_stride, _, rotation.sin_offset = op.cos_sin.strides
    cache, tokens = op.cache, op.q.shape[1]
    pages = PageTable(
        base=steps.address("state 0"),
        offsets=steps.address("state 1"),
        oldest=steps.address("state 2") if op.state[2] else 0,
        slot_pages=cache.context_pages,
        head_tiles=cache.head_tiles,
        ring_tokens=cache.ring_pages * PAGE_TOKENS,
    )
    return Attention(
        inputs=(heads("q"), heads("k"), heads("v")),
        gate=heads("gate"),
        norms=(
            HeadNorm(floats("q_gain"), op.q_eps, bool(op.q_gain)),
            HeadNorm(floats("k_gain"), op.k_eps, bool(op.k_gain)),
            HeadNorm(FloatVector(), op.v_eps or 0, op.v_eps is not None),
        ),
        rotation=rotation,
        sinks=floats("sinks"),
        pages=pages,
        starts=address("starts"),
        start_stride=op.starts.strides[0],
        start_bytes=op.starts.dtype.itemsize,
        seats=address("seats"),
        call_tokens=tokens,
        tokens=tokens,
        kv_heads=cache.kv_heads,
        group=divisor(group),
        head=cache.head_size,
        context=cache.context,
        window=cache.window,
        scale=op.scale,
    )
