"""From logits to tokens: each sequence's settings, and the operations that end a step."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.logits import Penalize
from cuqmv._backends.operations.sample import (
    ACCEPTED,
    IN_PROMPT,
    MAILBOX_TOKENS,
    NOT_FINITE,
    SUPPRESSED,
    Sample,
    Sampling,
)
from cuqmv._models.memory import STEP_TOKENS, Memory, PassInput, Room
from cuqmv._models.state import SLOTS


class Filters(NamedTuple):
    """The kernels that a step needs besides the one that samples."""

    penalizes: bool = False
    cuts_off: bool = False


class Sampler:
    def __init__(
        self, memory: Memory, vocabulary: int, room: Room, suppressed: Iterable[int]
    ) -> None:
        self._suppressed = [id for id in suppressed if 0 <= id < vocabulary]
        device, self._queue, self.vocabulary = room.device, room.queue, vocabulary
        self.drafts = memory.input.of(1, STEP_TOKENS).ids[1:]  # They follow a step's token.
        self._settings = device.empty((SLOTS, ctypes.sizeof(Sampling)), np.uint8)
        self._seen = device.empty((SLOTS, vocabulary), np.uint8)
        self._mailboxes = room.queue.mailbox((SLOTS, MAILBOX_TOKENS))
        self._counters = device.upload(np.zeros(memory.step_rows + 1, np.uint64))

    def filters(self, s: Sampling) -> Filters:
        penalizes = s.repetition_penalty != 1 or s.presence_penalty != 0 or bool(self._suppressed)
        return Filters(penalizes, s.temperature > 0 and (s.top_k > 0 or s.top_p < 1 or s.min_p > 0))

    def begin(self, slot: int, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._queue.write(self._settings[slot], np.frombuffer(bytes(sampling), np.uint8))
        if self.filters(sampling).penalizes:
            seen = np.zeros(self.vocabulary, np.uint8)
            seen[prompt], seen[self._suppressed] = IN_PROMPT, SUPPRESSED
            self._queue.write(self._seen[slot], seen)

    def collect(self, slot: int, position: int) -> list[int]:
        """The tokens that a finished step has given, from this position on."""
        token = self._mailboxes.item(slot, position % MAILBOX_TOKENS)
        if token == NOT_FINITE or not token & ACCEPTED:
            return [token]
        return [token - ACCEPTED, *self.collect(slot, position + 1)]

    def sample(
        self, logits: Array, input: PassInput, filters: Filters, **follower: Any
    ) -> Iterator[Operation]:
        """For the model's logits. `follower` has those fields of a Sample."""
        seen = self._seen if filters.penalizes else None
        return self._choose(
            logits, input, filters, 0, mailboxes=self._mailboxes, seen=seen, **follower
        )

    def draft(
        self, logits: Array, input: PassInput, filters: Filters, index: int, lag: int
    ) -> Iterator[Operation]:
        """For a drafter's row of logits, whose padding may be longer than the model's."""
        logits, draft = logits[None, :, : self.vocabulary], self.drafts[index:][:1]
        return self._choose(logits, input, filters, index, draft=draft, lag=lag)

    def _choose(
        self, logits: Array, input: PassInput, filters: Filters, drafts: int, **fields: Any
    ) -> Iterator[Operation]:
        shared = {"sampling": self._settings, "seats": input.seats}
        if filters.penalizes:
            yield Penalize(
                seen=self._seen,
                drafts=self.drafts,
                first_drafts=drafts,
                results=(logits,),
                **shared,
            )
        yield Sample(
            logits=logits,
            starts=input.starts,
            cuts_off=filters.cuts_off,
            state=(self._counters,),
            results=(input.ids,),
            **shared,
            **fields,
        )
