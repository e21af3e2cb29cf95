"""Sampling tokens from logits."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.base import Operation
from cuqmv._runtime.structs import Float, Int, Long, Struct, constant, twin

NOT_FINITE = -1  # It stands in place of a token.
MAILBOX_TOKENS = constant("kMailboxTokens", 64)


@twin()
class Sampling(Struct):
    seed: Long
    temperature: Float
    top_p: Float
    top_k: Int  # 0 keeps all.


def cuts_off(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)


@dataclass(frozen=True, kw_only=True)
class Sample(Operation):
    """Each row's token goes into the result, at [slot][position % MAILBOX_TOKENS].

    `starts`, `seats` and `ids` then describe a step whose one token is each sequence's last sample.
    The state is uint64 zeros: one for each row, and one more. All arrays are contiguous.
    """

    INPUTS: ClassVar = {name: name for name in ("logits", "sampling", "starts", "seats", "ids")}

    logits: Any  # float32 of (sequences, rows, vocabulary), for each sequence's last tokens.
    sampling: Any  # The bytes of a Sampling for each slot.
    starts: Any  # int32, as in Attend.
    seats: Any
    ids: Any
    tokens: int  # Of each sequence in the pass, with its padding.
    cuts_off: bool  # Whether any sequence has a top-k or a top-p.

    def compute(self) -> None:
        for index, (rows, (slot, padding)) in enumerate(zip(self.logits, self.seats, strict=True)):
            sampling = Sampling.from_buffer_copy(self.sampling[slot])
            end = int(self.starts[index] + self.tokens - padding)
            for position, logits in enumerate(rows, end - len(rows) + 1):
                token = _sample(logits.astype(np.float64), sampling, position)
                self.results[0][slot, position % MAILBOX_TOKENS] = token
            self.starts[index], self.seats[index, 1], self.ids[index] = end, 0, max(token, 0)


def _sample(logits: Array, sampling: Sampling, position: int) -> int:
    if not np.isfinite(logits.max()):
        return NOT_FINITE
    if not sampling.temperature:
        return int(logits.argmax())
    ranked = np.sort(logits)[::-1]
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[sampling.top_k - 1]]
    reached = np.cumsum(np.exp((ranked - ranked[0]) / sampling.temperature))
    least = ranked[np.searchsorted(reached, sampling.top_p * reached[-1])]
    scores = (logits - ranked[0]) / sampling.temperature
    scores += gumbel(sampling.seed, position, len(scores))
    return int(np.where(logits >= least, scores, -np.inf).argmax())


def gumbel(seed: int, position: int, count: int) -> Array:
    """The noise of kernels_cu/sampling/sample.cuh."""
    ids = np.arange(count, dtype=np.uint64)
    bits = _mix(_mix(np.array([seed]).astype(np.uint64)) + (position << 32 | ids))
    return -np.log(-np.log1p(-np.minimum(((bits >> 32) + 0.5) / 2**32, 1 - 2**-24)))


def _mix(bits: Array) -> Array:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
