"""Attention on a GPU: the launches of kernels_cu/model/decode.cuh and prefill.cuh."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cuqmv._arrays import Shape, ceil_div
from cuqmv._backends.gpu.program import Ready
from cuqmv._models.attention import STEP_TOKENS, Attend, Heads
from cuqmv._plan.shared_memory import (
    PipelineLayout,
    SharedMemory,
    shared_budget,
    sole_shared_bytes,
)
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Float, Int, Struct, constant, twin

_TILE_KEYS = constant("kTileKeys", 16)
_WARP_QUERIES = constant("kWarpQueries", 16)
_PREFILL_CONSUMERS = constant("kPrefillConsumers", 8)
_STAGE_TILES = constant("kStageTiles", 4)
_PARTIAL_BYTES = {head: constant(f"sizeof(Partial<{head}>)", 4 * (head + 8)) for head in (64, 128)}
_MOST_SPLITS = 16  # One block adds them up, at the end.
_MOST_STAGES = 4


@twin()
class Attention(Struct):
    qkv: Address
    q_gain: Address
    k_gain: Address
    turns: Address
    start: Address
    cache: Address
    y: Address
    tokens: Int
    kv_heads: Int
    group: Int
    head: Int
    cache_tiles: Int
    window: Int
    interleaved: Int
    eps: Float


@twin()
class DecodeArguments(Struct):
    attention: Attention
    turnstiles: Address
    partials: Address
    finished: Address
    tiles: PipelineLayout
    queries_at: Int
    new_heads_at: Int
    flag_at: Int
    units: Int
    splits: Int


@twin()
class PrefillArguments(Struct):
    attention: Attention
    tiles: PipelineLayout
    queries_at: Int


class Kernels(NamedTuple):
    decode: Kernel
    write_cache: Kernel
    prefill: Kernel


def kernels(head: int, facts: Facts) -> Kernels:
    """For a padded head. On Hopper, decode leaves a matvec's block the registers that it needs."""
    most_warps, card = 16 if facts.capability == 90 else 12, facts.card
    return Kernels(
        Kernel("model/decode.cuh", f"decode<{most_warps}, {head}, {_decode_warps(facts)}, {card}>"),
        Kernel("model/prefill.cuh", f"write_cache<{head}, {card}>"),
        Kernel("model/prefill.cuh", f"prefill<{head}, {card}>"),
    )


def cache_shape(heads: Heads, context: int) -> Shape:
    """Of one layer's, in bytes."""
    return heads.kv_heads, ceil_div(context, _TILE_KEYS), _tile_bytes(_padded(heads))


def attention_launches(call: Attend, gpu: Gpu, scratch: Callable[[int], int]) -> Iterator[Ready]:
    q_gain, k_gain = map(gpu.address, call.gains) if call.gains else (0, 0)
    attention = Attention(
        qkv=gpu.address(call.qkv),
        q_gain=q_gain,
        k_gain=k_gain,
        turns=gpu.address(call.turns),
        start=gpu.address(call.start),
        cache=gpu.address(call.cache),
        y=gpu.address(call.y),
        tokens=len(call.qkv),
        kv_heads=call.heads.kv_heads,
        group=call.heads.group,
        head=call.heads.size,
        cache_tiles=call.cache.shape[1],
        window=call.window,
        interleaved=call.heads.interleaved,
        eps=call.eps,
    )
    if attention.tokens <= STEP_TOKENS:
        yield _decode(attention, call.heads, gpu, scratch, gpu.address(call.counters))
    else:
        yield from _prefill(attention, _padded(call.heads), gpu.facts)


def _decode(
    attention: Attention, heads: Heads, gpu: Gpu, scratch: Callable[[int], int], counters: int
) -> Ready:
    facts = gpu.facts
    head, warps = _padded(heads), _decode_warps(facts)
    units, most_units = (
        heads.kv_heads * ceil_div(tokens * heads.group, _WARP_QUERIES)
        for tokens in (attention.tokens, STEP_TOKENS)
    )
    # It decides the order of the sums, so it must not depend on the number of tokens.
    splits = min(max(facts.processors // most_units, 1), _MOST_SPLITS)

    def layout(own_stages: int) -> tuple[DecodeArguments, int]:
        memory = SharedMemory(warps * own_stages)
        arguments = DecodeArguments(
            attention=attention,
            partials=scratch(units * splits * _WARP_QUERIES * _PARTIAL_BYTES[head]),
            finished=counters,
            tiles=memory.pipeline(warps * own_stages, _tile_bytes(head)).layout,
            queries_at=memory.take(_WARP_QUERIES * 2 * head),
            new_heads_at=memory.take(STEP_TOKENS * 4 * head),
            flag_at=memory.take(4),
            units=units,
            splits=splits,
        )
        return arguments, memory.size

    # A warp's partial results take the place of its stages, and need two.
    layouts = [layout(stages) for stages in range(_MOST_STAGES, 1, -1)]
    shares_sms = facts.uses_pdl and layouts[-1][1] <= shared_budget(facts, 2)
    budget = shared_budget(facts, 2 if shares_sms else 1)
    arguments, size = next(each for each in layouts if each[1] <= budget)
    launch = Launch(kernels(head, facts).decode, units * splits, 32 * warps, size, facts.uses_pdl)
    if shares_sms:  # It then stands on every SM as a matvec does, so that the next cannot pile up.
        arguments.turnstiles = gpu.turnstiles
        launch = launch._replace(
            blocks=max(launch.blocks, facts.processors),
            shared_bytes=budget,
            sole_shared_bytes=sole_shared_bytes(facts),
        )
    return Ready(launch, arguments)


def _prefill(attention: Attention, head: int, facts: Facts) -> Iterator[Ready]:
    _, write_cache, prefill = kernels(head, facts)
    launch = Launch.of_threads(write_cache, 8 * 2 * attention.kv_heads * attention.tokens)
    yield Ready(launch._replace(pdl=facts.uses_pdl), attention)

    queries, stage_bytes = _PREFILL_CONSUMERS * _WARP_QUERIES, _STAGE_TILES * _tile_bytes(head)
    room = facts.shared_bytes - queries * 2 * head - 128  # The barriers take the last term.
    stages = min(room // stage_bytes, _MOST_STAGES)
    memory = SharedMemory(stages)
    arguments = PrefillArguments(
        attention=attention,
        tiles=memory.pipeline(stages, stage_bytes).layout,
        queries_at=memory.take(queries * 2 * head),
    )
    blocks = attention.kv_heads * ceil_div(attention.tokens * attention.group, queries)
    threads = 32 * (_PREFILL_CONSUMERS + 1)
    yield Ready(Launch(prefill, blocks, threads, memory.size, facts.uses_pdl), arguments)


def _padded(heads: Heads) -> int:
    return 64 if heads.size <= 64 else 128


def _tile_bytes(head: int) -> int:
    return 2 * 2 * _TILE_KEYS * head


def _decode_warps(facts: Facts) -> int:
    return 6 if facts.shared_bytes > 128 << 10 else 4
