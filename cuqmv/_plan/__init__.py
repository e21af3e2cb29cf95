"""Planning: pure functions from a problem and a GPU's facts to a way to launch it."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from cuqmv._formats.tile_layout import tile_bytes
from cuqmv._plan import gemm, matvec
from cuqmv._plan.work import Work, card, has_heavy_fields, overlaps, terms
from cuqmv._runtime.device import Facts, Launch
from cuqmv._runtime.jit import Kernel

__all__ = [
    "Plan",
    "Work",
    "can_scatter",
    "card",
    "choose",
    "choose_together",
    "kernels",
    "overlaps",
    "plans",
    "terms",
]

Plan: TypeAlias = matvec.MatvecPlan | gemm.GemmPlan

_GROUPING_BYTES = 16 << 20  # What could be read in the time that grouping by expert takes.
_MOST_SCATTERED = 1 << 15  # Elements of x, which every block has to go through.
_MOST_UNGROUPED = 1024  # Beyond this, a block for each token costs more than its reading.


class Together(NamedTuple):
    """One launch for several formats: see kernels_cu/product/entry.cuh."""

    launch: Launch
    segments: Sequence[Plan]


def plans(work: Work, facts: Facts) -> list[Plan]:
    """Every plan that `choose` weighs."""
    planner = gemm if _needs_gemm(work, facts) else matvec
    return list(planner.plans(work, facts))


@lru_cache(maxsize=4096)
def choose(work: Work, facts: Facts) -> Plan:
    return min(plans(work, facts), key=lambda plan: plan.cost())


@lru_cache(maxsize=4096)
def choose_together(works: tuple[Work, ...], facts: Facts) -> Together:
    """Plan as if all strips had the most demanding format, and divide that plan."""
    whole = _most_demanding(works)._replace(strips=sum(work.strips for work in works))
    divided = [(plan, [s for s in plan.divided(works) if s]) for plan in plans(whole, facts)]
    fitting = [(plan, segments) for plan, segments in divided if len(segments) == len(works)]
    plan, segments = min(fitting, key=lambda found: found[0].cost_of(found[1]))
    blocks = sum(segment.launch.blocks for segment in segments)
    shared = max(segment.launch.shared_bytes for segment in segments)
    launch = plan.launch._replace(kernel=plan.kernel(works), blocks=blocks, shared_bytes=shared)
    return Together(launch, segments)


@lru_cache(maxsize=4096)
def can_scatter(works: tuple[Work, ...], facts: Facts) -> bool:
    """Whether these segments had better reorder x themselves than have a kernel do it first."""
    work = _most_demanding(works)._replace(strips=sum(work.strips for work in works), scatters=True)
    if terms(work.dtype) > 1 or _needs_gemm(work, facts):
        return False
    if work.tokens > 8 and work.tokens * work.k > _MOST_SCATTERED:
        return False
    segments = [work._replace(scatters=True) for work in works]
    return any(all(plan.divided(segments)) for plan in plans(work, facts))


def kernels(works: Sequence[Work], facts: Facts) -> list[Kernel]:
    """All that can be chosen for these segments, for any shape and up to their count of tokens."""
    work = _most_demanding(works)
    most = matvec.most_tokens(work.dtype)
    found = [
        matvec.kernel([w._replace(tokens=tokens) for w in works], facts)
        for tokens in range(1, min(work.tokens, most) + 1)
    ]
    if work.tokens > most:
        found += [gemm.kernel(works, tiling, facts) for tiling in gemm.tilings(work, facts)]
    return list(dict.fromkeys(found))


def _most_demanding(works: Sequence[Work]) -> Work:
    def demands(work: Work) -> tuple[int, ...]:
        return has_heavy_fields(work.format), gemm.is_bulky(work.format), tile_bytes(work.format)

    return max(works, key=demands)._replace(mixed=len(works) > 1)


def _needs_gemm(work: Work, facts: Facts) -> bool:
    if work.tokens <= matvec.most_tokens(work.dtype):
        return False
    if not work.experts:
        return True
    # The matvec reads an expert for each token. The GEMM reads each once, a little more slowly.
    distinct = work.experts * -math.expm1(-work.tokens / work.experts)
    saved = (work.tokens - 1.3 * distinct) * work.strips * work.columns * tile_bytes(work.format)
    can_count = 4 * (work.experts + 1) <= facts.shared_bytes
    return can_count and (saved > _GROUPING_BYTES or work.tokens > _MOST_UNGROUPED)
