"""A weight's own values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._backends.operations.base import Operation


@dataclass(frozen=True, kw_only=True)
class Rows(Operation):
    """The result gets the rows that `ids` names, or else the whole weight."""

    INPUTS: ClassVar = {"ids": "ids"}

    ids: Any = None

    def compute(self) -> None:
        (out,) = self.results
        ids = None if self.ids is None else self.ids.copy()  # The result may overlap them.
        dense = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        self.weights[0].write_dense(dense, ids)
        if dense is not out:
            out[...] = dense
