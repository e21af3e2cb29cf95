"""Attention's plans: the shape of a paged cache, and the launches that read it."""

from typing import NamedTuple

from cuqmv._arrays import DType, ceil_div, number
from cuqmv._plan.shared_memory import Pipeline, SharedMemory, on_every_sm, shared_budget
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
_FAN_IN, _LONG_ROUNDS = constant("kFanIn", 16), constant("kLongRounds", 8)
_FIRST_ROUNDS = {64: 2, 128: 2, 256: 2, 512: 4}  # They take about as long as a meeting of splits.
MOST_PARTS = constant("kMostParts", 8)
_MOST_SPLITS = 64
_MOST_BATCH_WAVES = 32  # A planned batch's splits for each SM. They bound its scratch memory.
# For each padded head, the keys in a stage of the wgmma loop. More would not fit.
_WGMMA_KEYS = {64: 128, 128: 128, 256: 80, 512: 32}
_WGMMA_COLUMNS = 256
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
    planned_sequences: int | None = None  # See Attend for this and the next.
    is_skewed: bool = False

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


class Shares(NamedTuple):
    """How decode shares out its work. See DecodeArguments in kernels_cu/attention/decode.cuh."""

    units: int
    unit_blocks: int
    splits: int
    first_rounds: int
    slot_queries: int

    @property
    def slots(self) -> int:
        """A unit has one for each split, and one for each meeting of splits."""
        slots = level = self.splits
        while level > 1:
            slots += (level := ceil_div(level, _FAN_IN))
        return max(slots, 2)

    def partial_bytes(self, cache: CacheLayout) -> int:
        partials = self.units * self.slots * self.slot_queries if self.splits > 1 else 0
        return partials * _PARTIAL_BYTES[cache.padded_head]


class DecodePlan(NamedTuple):
    """See kernels_cu/attention/decode.cuh. Offsets are into shared memory."""

    launch: Launch
    shares: Shares
    is_one_wave: bool
    tiles: Pipeline
    meeting: Pipeline
    queries_at: int
    new_heads_at: int
    flag_at: int


class PrefillPlan(NamedTuple):
    writing: Launch
    launch: Launch
    tiles: Pipeline
    values: Pipeline
    queries_at: int


def plan_decode(work: AttentionWork, facts: Facts) -> DecodePlan | None:
    """None if the tokens are too many for this kernel."""
    if work.tokens > _MOST_DECODED:
        return None
    head, warps = work.cache.padded_head, 6 if facts.shared_bytes > 128 << 10 else 4
    teams = warps // work.team_warps
    warps = teams * work.team_warps
    shares = _share_out(work, teams, facts)
    query_bytes = ceil_div(shares.slot_queries, 8) * 8 * 2 * head
    blocks = shares.units * shares.unit_blocks
    is_one_wave = blocks <= facts.processors
    # On Hopper, a block leaves a matvec's block the registers that it needs.
    name = f"decode<{16 if facts.capability == 90 else 12}, {work.cuda}, {warps}, {facts.card}>"

    def with_stages(team_stages: int) -> DecodePlan:
        memory = SharedMemory(teams * (team_stages + 1))
        tiles = memory.pipeline(teams * team_stages, work.cache.tile_bytes)
        meeting = memory.pipeline(teams, 16, 16)
        places = [memory.take(size) for size in (query_bytes, work.tokens * 4 * head, 4)]
        kernel = Kernel("attention/decode.cuh", name)
        launch = Launch(kernel, blocks, 32 * warps, memory.size, facts.uses_pdl)
        return DecodePlan(launch, shares, is_one_wave, tiles, meeting, *places)

    # A team's partial results take the place of its stages, and need two of them.
    plans = [with_stages(stages) for stages in range(_MOST_STAGES, 1, -1)]
    half = shared_budget(facts, 2)
    shares_sms = (facts.uses_pdl or not is_one_wave) and plans[-1].launch.shared_bytes <= half
    budget = half if shares_sms else shared_budget(facts, 1)
    plan = next((each for each in plans if each.launch.shared_bytes <= budget), None)
    return plan and plan._replace(launch=on_every_sm(plan.launch, facts))


