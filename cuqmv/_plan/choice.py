"""Choosing a plan: list those that fit, and take the cheapest."""

from collections.abc import Sequence
from functools import lru_cache
from types import ModuleType
from typing import NamedTuple, TypeAlias

from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import gemm, gemm_kernels, grouped, matvec, traits
from cuqmv._plan.work import Bound, Work, XSource
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

Plan: TypeAlias = matvec.MatvecPlan | grouped.GroupedPlan | gemm.GemmPlan

_MOST_SCATTERED = 1 << 15  # A matvec that reorders x reads all these elements in every block.


class Choice(NamedTuple):
    """One launch, with a plan for each of its segments: see kernels_cu/product/entry.cuh."""

    launch: Launch
    plans: tuple[Plan, ...]
    cost: float


@lru_cache(maxsize=4096)
def choose(works: tuple[Work, ...], facts: Facts) -> Choice | None:
    """The cheapest choice, or None if the segments cannot share a launch. A single segment always
    has a plan."""
    ranked = choices(works, facts)
    return ranked[min(facts.override.rank, len(ranked) - 1)] if ranked else None


def choices(works: Sequence[Work], facts: Facts) -> list[Choice]:
    """All choices that fit the card, the cheapest first."""
    whole = _as_one(works)
    found = (_choice(plan, works) for plan in _planner(whole).plans(whole, facts))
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
    can = _planner(work) is matvec and (norms or not (work.terms > 1 or is_large))
    if can and norms and not matvec.norms_itself(work):
        before = XSource.PREPARED if reorders or work.experts else XSource.NORMED
        return tuple(work._replace(x_source=before) for work in works)
    if can and choose(own, facts):
        return own
    return tuple(work._replace(x_source=XSource.PREPARED) for work in works)


def with_tokens(choice: Choice, tokens: int, facts: Facts) -> Choice:
    """A launch that gives each row the bits that `choice` gives it."""
    first = choice.plans[0]
    if first.work.tokens == tokens:
        return choice
    if isinstance(first, matvec.MatvecPlan):
        plans = [p.with_tokens(tokens) for p in choice.plans if isinstance(p, type(first))]
        if len(norming := list(filter(None, (p.norming_itself() for p in plans)))) == len(plans):
            plans = norming
        return Choice(_together(plans[0], plans), tuple(plans), choice.cost)
    # A grouped matvec has only one order of its sums.
    bound = Bound(first.work.tokens, first.splits) if isinstance(first, gemm.GemmPlan) else None
    works = tuple(plan.work._replace(tokens=tokens, bound=bound) for plan in choice.plans)
    smaller = choose(works, facts)
    assert smaller, "the smallest output tile fits wherever a larger one does"
    return smaller


def kernels(works: Sequence[Work], facts: Facts) -> list[Kernel]:
    """Every kernel that these segments could need, at any N and K and up to their token count."""
    work = _as_one(works)
    if _planner(work) is grouped:
        return [grouped.kernel(work, facts)]
    if work.experts and not work.batch_tokens:
        return [matvec.kernel(works, facts)]
    most = 0 if work.experts else matvec.most_tokens(work.dtype)
    if work.norms:
        work = work._replace(tokens=min(work.tokens, matvec.most_normed_tokens(work)))
    found = [
        matvec.kernel([w._replace(tokens=tokens) for w in works], facts)
        for tokens in range(1, min(work.tokens, most) + 1)
    ]
    if (work.tokens > most or work.bound) and gemm_kernels.can_share_kernel(works, facts):
        found += [gemm_kernels.kernel(works, tiling, facts) for tiling in gemm.tilings(work, facts)]
    return list(dict.fromkeys(found))


def _as_one(works: Sequence[Work]) -> Work:
    """One work with the strips of all these segments, in the most demanding of their formats."""

    def demands(work: Work) -> tuple[int, ...]:
        format = work.format
        return traits.has_heavy_fields(format), traits.is_bulky(format), tile_bytes(format)

    strips = sum(work.strips for work in works)
    return max(works, key=demands)._replace(strips=strips, mixed=len(works) > 1)


def _planner(work: Work) -> ModuleType:
    if not work.experts:
        return gemm if work.bound or work.tokens > matvec.most_tokens(work.dtype) else matvec
    if not work.batch_tokens:
        return matvec
    return grouped if work.batch_tokens * work.terms == grouped.ROWS else gemm
