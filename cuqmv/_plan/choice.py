"""Choosing a plan: list those that fit, and take the cheapest."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import gemm, matvec, registers
from cuqmv._plan.work import Work, XSource
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

Plan: TypeAlias = matvec.MatvecPlan | gemm.GemmPlan

_GROUPING_BYTES = 16 << 20  # What could be read in the time that grouping by expert takes.
_GEMM_READING_FACTOR = 1.3  # The GEMM reads an expert this much more slowly than the matvec.
_MOST_UNGROUPED = 1024  # Beyond this, a block for each token costs more than its reading.
_MOST_SCATTERED = 1 << 15  # Elements of x, which every block has to go through.


class Choice(NamedTuple):
    """One launch, with a plan for each of its segments: see kernels_cu/product/entry.cuh."""

    launch: Launch
    plans: tuple[Plan, ...]
    cost: float


@lru_cache(maxsize=4096)
def choose(works: tuple[Work, ...], facts: Facts) -> Choice | None:
    """None if the segments cannot share a launch. A single one always has a plan."""
    ranked = choices(works, facts)
    return ranked[min(facts.override.rank, len(ranked) - 1)] if ranked else None


def choices(works: Sequence[Work], facts: Facts) -> list[Choice]:
    """All that `choose` weighs, the cheapest first."""
    whole = _as_one(works)
    planner = gemm if _needs_gemm(whole, facts) else matvec
    found = (_choice(plan, works) for plan in planner.plans(whole, facts))
    return sorted(filter(None, found), key=lambda choice: choice.cost)


def _choice(plan: Plan, works: Sequence[Work]) -> Choice | None:
    """Several segments are planned as if they were one, and then divide that plan."""
    if len(works) == 1:
        return Choice(plan.launch, (plan,), plan.cost() * plan.handicap)
    segments = tuple(segment for segment in plan.divided(works) if segment)
    if len(segments) < len(works):
        return None
    # A matvec's segments run side by side, whereas a GEMM's share its waves.
    limiting = segments if isinstance(plan, matvec.MatvecPlan) else [plan]
    return Choice(_together(plan, segments), segments, max(p.cost() * p.handicap for p in limiting))


def _together(whole: Plan, segments: Sequence[Plan]) -> Launch:
    return whole.launch._replace(
        kernel=whole.kernel([segment.work for segment in segments]),
        blocks=sum(segment.launch.blocks for segment in segments),
        shared_bytes=max(segment.launch.shared_bytes for segment in segments),
    )


def with_x_source(
    works: tuple[Work, ...], reorders: bool, norms: bool, facts: Facts
) -> tuple[Work, ...]:
    """A matvec reorders and norms x itself where it can, and else a kernel does so first."""
    if not (reorders or norms):
        return works
    source = XSource.SCATTERED if reorders else XSource.PLAIN
    own = tuple(work._replace(x_source=source, norms=norms) for work in works)
    work = _as_one(own)
    is_large = work.tokens > 8 and work.tokens * work.k > _MOST_SCATTERED
    can = not _needs_gemm(work, facts) and (norms or not (work.terms > 1 or is_large))
    if can and not work.experts and choose(own, facts):
        return own
    return tuple(work._replace(x_source=XSource.PREPARED) for work in works)


def for_fewer_tokens(choice: Choice, tokens: int, facts: Facts) -> Choice:
    """A launch that gives each row the bits that `choice` gives it."""
    first = choice.plans[0]
    if first.work.tokens == tokens:
        return choice
    if isinstance(first, matvec.MatvecPlan):
        plans = [p.for_fewer_tokens(tokens) for p in choice.plans if isinstance(p, type(first))]
        return Choice(_together(plans[0], plans), tuple(plans), choice.cost)
    splits = first.warp_splits, first.block_splits  # A GEMM's sums depend on nothing else.
    works = tuple(plan.work._replace(tokens=tokens, splits=splits) for plan in choice.plans)
    smaller = choose(works, facts)
    assert smaller, "the smallest output tile fits wherever a larger one does"
    return smaller


def kernels(works: Sequence[Work], facts: Facts) -> list[Kernel]:
    """All that can be chosen for these segments, for any shape and up to their count of tokens."""
    work = _as_one(works)
    most = matvec.most_tokens(work.dtype)
    found = [
        matvec.kernel([w._replace(tokens=tokens) for w in works], facts)
        for tokens in range(1, min(work.tokens, most) + 1)
    ]
    if work.tokens > most or work.splits:
        found += [gemm.kernel(works, tiling, facts) for tiling in gemm.tilings(work, facts)]
    return list(dict.fromkeys(found))


def _as_one(works: Sequence[Work]) -> Work:
    """All their strips, in the most demanding of their formats."""

    def demands(work: Work) -> tuple[int, ...]:
        format = work.format
        return registers.has_heavy_fields(format), registers.is_bulky(format), tile_bytes(format)

    strips = sum(work.strips for work in works)
    return max(works, key=demands)._replace(strips=strips, mixed=len(works) > 1)


def _needs_gemm(work: Work, facts: Facts) -> bool:
    if work.splits:
        return True
    if work.tokens <= matvec.most_tokens(work.dtype):
        return False
    if not work.experts:
        return True
    if grouping_bytes(work.experts) > facts.shared_bytes:
        return False
    # The matvec reads an expert for each token, and the GEMM each expert once.
    distinct = work.experts * -math.expm1(-work.tokens / work.experts)
    saved = (work.tokens - _GEMM_READING_FACTOR * distinct) * work.matrix_bytes
    return saved > _GROUPING_BYTES or work.tokens > _MOST_UNGROUPED or facts.override.gemm


def grouping_bytes(experts: int) -> int:
    """The shared memory of kernels_cu/utility/group_by_expert.cuh."""
    return 4 * (experts + 1)
