"""Attention's plans: the shape of a paged cache, and the launches that read it."""

from typing import NamedTuple

from cuqmv._arrays import DType, ceil_div, number
from cuqmv._plan.shared_memory import Pipeline, SharedMemory, shared_budget, sole_shared_bytes
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import constant

PADDED_HEADS = 64, 128, 256, 512
MOST_HEAD = PADDED_HEADS[-1]
INVARIANT_TOKENS = 4  # Up to so many in a call, a token's bits do not depend on how many they are.
BACK_TOKENS = 16  # A sequence with a window can go back by so many tokens.

_TILE_KEYS = constant("kTileKeys", 16)
PAGE_TOKENS = _TILE_KEYS * constant("kPageTiles", 16)
_WARP_QUERIES = constant("kWarpQueries", 16)
_PREFILL_CONSUMERS = constant("kPrefillConsumers", 8)
_SLICE_COLUMNS = 128  # See Variant in kernels_cu/attention/arguments.cuh.
_PARTIAL_BYTES = {h: constant(f"sizeof(Partial<{h}>)", 4 * (h + 8)) for h in PADDED_HEADS}
_MOST_DECODED = 16  # More tokens than this fill the GPU without splitting the context.
_MOST_SPLITS = 16  # One block adds them up, at the end.
_MOST_STAGES = 4
_CHUNK_TOKENS = 256, 1024  # A ring's chunk is as long as its window, within these bounds.


class CacheLayout(NamedTuple):
    """One layer's cache, without its memory."""

    context: int
    kv_heads: int
    head_size: int
    window: int  # A token sees so many positions, its own included. It is at most the context.
    # Without a ring, the table's owner recycles pages. A call reads only those that its tokens see.
    has_ring: bool = True

    @property
    def padded_head(self) -> int:
        return next(size for size in PADDED_HEADS if size >= self.head_size)

    @property
    def tile_bytes(self) -> int:
        return 2 * 2 * _TILE_KEYS * self.padded_head

    @property
    def head_tiles(self) -> int:
        return ceil_div(min(self.context, PAGE_TOKENS), _TILE_KEYS)

    @property
    def page_tokens(self) -> int:
        return self.head_tiles * _TILE_KEYS

    @property
    def context_pages(self) -> int:
        return ceil_div(self.context, PAGE_TOKENS)

    @property
    def ring_pages(self) -> int:
        """The pages that a sequence needs. Page p of its text is the same as page p + this."""
        if not self.has_ring:
            return self.context_pages
        kept = self.window + BACK_TOKENS + self._ring_chunk
        return min(ceil_div(kept, PAGE_TOKENS), self.context_pages)

    @property
    def is_ring(self) -> bool:
        return self.ring_pages < self.context_pages

    @property
    def chunk_tokens(self) -> int | None:
        """The most tokens that a ring takes before they must attend, as more would overwrite keys
        that they need."""
        return self._ring_chunk if self.is_ring else None

    @property
    def _ring_chunk(self) -> int:
        return min(max(self.window, _CHUNK_TOKENS[0]), _CHUNK_TOKENS[1])

    def first_seen(self, position: int) -> int:
        return max(position - self.window + 1, 0)

    def can_resume(self, oldest: int, start: int) -> bool:
        """Whether a token at `start` finds its keys, if the ring holds those from `oldest` on."""
        return self.first_seen(start) >= min(oldest, start)

    def oldest_after(self, oldest: int, start: int, end: int) -> int:
        return max(min(oldest, start), end - self.ring_pages * PAGE_TOKENS)


class AttentionWork(NamedTuple):
    cache: CacheLayout
    sequences: int
    tokens: int  # Of each sequence.
    group: int  # The heads of Q for each KV head.
    dtype: DType
    result: DType
    is_gated: bool = False
    planned_sequences: int | None = None  # See Attend.

    @property
    def cuda(self) -> str:
        types, gated = f"{number(self.dtype)}, {number(self.result)}", str(self.is_gated).lower()
        return f"Variant<{types}, {self.cache.padded_head}, {gated}>"

    @property
    def team_warps(self) -> int:
        return ceil_div(self.cache.padded_head, _SLICE_COLUMNS)

    def units(self, tokens: int, queries: int = _WARP_QUERIES) -> int:
        """The groups of so many queries that one sequence has."""
        return self.cache.kv_heads * ceil_div(tokens * self.group, queries)


class DecodePlan(NamedTuple):
    """See kernels_cu/attention/decode.cuh. Offsets are into shared memory."""

    launch: Launch
    units: int
    splits: int
    partial_bytes: int
    tiles: Pipeline
    meeting: Pipeline
    queries_at: int
    new_heads_at: int
    flag_at: int


