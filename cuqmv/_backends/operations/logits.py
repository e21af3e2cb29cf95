"""What changes logits in place, before they are sampled."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.sample import IN_REPLY, SUPPRESSED, Sampling


@dataclass(frozen=True, kw_only=True)
class Cap(Operation):
    """Each x of the result, which is contiguous float32, becomes `limit * tanh(x / limit)`."""

    INPUTS: ClassVar = {}

    limit: float

    def compute(self) -> None:
        (logits,) = self.results
        logits[...] = self.limit * np.tanh(logits / np.float32(self.limit))


@dataclass(frozen=True, kw_only=True)
class Penalize(Operation):
    """The result is the logits of a Sample. See kernels_cu/sampling/penalize.cuh for the rest."""

    INPUTS: ClassVar = {name: name for name in ("sampling", "seats", "seen", "drafts")}

    sampling: Any
    seats: Any
    seen: Any
    drafts: Any
    first_drafts: int = 0

    def compute(self) -> None:
        for rows, (slot, _) in zip(self.results[0], self.seats, strict=True):
            sampling = Sampling.from_buffer_copy(self.sampling[slot])
            for count, logits in enumerate(rows, self.first_drafts):
                seen = self.seen[slot].copy()
                np.maximum.at(seen, self.drafts[:count], IN_REPLY)
                seen, factor = seen[: len(logits)], np.float32(sampling.repetition_penalty)
                logits[seen > 0] = np.where(logits > 0, logits / factor, logits * factor)[seen > 0]
                logits[seen == IN_REPLY] -= np.float32(sampling.presence_penalty)
                logits[seen == SUPPRESSED] = -np.inf
