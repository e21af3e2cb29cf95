"""A weight's own values."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cuqmv._backends.operations.base import Operation


@dataclass(frozen=True, kw_only=True)
class Rows(Operation):
    """The result, which is contiguous, gets the rows that `ids` names, or else the whole weight."""

    INPUTS: ClassVar = {"ids": "ids"}

    ids: Any = None

    def compute(self) -> None:
        self.weights[0].write_dense(self.results[0], self.ids)
