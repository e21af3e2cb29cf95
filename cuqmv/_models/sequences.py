"""The sequences that a model holds, and which of them a new text takes."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from cuqmv._models.memory import CHUNK_TOKENS
from cuqmv._models.state import SLOTS, Store

# A chat's next prompt changes the last few tokens of this one, such as an opening of its thoughts.
_UNSETTLED_TOKENS = 32


class Sequence:
    def __init__(self, slot: int) -> None:
        self.slot = slot
        self.ids: list[int] = []
        # So many of them were read in whole chunks. Only those are used again, since other
        # boundaries change the rounding.
        self.chunked = 0
        self._claim: weakref.ref[object] | None = None

    @property
    def claim(self) -> object:
        """Whoever is writing it. The claim ends with that object."""
        return self._claim() if self._claim else None

    @claim.setter
    def claim(self, claim: object) -> None:
        self._claim = None if claim is None else weakref.ref(claim)


class Sequences:
    def __init__(self, stores: Iterable[Store]) -> None:
        self._stores = list(stores)
        self._held: OrderedDict[int, Sequence] = OrderedDict()  # By slot, the latest used last.

    def take(self, prompt: list[int], claim: object) -> Sequence:
        """An unclaimed sequence. It has gone back to `chunked`, where the prompt goes on."""
        free = [sequence for sequence in reversed(self._held.values()) if sequence.claim is None]
        free.sort(key=lambda sequence: -self._reusable(sequence, prompt))
        for sequence in free[1:]:
            self._drop(sequence)
        if not free:
            if len(self._held) == SLOTS:
                self._drop(next(iter(self._held.values())))
            slot = next(slot for slot in count() if slot not in self._held)
            free.append(self._held.setdefault(slot, Sequence(slot)))
        sequence = free[0]
        sequence.chunked = self._reusable(sequence, prompt)
        sequence.ids, sequence.claim = list(prompt), claim
        for store in self._stores:
            store.resume(sequence.slot, sequence.chunked)
        self._keep_if_last(sequence)
        return sequence

    def note_chunk(self, sequence: Sequence) -> None:
        sequence.chunked += CHUNK_TOKENS
        self._keep_if_last(sequence)

    def reserve(self, sequence: Sequence, stores: Iterable[Store], start: int, end: int) -> None:
        """If memory runs out, the other sequences give theirs up. Their texts start again."""
        self._held.move_to_end(sequence.slot)
        for store in stores:
            while not self._has_reserved(store, sequence.slot, start, end):
                if len(self._held) == 1:
                    raise MemoryError(
                        f"there is too little free memory for the cache to grow to {end} tokens; "
                        "shorten the text, or load the model in a smaller format"
                    )
                self._drop(next(iter(self._held.values())))

    def _keep_if_last(self, sequence: Sequence) -> None:
        """The next prompt will likely go on from this one's last whole chunk."""
        if 0 <= len(sequence.ids) - _UNSETTLED_TOKENS - sequence.chunked < CHUNK_TOKENS:
            with suppress(MemoryError):  # That prompt is then read from its start.
                for store in self._stores:
                    store.keep(sequence.slot, sequence.chunked)

    @staticmethod
    def _has_reserved(store: Store, slot: int, start: int, end: int) -> bool:
        try:
            store.reserve(slot, start, end)
        except MemoryError:
            return False
        return True

    def _reusable(self, sequence: Sequence, prompt: list[int]) -> int:
        """The token after a chunk must be the same too, since an MTP head reads it."""
        for end in range(sequence.chunked, 0, -CHUNK_TOKENS):
            is_shared = prompt[: end + 1] == sequence.ids[: end + 1]
            if is_shared and all(store.can_resume(sequence.slot, end) for store in self._stores):
                return end
        return 0

    def _drop(self, sequence: Sequence) -> None:
        del self._held[sequence.slot]
        sequence.claim, sequence.chunked = None, 0
        for store in self._stores:
            store.release(sequence.slot)
