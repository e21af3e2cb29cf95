"""Reading prompts and writing texts, for several sequences that take turns at one decoder."""

import threading
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.sample import MAILBOX_TOKENS, NOT_FINITE, Sampling, cuts_off
from cuqmv._models.decoder import CHUNK_TOKENS, STEP_TOKENS, Decoder, PassKind
from cuqmv._models.drafting import Lookup
from cuqmv._models.runner import Runner
from cuqmv._models.sequences import Claim, Sequence, Sequences
from cuqmv._runtime.queue import Queue

_STEP = PassKind(1, logit_rows=1, samples=True)


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int  # They fit the context, since the last is not cached.
    sampling: Sampling
    stop: frozenset[int]
    guesses: int


class Engine:
    """Threads and generators are served in turn, a token at a time, each on its own sequence."""

    def __init__(self, decoder: Decoder, runner: Runner, queue: Queue) -> None:
        self._decoder, self._runner, self._queue = decoder, runner, queue
        self.context, self.vocabulary = decoder.context, decoder.vocabulary
        self._sequences, self.lock = Sequences(decoder.stores), threading.RLock()
        self._latest: Sequence | None = None  # `forward` goes on with this one.
        self._loaded: Sequence | None = None  # The decoder's input is that of this one's next step.
        steps = [_STEP, _STEP._replace(cuts_off=True)]
        runner.prepare_later([*steps, *map(PassKind, decoder.sizes)])

    @property
    def length(self) -> int:
        return self._latest.length if self._latest else 0

    def reset(self) -> None:
        with self.lock:
            self._latest = None

    def forward(self, ids: list[int], logits: Array) -> None:
        with self.lock, self._queue.active():
            sequence = self._latest = self._latest or self._sequences.take([], None)
            sequence.claim = None  # A generator that was writing it will start again.
            del sequence.chunks[sequence.length // CHUNK_TOKENS :]
            for first in range(0, len(ids), CHUNK_TOKENS):
                chunk, out = ids[first : first + CHUNK_TOKENS], logits[first:][:CHUNK_TOKENS]
                rows, start = self._decoder.rows_for(len(chunk)), sequence.length + first
                if rows <= STEP_TOKENS:
                    self._run(PassKind(rows, logit_rows=rows), sequence, start, chunk)
                    out[...] = self._decoder.logits[:rows]
                else:
                    self._run(PassKind(rows), sequence, start, chunk)
                    self._runner.run(self._decoder.head(rows, out))
            self._queue.mark()()
            sequence.length += len(ids)

    def generate(self, request: Request) -> Iterator[int]:
        claim, sequence, done = Claim(), None, 0
        while sequence is None or done < request.max_tokens:
            with self.lock, self._queue.active():
                if sequence is None or sequence.claim is not claim:
                    # A text that has lost its sequence is written again from its start.
                    sequence = self._read_prompt(request, claim)
                    tokens = islice(self._write(request, sequence), done, None)
                token = next(tokens) if request.max_tokens else None
                is_last = token is None or token in request.stop
                done += not is_last
                # The sequence holds all of the text but its last token.
                self._latest, sequence.length = sequence, len(request.prompt) + done - 1
                if is_last or done == request.max_tokens:
                    sequence.claim = None
            if token == NOT_FINITE:
                raise RuntimeError(
                    f"the logits for position {sequence.length} are not finite; a weight of the "
                    "model is probably infinite or NaN"
                )
            if token is None or is_last:
                return
            yield token

    def _read_prompt(self, request: Request, claim: Claim) -> Sequence:
        """It ends by sampling the first token."""
        prompt, (step, check) = request.prompt, _steps(request)
        *chunks, last = (prompt[i : i + CHUNK_TOKENS] for i in range(0, len(prompt), CHUNK_TOKENS))
        for kind in step, check:  # They are prepared now, so that no compiling interrupts the text.
            self._runner.prepare(kind)
        self._latest, sequence = None, self._sequences.take(chunks, claim)
        settings = np.frombuffer(bytes(request.sampling), np.uint8)
        self._queue.write(self._decoder.sampling[sequence.slot], settings)
        for index in range(len(sequence.chunks), len(chunks)):
            self._run(PassKind(CHUNK_TOKENS), sequence, index * CHUNK_TOKENS, chunks[index])
            sequence.chunks.append(chunks[index])
        rows = self._decoder.rows_for(len(last))
        self._run(PassKind(rows), sequence, len(prompt) - len(last), last)
        self._runner.prepare(step._replace(rows=rows, runs_layers=False))()
        self._loaded = sequence
        return sequence

    def _write(self, request: Request, sequence: Sequence) -> Iterator[int]:
        """The engine must be active whenever the result is asked for a token."""
        (step, check), end = _steps(request), len(request.prompt) + request.max_tokens
        if check != step:
            return self._guessing(sequence, Lookup(request.prompt), end, step, check)
        return self._running_ahead(sequence, len(request.prompt), end, step)

    def _running_ahead(
        self, sequence: Sequence, first: int, end: int, step: PassKind
    ) -> Iterator[int]:
        """Each step leaves the next its input, so the host only has to stay ahead."""
        marks, depth = deque([self._queue.mark()]), self._queue.depth
        for position in range(first, end):
            if not marks and self._loaded is not sequence:  # Another sequence has had a turn.
                self._run(step, sequence, position - 1, [self._sampled(sequence, position - 1)])
                marks.append(self._queue.mark())
            while self._loaded is sequence and len(marks) < min(depth, end - position):
                self._sequences.reserve(sequence, position + len(marks) - 1, position + len(marks))
                self._runner.prepare(step)()
                marks.append(self._queue.mark())
            marks.popleft()()
            yield self._sampled(sequence, position)

    def _guessing(
        self, sequence: Sequence, text: Lookup, end: int, step: PassKind, check: PassKind
    ) -> Iterator[int]:
        """A sample counts if all guesses before it were right."""
        guesses: list[int] = []
        while True:
            self._queue.mark()()
            for guess in [*guesses, None]:
                text.append(token := self._sampled(sequence, len(text)))
                yield token
                if token != guess:
                    break
            guesses = text.guess(check.rows - 1) if len(text) + check.rows <= end else []
            self._run(check if guesses else step, sequence, len(text) - 1, [token, *guesses])

    def _sampled(self, sequence: Sequence, position: int) -> int:
        return int(self._decoder.mailboxes[sequence.slot, position % MAILBOX_TOKENS])

    def _run(self, kind: PassKind, sequence: Sequence, start: int, ids: list[int]) -> None:
        work, padding = self._runner.prepare(kind), kind.rows - len(ids)
        self._sequences.reserve(sequence, start, start + len(ids))
        self._loaded = sequence if kind.samples else None
        given = start, sequence.slot, padding, *[0] * padding, *ids
        self._queue.write(self._decoder.input, np.array(given, np.int32))
        work()


def _steps(request: Request) -> tuple[PassKind, PassKind]:
    """The step of one token, and the step that checks guesses."""
    step = _STEP._replace(cuts_off=cuts_off(request.sampling))
    rows = max(min(1 + request.guesses, STEP_TOKENS, request.max_tokens), 1)
    return step, step._replace(rows=rows, logit_rows=rows)
