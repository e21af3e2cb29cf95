"""Planning: pure functions from a problem and a GPU's facts to a way to launch it."""

from functools import lru_cache
from typing import TypeAlias

from cuqmv._arrays import DType
from cuqmv._devices import Facts
from cuqmv._formats import Format
from cuqmv._plan import gemm, matvec
from cuqmv._plan.work import Work, terms
from cuqmv._source import Kernel

__all__ = ["Plan", "Work", "choose", "kernels", "plans", "terms"]

Plan: TypeAlias = matvec.MatvecPlan | gemm.GemmPlan


def plans(work: Work, facts: Facts) -> list[Plan]:
    """Every plan that `choose` weighs."""
    planner = matvec if work.tokens <= matvec.most_tokens(work.dtype) else gemm
    return list(planner.plans(work, facts))


@lru_cache(maxsize=4096)
def choose(work: Work, facts: Facts) -> Plan:
    return min(plans(work, facts), key=lambda plan: plan.cost())


def kernels(format: Format, dtype: DType, max_tokens: int, facts: Facts) -> list[Kernel]:
    """All that `choose` can ask for, for any shape."""
    most = matvec.most_tokens(dtype)
    found = [matvec.kernel(format, dtype, m, facts) for m in range(1, min(max_tokens, most) + 1)]
    if max_tokens > most:
        tilings = gemm.tilings(format, dtype, max_tokens, facts)
        found += [gemm.kernel(format, dtype, tiling, facts) for tiling in tilings]
    return list(dict.fromkeys(found))