class PrefillPlan(NamedTuple):
    writing: Launch
    launch: Launch
    tiles: Pipeline
    queries_at: int


def plan_decode(work: AttentionWork, facts: Facts) -> DecodePlan | None:
    """None if the tokens are too many for this kernel."""
    if work.tokens > _MOST_DECODED:
        return None
    # The splits decide the order of the sums, so they must not depend on a step's length.
    planned_tokens = max(work.tokens, INVARIANT_TOKENS)
    planned_sequences = work.planned_sequences or work.sequences
    splits = facts.processors // (planned_sequences * work.units(planned_tokens))
    splits, units = min(max(splits, 1), _MOST_SPLITS), work.sequences * work.units(work.tokens)
    head, warps = work.cache.padded_head, 6 if facts.shared_bytes > 128 << 10 else 4
    teams = warps // work.team_warps
    warps = teams * work.team_warps
    # On Hopper, a block leaves a matvec's block the registers that it needs.
    name = f"decode<{16 if facts.capability == 90 else 12}, {work.cuda}, {warps}, {facts.card}>"

    def with_stages(team_stages: int) -> DecodePlan:
        memory = SharedMemory(teams * (team_stages + 1))
        tiles = memory.pipeline(teams * team_stages, work.cache.tile_bytes)
        meeting = memory.pipeline(teams, 16, 16)
        places = [
            memory.take(size) for size in (_WARP_QUERIES * 2 * head, planned_tokens * 4 * head, 4)
        ]
        kernel = Kernel("attention/decode.cuh", name)
        launch = Launch(kernel, units * splits, 32 * warps, memory.size, facts.uses_pdl)
        partial_bytes = units * splits * _WARP_QUERIES * _PARTIAL_BYTES[head]
        return DecodePlan(launch, units, splits, partial_bytes, tiles, meeting, *places)

    # A team's partial results take the place of its stages, and need two of them.
    plans = [with_stages(stages) for stages in range(_MOST_STAGES, 1, -1)]
    is_one_wave, half = units * splits <= facts.processors, shared_budget(facts, 2)
    shares_sms = (facts.uses_pdl or not is_one_wave) and plans[-1].launch.shared_bytes <= half
    budget = half if shares_sms else shared_budget(facts, 1)
    plan = next((each for each in plans if each.launch.shared_bytes <= budget), None)
    if not (plan and shares_sms and is_one_wave):
        return plan
    # Every SM gets a block, so that none gets two blocks of the next kernel.
    launch = plan.launch._replace(
        blocks=facts.processors, shared_bytes=half, sole_shared_bytes=sole_shared_bytes(facts)
    )
    return plan._replace(launch=launch)


def plan_prefill(work: AttentionWork, facts: Facts) -> PrefillPlan:
    cache, pdl = work.cache, facts.uses_pdl
    write_cache, prefill = (
        Kernel("attention/prefill.cuh", f"{name}<{work.cuda}, {facts.card}>")
        for name in ("write_cache", "prefill")
    )
    head_lanes = max(cache.padded_head // 16, 8)
    writing = Launch.of_threads(write_cache, head_lanes * 2 * cache.kv_heads * work.tokens)
    writing = writing._replace(blocks=writing.blocks * work.sequences, pdl=pdl)

    queries = _PREFILL_CONSUMERS // work.team_warps * _WARP_QUERIES
    query_bytes = queries * 2 * cache.padded_head
    stage_bytes = 4 // work.team_warps * cache.tile_bytes
    room = facts.shared_bytes - query_bytes - 128  # The barriers take the last term.
    stages = min(room // stage_bytes, _MOST_STAGES)
    memory = SharedMemory(stages)
    tiles, queries_at = memory.pipeline(stages, stage_bytes), memory.take(query_bytes)
    blocks = work.sequences * work.units(work.tokens, queries)
    launch = Launch(prefill, blocks, 32 * (_PREFILL_CONSUMERS + 1), memory.size, pdl)
    return PrefillPlan(writing, launch, tiles, queries_at)


def attention_kernels(work: AttentionWork, facts: Facts) -> list[Kernel]:
    """All that calls of these types can need, whatever their sizes."""
    decode, prefill = plan_decode(work._replace(tokens=1), facts), plan_prefill(work, facts)
    assert decode, f"no card is too small for one token, but {facts} is"
    return [decode.launch.kernel, prefill.writing.kernel, prefill.launch.kernel]