def _share_out(work: AttentionWork, teams: int, facts: Facts) -> Shares:
    """The splits and their rounds decide the order of the sums, so they depend neither on a step's
    length nor on the sequences in a planned batch."""
    most = work.units(max(work.tokens, INVARIANT_TOKENS))
    fewest = most if work.tokens > INVARIANT_TOKENS else work.units(1)
    if (batch := work.planned_sequences or 1) > 1:
        # A block of a full batch takes all of its unit's splits in turn, so they must be long.
        first_rounds = _LONG_ROUNDS
        blocks = min(facts.processors, _MOST_BATCH_WAVES * facts.processors // batch) // most
    else:
        first_rounds = _FIRST_ROUNDS[work.cache.padded_head]
        blocks = facts.processors // (work.sequences * most)
    # Half of the SMs can keep the memory busy, unless a block has only one team. Where one token
    # would have fewer, there are more splits than the longest step has blocks.
    splits = max(blocks * ceil_div(most, min(teams, 2) * fewest), 1)
    # See Splits::count. A window's tiles would leave any further splits with none.
    rounds = ceil_div(ceil_div(work.cache.window, _TILE_KEYS), teams)
    useful = max(min(ceil_div(rounds, first_rounds), _FAN_IN), ceil_div(rounds, _LONG_ROUNDS))
    splits, units = min(splits, useful, _MOST_SPLITS), work.sequences * work.units(work.tokens)
    # In a skewed batch each split gets a block, though short contexts leave most of theirs idle.
    fewest_blocks = splits if work.is_skewed else 1
    unit_blocks = min(max(facts.processors // units, fewest_blocks), splits * MOST_PARTS)
    slot_queries = min(work.tokens * work.group, _WARP_QUERIES)
    return Shares(units, unit_blocks, splits, first_rounds, slot_queries)


def plan_prefill(work: AttentionWork, facts: Facts) -> PrefillPlan:
    cache, head, pdl = work.cache, work.cache.padded_head, facts.uses_pdl
    write_cache = Kernel("attention/prefill.cuh", f"write_cache<{work.cuda}, {facts.card}>")
    head_lanes = max(head // 16, 8)
    writing = Launch.of_threads(write_cache, head_lanes * 2 * cache.kv_heads * work.tokens)
    writing = writing._replace(blocks=writing.blocks * work.sequences, pdl=pdl)

    if uses_wgmma := facts.wgmma and facts.capability == 90:
        loop, producers = f"WgmmaPrefill<{work.cuda}, {_WGMMA_KEYS[head]}>", 4
        team_warps, pipelines = ceil_div(head, _WGMMA_COLUMNS), 2
        stage_bytes, alignment = _WGMMA_KEYS[head] * 2 * head, 1024
    else:
        loop, producers = f"MmaPrefill<{work.cuda}, {facts.card}>", 1
        team_warps, pipelines = work.team_warps, 1
        stage_bytes, alignment = 4 // team_warps * cache.tile_bytes, 128
    queries = _PREFILL_CONSUMERS // team_warps * _WARP_QUERIES
    room = facts.shared_bytes - queries * 2 * head - alignment  # The barriers take the last term.
    stages = min(room // (pipelines * stage_bytes), _MOST_STAGES)
    memory = SharedMemory(pipelines * stages)
    tiles = memory.pipeline(stages, stage_bytes, alignment)
    values = memory.pipeline(stages if uses_wgmma else 0, stage_bytes, alignment)
    queries_at = memory.take(queries * 2 * head, alignment)
    kernel = Kernel("attention/prefill.cuh", f"prefill<{loop}>", uses_wgmma)
    blocks = work.sequences * work.units(work.tokens, queries)
    launch = Launch(kernel, blocks, 32 * (_PREFILL_CONSUMERS + producers), memory.size, pdl)
    return PrefillPlan(writing, launch, tiles, values, queries_at)


def attention_kernels(work: AttentionWork, facts: Facts) -> list[Kernel]:
    """All that calls of these types can need, whatever their sizes."""
    decode, prefill = plan_decode(work._replace(tokens=1), facts), plan_prefill(work, facts)
    assert decode, f"no card is too small for one token, but {facts} is"
    return [decode.launch.kernel, prefill.writing.kernel, prefill.launch.kernel]
