"""What all texts of a model share: reading prompts, and giving steps their input and memory."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cuqmv._arrays import Array
from cuqmv._backends.operations.sample import Sampling
from cuqmv._models.decoder import Decoder, PassKind, Prefill, Scoring, Step
from cuqmv._models.memory import CHUNK_TOKENS, IDLE, STEP_TOKENS, Seat
from cuqmv._models.runner import Runner
from cuqmv._models.sampler import Filters
from cuqmv._models.sequences import Sequence, Sequences


class _Scored(NamedTuple):
    """The text that `forward` goes on from."""

    sequence: Sequence
    length: int
    is_ahead: bool  # Whether steps may have run past its end.


class Engine:
    """Threads and texts are served in turn. All methods but `forward` need an `active` engine."""

    def __init__(self, decoder: Decoder, runner: Runner) -> None:
        self.decoder, self.runner, self.room = decoder, runner, decoder.room
        self.lock = threading.RLock()
        self._stores = list(decoder.memory.stores.values())
        self._drafter_stores = list(decoder.drafter.memory.stores.values())
        self.sequences = Sequences(self._stores + self._drafter_stores)
        self._scored: _Scored | None = None
        # The decoder's input is that of the next step of these sequences.
        self.loaded: list[Sequence] = []
        steps = [Step(Filters()), Step(Filters(cuts_off=True))]
        prompts = [Prefill(rows) for rows in self.room.sizes]
        if decoder.drafter.is_default and decoder.drafter.can_catch_up:
            prompts += [Prefill(rows, by_model=False) for rows in self.room.sizes]
        runner.prepare_later([*steps, *prompts])

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.lock, self.room.queue.active():
            yield

    # ---- Writing

    def read_prompt(self, sequence: Sequence, sampling: Sampling) -> None:
        """For a sequence that has just been taken. The next step must only end the prompt."""
        decoder = self.decoder
        decoder.sampler.begin(sequence.slot, sampling, sequence.ids)
        if (rows := self._read(sequence)) > 1:
            self.room.queue.copy(decoder.hidden[0], decoder.hidden[rows - 1])
        self.load([sequence])

    def load(self, sequences: list[Sequence], rows: int = 1) -> None:
        """Makes each sequence's last token the input of a step."""
        seats = [Seat(each.slot, len(each.ids) - 1, each.ids[-1:]) for each in sequences]
        self.decoder.memory.input.write(seats + [IDLE] * (rows - len(seats)), 1)
        self.loaded = sequences

    def reserve(self, sequence: Sequence, ahead: int, for_drafter: int | None = None) -> None:
        """For passes that go at most so many positions past the sequence's last token."""
        length = len(sequence.ids)
        if for_drafter is not None:
            self.sequences.reserve(sequence, self._drafter_stores, length - 1, length + for_drafter)
        self.sequences.reserve(sequence, self._stores, length - 1, length + ahead)

    def catch_up(self, sequence: Sequence, start: int) -> None:
        """Has the drafter read the tokens from `start` on, which it has missed."""
        for first in range(start, len(sequence.ids), CHUNK_TOKENS):
            count = min(len(sequence.ids) - first, CHUNK_TOKENS)
            self._load_drafter(sequence, first, count)
            self.runner.prepare(Prefill(self.room.padded(count), by_model=False))()

    def _read(self, sequence: Sequence) -> int:
        """Reads the ids after its whole chunks, and gives the rows of the last pass."""
        for start in range(sequence.chunked, len(sequence.ids), CHUNK_TOKENS):
            ids = sequence.ids[start : start + CHUNK_TOKENS]
            self._load_drafter(sequence, start, len(ids))
            self._run(Prefill(rows := self.room.padded(len(ids))), sequence, start, ids)
            if start + CHUNK_TOKENS < len(sequence.ids):
                self.sequences.note_chunk(sequence)
        return rows

    def _load_drafter(self, sequence: Sequence, start: int, count: int) -> None:
        """With a lag, the last row's token is not known yet. The prompt's ending runs it again."""
        drafter = self.decoder.drafter
        ids = [*sequence.ids[start + drafter.lag : start + drafter.lag + count], 0][:count]
        ids = [id if id < drafter.vocabulary else 0 for id in ids]
        self.sequences.reserve(sequence, self._drafter_stores, start, start + count)
        drafter.memory.input.write([Seat(sequence.slot, start, ids)], self.room.padded(count))

    def _run(self, kind: PassKind, sequence: Sequence, start: int, ids: list[int]) -> None:
        work, self.loaded = self.runner.prepare(kind), []
        self.sequences.reserve(sequence, self._stores, start, start + len(ids))
        self.decoder.memory.input.write(
            [Seat(sequence.slot, start, ids)], self.room.padded(len(ids))
        )
        work()

    # ---- Scoring

    @property
    def scored_length(self) -> int:
        return self._scored.length if self._scored else 0

    def score_from(self, sequence: Sequence | None, length: int = 0) -> None:
        """Lets `forward` go on from this part of a written text, or else start a new one."""
        with self.lock:
            self._scored = _Scored(sequence, length, True) if sequence else None

    def forward(self, ids: list[int], logits: Array) -> None:
        with self.active():
            sequence = self._go_back()
            self.score_from(sequence, len(sequence.ids))  # This holds if a chunk fails.
            for first in range(0, len(ids), CHUNK_TOKENS):
                chunk, out = ids[first : first + CHUNK_TOKENS], logits[first:][:CHUNK_TOKENS]
                rows, start = self.room.padded(len(chunk)), len(sequence.ids)
                if rows <= STEP_TOKENS:
                    self._run(Scoring(rows), sequence, start, chunk)
                    self.room.queue.copy(out, self.decoder.logits[:rows])
                else:
                    self._run(Prefill(rows, by_drafter=False), sequence, start, chunk)
                    self.runner.run(self.decoder.head(rows, out))
                sequence.ids += chunk
            self.room.queue.mark()()
            self._scored = _Scored(sequence, len(sequence.ids), False)

    def _go_back(self) -> Sequence:
        """A text that was being written there will start again."""
        if not self._scored:
            return self.sequences.take([], None)
        sequence, length, is_ahead = self._scored
        if not is_ahead:
            return sequence
        sequence.claim, sequence.ids = None, sequence.ids[:length]
        sequence.chunked = min(sequence.chunked, max(length - 1, 0) // CHUNK_TOKENS * CHUNK_TOKENS)
        if all(store.can_resume(sequence.slot, length) for store in self._stores):
            for store in self._stores:
                store.resume(sequence.slot, length)
        else:  # A recurrent state cannot go back that far.
            self._scored = None
            self._read(sequence := self.sequences.take(sequence.ids, None))
        return sequence
