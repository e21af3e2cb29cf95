"""The text in a decoder's cache, and the ways of adding to it."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array
from cuqmv._models.attention import STEP_TOKENS
from cuqmv._models.decoder import PIECE_TOKENS, Decoder
from cuqmv._models.lookup import Lookup
from cuqmv._models.runner import CpuRunner, GpuRunner, Operation
from cuqmv._models.sampling import NOT_FINITE, Sampling
from cuqmv._runtime.queue import Queue, Work


class _Pass(NamedTuple):
    tokens: int
    rows: int = 0  # How many of the last get logits.
    picks: bool = False
    cuts_off: bool = False


class Text:
    """A pass of a few tokens is a step, and is replayed as one graph. Longer ones are launched."""

    def __init__(self, decoder: Decoder, runner: CpuRunner | GpuRunner, queue: Queue) -> None:
        self._decoder, self._runner, self._queue = decoder, runner, queue
        self.context, self.vocabulary = decoder.context, decoder.vocabulary
        self._steps: dict[_Pass, Work] = {}
        self.length = 0  # The cache may hold more, which no token will see.
        # The start of the last prompt, in whole pieces. Other cuts would have given other bits.
        self._pieces: list[Sequence[int]] = []

    def forward(self, ids: Sequence[int], logits: Array) -> None:
        decoder = self._decoder
        del self._pieces[self.length // PIECE_TOKENS :]
        with self._queue.active():
            for first in range(0, len(ids), PIECE_TOKENS):
                piece, rows = ids[first : first + PIECE_TOKENS], logits[first:][:PIECE_TOKENS]
                if len(piece) <= STEP_TOKENS:
                    self._run(_Pass(len(piece), len(piece)), self.length + first, piece)
                    rows[...] = decoder.logits[: len(piece)]
                else:
                    self._run(_Pass(len(piece)), self.length + first, piece)
                    self._runner.run([decoder.head(len(piece), rows)])
            self._queue.mark()()
        self.length += len(ids)

    def write(
        self, prompt: list[int], count: int, sampling: Sampling, guesses: int
    ) -> Iterator[int]:
        """The `count` tokens after `prompt`, which must fit. The last is not put into the cache."""
        cuts_off = sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)
        step, end = _Pass(1, 1, picks=True, cuts_off=cuts_off), len(prompt) + count
        width = min(1 + guesses, STEP_TOKENS, count)
        check = step._replace(tokens=width, rows=width)
        with self._queue.active():
            for each in step, check:  # Now, so that compiling does not interrupt the text.
                self._step(each)
            self._queue.write(self._decoder.sampling, np.frombuffer(bytes(sampling), np.uint8))
            self._read(prompt, step)
        if width > 1:
            picks = self._guessing(Lookup(prompt), end, step, check)
        else:
            picks = self._running_ahead(len(prompt), end, step)
        for position, token in enumerate(picks, len(prompt)):
            if token == NOT_FINITE:
                raise RuntimeError(
                    f"the logits for position {position} are not finite; a weight of the model "
                    "is probably infinite or NaN"
                )
            self.length = position
            yield token

    def _read(self, prompt: list[int], step: _Pass) -> None:
        """Its last piece ends as `step` does."""
        *pieces, last = (prompt[i : i + PIECE_TOKENS] for i in range(0, len(prompt), PIECE_TOKENS))
        self.length = 0
        for index, piece in enumerate(pieces):
            if self._pieces[index : index + 1] != [piece]:
                del self._pieces[index:]
                self._run(_Pass(len(piece)), index * PIECE_TOKENS, piece)
                self._pieces.append(piece)
        del self._pieces[len(pieces) :]
        self._run(step._replace(tokens=len(last)), len(prompt) - len(last), last)

    def _running_ahead(self, first: int, end: int, step: _Pass) -> Iterator[int]:
        """Each step leaves the next its input, so the host only has to stay ahead."""
        queue = self._queue
        with queue.active():
            marks = deque([queue.mark()])
        for position in range(first, end):
            with queue.active():
                while len(marks) < min(queue.depth, end - position):
                    self._steps[step]()
                    marks.append(queue.mark())
                marks.popleft()()
            yield int(self._decoder.picks[position])

    def _guessing(self, text: Lookup, end: int, step: _Pass, check: _Pass) -> Iterator[int]:
        """A pick counts if all guesses before it were right."""
        guesses: list[int] = []
        while True:
            with self._queue.active():
                self._queue.mark()()
            for guess in [*guesses, None]:
                text.append(token := int(self._decoder.picks[len(text)]))
                yield token
                if token != guess:
                    break
            if len(text) == end:
                return
            guesses = text.guess(check.tokens - 1) if len(text) + check.tokens <= end else []
            with self._queue.active():
                self._run(check if guesses else step, len(text) - 1, [token, *guesses])

    def _run(self, kind: _Pass, start: int, ids: Sequence[int]) -> None:
        self._queue.write(self._decoder.input, np.array([start, *ids], np.int32))
        if kind.tokens <= STEP_TOKENS:
            self._step(kind)()
        else:
            self._runner.run(self._operations(kind))

    def _step(self, kind: _Pass) -> Work:
        if kind not in self._steps:
            self._steps[kind] = self._runner.capture(self._operations(kind))
        return self._steps[kind]

    def _operations(self, kind: _Pass) -> Iterator[Operation]:
        decoder, logits = self._decoder, self._decoder.logits[: kind.rows]
        yield from decoder.layers(kind.tokens)
        if kind.rows:
            yield decoder.head(kind.tokens, logits)
        if kind.picks:
            yield decoder.pick(kind.tokens, logits, kind.cuts_off)
