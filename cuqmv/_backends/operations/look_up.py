"""Drafting tokens from the text so far."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._backends.operations.base import Operation
from cuqmv._runtime.structs import constant

KEPT_TOKENS = constant("kLookUpTokens", 16384)
_LONGEST_ENDING = constant("kLongestEnding", 3)


@dataclass(frozen=True, kw_only=True)
class LookUp(Operation):
    """One sequence's tokens join its text. The result gets what followed the text's longest ending
    the last time, and may be empty.

    The state is int32 of (slots, KEPT_TOKENS), a ring of each text's last tokens.
    """

    INPUTS: ClassVar = {name: name for name in ("starts", "seats", "ids")}

    starts: Any  # As in Sample.
    seats: Any
    ids: Any

    def compute(self) -> None:
        ((slot, padding),), (drafts,) = self.seats, self.results
        ring, positions = self.state[0][slot], self.starts[0] + np.arange(len(self.ids) - padding)
        ring[positions % KEPT_TOKENS] = self.ids[padding:]
        backwards = ring[np.arange(positions[-1], -1, -1)[:KEPT_TOKENS] % KEPT_TOKENS]
        distances, distance = np.arange(1, len(backwards)), 1
        for index, token in enumerate(backwards[:_LONGEST_ENDING]):
            distances = distances[distances + index < len(backwards)]
            distances = distances[backwards[distances + index] == token]
            distance = distances[0] if len(distances) else distance
        drafts[...] = backwards[distance - 1 - np.arange(len(drafts)) % distance]
