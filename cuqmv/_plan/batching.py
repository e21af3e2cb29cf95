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
MOST_SIZES = 7  # batch_sizes gives at most this many.

# With more rows than this, a block for each row costs more than reading its weights does.
_MOST_UNGROUPED = 1024
# Most calls have fewer tokens than their `invariant_up_to`, and grouping would only slow those.
_INVARIANT_GROUPING_FACTOR = 1.6


@lru_cache(maxsize=1024)
def batch_tokens(works: tuple[Work, ...], is_invariant: bool, facts: Facts) -> int:
    """The cheapest batch size for products that share one sort of the rows."""
    sizes = batch_sizes(works, facts)
    if (forced := facts.override.batch_rank) is not None:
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
    """The batch sizes for which all of these products have a kernel."""
    first = works[0]
    if grouping_bytes(first.experts) > facts.shared_bytes:
        return [UNGROUPED]
    shared = set.intersection(*({t.rows for t in gemm.tilings(work, facts)} for work in works))
    return [UNGROUPED, *(rows // first.terms for rows in [grouped.ROWS, *sorted(shared)])]


def grouping_bytes(experts: int) -> int:
    """The shared memory of kernels_cu/experts/group.cuh."""
    return 8 * (experts + 1 + GROUPING_WARPS)
