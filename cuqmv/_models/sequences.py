"""The sequences that a model holds, and which of them a new text takes."""

import weakref
from collections.abc import Iterable
from itertools import count, takewhile

from cuqmv._models.decoder import CHUNK_TOKENS
from cuqmv._models.state import SLOTS, Store


class Claim:
    """A generator's hold on a sequence. It ends when the generator drops this object."""


class Sequence:
    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.length = 0  # The slot may hold more, which no token will see.
        # The start of its prompt. Only whole chunks are reused, since other boundaries change the
        # rounding.
        self.chunks: list[list[int]] = []
        self._claim: weakref.ref[Claim] | None = None

    @property
    def claim(self) -> Claim | None:
        return self._claim() if self._claim else None

    @claim.setter
    def claim(self, claim: Claim | None) -> None:
        self._claim = weakref.ref(claim) if claim else None


class Sequences:
    def __init__(self, stores: Iterable[Store]) -> None:
        self._stores = list(stores)
        self._held: list[Sequence] = []  # The one that was used last comes last.

    def take(self, chunks: list[list[int]], claim: Claim | None) -> Sequence:
        """An unclaimed sequence, which keeps as many of these chunks as it can go on from."""
        free = [sequence for sequence in reversed(self._held) if not sequence.claim]
        free.sort(key=lambda sequence: -self._reusable(sequence, chunks))
        for sequence in free[1:]:
            self._drop(sequence)
        if not free:
            if len(self._held) == SLOTS:
                self._drop(self._held[0])
            taken = {sequence.slot for sequence in self._held}
            free.append(Sequence(next(slot for slot in count() if slot not in taken)))
            self._held += free
        sequence = free[0]
        del sequence.chunks[self._reusable(sequence, chunks) :]
        sequence.length, sequence.claim = 0, claim
        return sequence

    def reserve(self, sequence: Sequence, start: int, end: int) -> None:
        """If memory runs out, the other sequences give theirs up. Their generators start again."""
        if self._held[-1] is not sequence:
            self._held.sort(key=lambda other: other is sequence)
        for store in self._stores:
            while not self._has_reserved(store, sequence.slot, start, end):
                if len(self._held) == 1:
                    raise MemoryError(
                        f"there is too little free memory for the cache to grow to {end} tokens; "
                        "shorten the text, or load the model in a smaller format"
                    )
                self._drop(self._held[0])

    @staticmethod
    def _has_reserved(store: Store, slot: int, start: int, end: int) -> bool:
        try:
            store.reserve(slot, start, end)
        except MemoryError:
            return False
        return True

    def _reusable(self, sequence: Sequence, chunks: list[list[int]]) -> int:
        pairs = zip(sequence.chunks, chunks, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        resumes = all(s.can_resume(sequence.slot, shared * CHUNK_TOKENS) for s in self._stores)
        return shared if resumes else 0

    def _drop(self, sequence: Sequence) -> None:
        self._held.remove(sequence)
        sequence.claim = None
        for store in self._stores:
            store.release(sequence.slot)
