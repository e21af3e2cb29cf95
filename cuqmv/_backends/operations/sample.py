"""Sampling tokens from logits."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.base import Operation
from cuqmv._runtime.structs import Float, Int, Long, Struct, constant, twin

NOT_FINITE = -1  # It stands in place of a token.
MAILBOX_TOKENS = constant("kMailboxTokens", 64)
ACCEPTED = constant("kAccepted", 1 << 30)
IN_PROMPT, IN_REPLY = constant("Seen::kInPrompt", 1), constant("Seen::kInReply", 2)
SUPPRESSED = constant("Seen::kSuppressed", 3)


@twin()
class Sampling(Struct):
    seed: Long
    temperature: Float
    top_p: Float
    min_p: Float
    repetition_penalty: Float
    presence_penalty: Float
    top_k: Int  # 0 keeps all.


@dataclass(frozen=True, kw_only=True)
class Sample(Operation):
    """Samples a token from each row, and accepts drafts: see kernels_cu/sampling/accept.cuh.

    The state is uint64 zeros: one for each row, and one more. All arrays are contiguous, and all
    but the first two are updated in place. The result is the ids.
    """

    INPUTS: ClassVar = {
        name: name
        for name in (
            "logits",
            "sampling",
            "starts",
            "seats",
            "mailboxes",
            "seen",
            "draft",
            "follower",
        )
    }
    TUPLES = ("follower",)

    logits: Any  # float32 of (sequences, rows, vocabulary), for each sequence's last tokens.
    sampling: Any  # The bytes of a Sampling for each slot.
    starts: Any  # int32, as in Attend.
    seats: Any
    cuts_off: bool  # Whether any sequence has a top-k, a top-p or a min-p.
    mailboxes: Any = None
    seen: Any = None
    draft: Any = None
    lag: int = 0
    follower: tuple[Any, ...] = ()  # A drafter's starts, seats and ids.
    follower_lag: int = 0
    follower_vocabulary: int = 0

    def compute(self) -> None:
        (ids,), (sequences, rows, _) = self.results, self.logits.shape
        for index in np.flatnonzero(self.starts != -1):
            slot, padding = self.seats[index]
            sampling, tokens = Sampling.from_buffer_copy(self.sampling[slot]), []
            first = int(self.starts[index] + len(ids) // sequences - padding - rows + 1)
            for position, logits in enumerate(self.logits[index], first):
                token = _sample(logits.astype(np.float64), sampling, position + self.lag)
                tokens.append(max(token, 0))
                goes_on = bool(len(tokens) < rows and token == ids[len(tokens)])
                if self.mailboxes is not None:
                    self.mailboxes[slot, position % MAILBOX_TOKENS] = token | goes_on * ACCEPTED
                if not goes_on:
                    break
            self.starts[index], self.seats[index, 1], ids[index] = position, 0, tokens[-1]
            if self.seen is not None:
                self.seen[slot, tokens] = IN_REPLY
            if self.draft is not None:
                self.draft[0] = tokens[-1]
            if self.follower:
                self._hand_over(slot, position + 1, tokens)

    def _hand_over(self, slot: int, end: int, tokens: list[int]) -> None:
        starts, seats, ids = self.follower
        taken = min(len(tokens), len(ids))
        starts[0], seats[0] = end - taken - self.follower_lag, (slot, len(ids) - taken)
        padded = (tokens[:1] * len(ids) + tokens)[-len(ids) :]
        ids[...] = [token if token < self.follower_vocabulary else 0 for token in padded]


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
    least = max(least, ranked[0] + sampling.temperature * np.log(sampling.min_p))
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
