"""Whether drafting pays. It goes by counts and predicted costs, so that no timing decides."""

from collections.abc import Iterable

from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.product import Mixture, Product

_LAUNCH_BYTES = 8e6  # A launch delays a step as long as reading so many bytes would.
_ROW_SHARE = 0.03  # Each further row of x adds so much to a product.
# These two are in plain steps.
_FIRST_CREDIT, _MOST_CREDIT = 2, 8
_TRIALS_SHARE = 0.0125  # Of the time, while drafting does not pay.


def predicted_cost(operations: Iterable[Operation]) -> float:
    """In bytes that could be read meanwhile."""
    total = 0.0
    for op in operations:
        size = sum(w.nbytes for w in op.weights)
        if isinstance(op, Mixture):
            total += _LAUNCH_BYTES + size * min(op.ids.size / op.weights[0].shape[0], 1)
        elif isinstance(op, Product):
            total += size * (1 + _ROW_SHARE * (len(op.x) - 1))
        total += _LAUNCH_BYTES
    return total


class Payoff:
    """Each round earns its tokens and pays its cost. Without credit the drafter rests, and is then
    tried again."""

    def __init__(self, round_cost: float, rounds_ahead: int) -> None:
        """The cost is in plain steps. The host has launched so many rounds when one ends."""
        self._cost, self._credit, self._rest_left = round_cost, float(_FIRST_CREDIT), 0
        self._rest = round((_FIRST_CREDIT + rounds_ahead * (round_cost - 1)) / _TRIALS_SHARE)

    @property
    def pays(self) -> bool:
        return self._rest_left <= 0

    def count(self, tokens: int, was_round: bool) -> None:
        if not self.pays:
            self._rest_left -= 1
        elif was_round:
            self._credit = min(self._credit + tokens - self._cost, _MOST_CREDIT)
            if self._credit < 0:
                self._credit, self._rest_left = _FIRST_CREDIT, self._rest
