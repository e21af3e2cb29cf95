"""The norms and sums that follow a product."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._backends.operations.base import Operation, rms_normed


@dataclass(frozen=True, kw_only=True)
class Blend(Operation):
    """`scale * (residual + norm(sum of the normed terms))`, for one or two terms.

    All arrays are (rows, width), with contiguous rows, and the residual has the result's type. The
    gains are float32 that no kernel writes, and None stands for no norm.
    """

    INPUTS: ClassVar = {name: name for name in ("terms", "gains", "residual", "seats", "next_gain")}
    TUPLES = "terms", "gains"

    terms: tuple[Any, ...]
    gains: tuple[Any, ...]  # One for each term, and one for their sum.
    eps: tuple[float, ...]  # One for each gain.
    residual: Any = None
    scale: float = 1
    seats: Any = None  # As in Attend. The first term's rows then move down by the padding.
    next_gain: Any = None  # With it there is a second result: the first one after that norm.
    next_eps: float = 0

    def compute(self) -> None:
        terms = [term.astype(np.float32) for term in self.terms]
        if self.seats is not None:
            terms[0] = terms[0][np.maximum(np.arange(len(terms[0])) - self.seats[0, 1], 0)]
        total = np.sum(list(map(rms_normed, terms, self.gains, self.eps)), axis=0)
        total = rms_normed(total, self.gains[-1], self.eps[-1])
        if self.residual is not None:
            total = total + self.residual.astype(np.float32)
        self.results[0][...] = self.scale * total
        if self.next_gain is not None:
            self.results[1][...] = rms_normed(self.results[0], self.next_gain, self.next_eps)
