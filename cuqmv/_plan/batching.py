"""Whether a call's rows are grouped by expert, and into batches of what size.

The size decides the kernel. Ungrouped, each row is a matvec of its own. Batches of 8 rows take the
grouped matvec, and larger ones the GEMM.
"""

from collections.abc import Sequence
from functools import lru_cache

from cuqmv._plan import gemm, grouped
from cuqmv._plan.choice import choices
from cuqmv._plan.costs import COSTS
from cuqmv._plan.work import Work
from cuqmv._runtime.facts import Facts

UNGROUPED = 0
GROUPING_WARPS = 32
MOST_SIZES = 7  # That batch_sizes gives.

_MOST_UNGROUPED = 1024  # Beyond this, a block for each row costs more than its reading.
# Calls under an `invariant_up_to` mostly have fewer tokens than that, which grouping only slows.
_INVARIANT_GROUPING_FACTOR = 1.6


@lru_cache(maxsize=1024)
def batch_tokens(works: tuple[Work, ...], is_invariant: bool, facts: Facts) -> int:
    """For products that share one sort."""
    sizes = batch_sizes(works, facts)
    if (forced := facts.override.batch_rank) and len(sizes) > 1:
        return sizes[min(forced, len(sizes) - 1)]
    if works[0].tokens > _MOST_UNGROUPED:
        sizes = sizes[1:] or sizes

    def cost(size: int) -> float:
        time = sum(choices([work._replace(batch_tokens=size)], facts)[0].cost for work in works)
        if size == UNGROUPED:
            return time
        factor = _INVARIANT_GROUPING_FACTOR if is_invariant else 1
        return factor * (time + COSTS.few_rows.grouping_ns)

    return min(sizes, key=cost)


def batch_sizes(works: Sequence[Work], facts: Facts) -> list[int]:
    """All that these products have kernels for."""
    first = works[0]
    if grouping_bytes(first.experts) > facts.shared_bytes:
        return [UNGROUPED]
    shared = set.intersection(*({t.rows for t in gemm.tilings(work, facts)} for work in works))
    return [UNGROUPED, *(rows // first.terms for rows in [grouped.ROWS, *sorted(shared)])]


def grouping_bytes(experts: int) -> int:
    """The shared memory of kernels_cu/experts/group.cuh."""
    return 8 * (experts + 1 + GROUPING_WARPS)
