"""The iterator that `Model.generate_many` gives. A step has one token of each running text."""

from collections import deque
from typing import Self

from cuqmv._models.arguments import check_integer
from cuqmv._models.decoder import Step
from cuqmv._models.engine import Engine
from cuqmv._models.sampler import Filters
from cuqmv._models.text import Request, Text
from cuqmv._runtime.queue import Work

# One SM reads about twice its share of the memory's bandwidth, so the longest text holds up a step
# only beyond twice the mean. Launching more blocks costs as much as reading so many further tokens.
_SKEW, _SKEW_TOKENS = 2, 1024


def _is_skewed(lengths: list[int], rows: int) -> bool:
    return max(lengths) > _SKEW * sum(lengths) / rows + _SKEW_TOKENS


class Batch:
    """Pairs of a prompt's index and its text's next token, as they are written.

    `reasons` has "stop" or "length" for the index of each text that has ended.
    """

    def __init__(self, engine: Engine, requests: list[Request]) -> None:
        self._engine, self._queue = engine, engine.room.queue
        self._texts = [Text(engine, request) for request in requests]
        self._waiting = deque(range(len(requests)))
        self._running: list[int] = []
        self._most_running = engine.room.sequences
        self._under_way: deque[tuple[list[int], Work]] = deque()
        self._ready: deque[int] = deque()  # These texts have a token for the caller.
        self._failure: str | None = None
        self.reasons: dict[int, str] = {}

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, int]:
        with self._engine.lock:
            try:
                while self._ready or self._running or self._waiting:
                    if not self._ready:
                        with self._engine.active():
                            self._advance()
                    elif (token := self._give(index := self._ready.popleft())) is not None:
                        return index, token
            except BaseException:
                self.close()
                raise
            failure, self._failure = self._failure, None
            raise MemoryError(failure) if failure else StopIteration

    def end(self, index: int) -> None:
        """End one text here, as a stop token would."""
        with self._engine.lock:
            text = self._texts[check_integer(index, "index", 0, len(self._texts) - 1)]
            text.end("stop")
            self.reasons[index] = "stop"

    def close(self) -> None:
        """End all texts here, and free their places in the cache."""
        with self._engine.lock:
            for index in self._running:
                self._texts[index].release()
            self._running, self._waiting, self._ready, self._failure = [], deque(), deque(), None

    def _give(self, index: int) -> int | None:
        text = self._texts[index]
        token = text.give() if text.has_sequence and text.has_token else None
        if text.reason:
            self.reasons[index] = text.reason
        return token

    def _advance(self) -> None:
        """The running texts change only while no step is under way."""
        self._engine.score_from(None)
        try:
            if self._under_way or not self._regroup():
                self._launch_steps()
        except MemoryError as error:
            self._give_up(error)
        if self._under_way:
            indices, wait = self._under_way.popleft()
            wait()
            self._ready += [index for index in indices if self._texts[index].has_sequence]
            for index in self._ready:
                self._texts[index].collect()

    def _regroup(self) -> bool:
        """Gives whether it has started a text."""
        texts = self._texts
        unfinished = [index for index in self._running if not texts[index].reason]
        ended = len(self._running) - len(unfinished)
        self._running = [index for index in unfinished if texts[index].has_sequence]
        self._most_running = min(self._most_running + ended, self._engine.room.sequences)
        if lost := [index for index in unfinished if index not in self._running]:
            # Memory has run short, so no text starts until another has ended.
            self._most_running = max(len(self._running), 1)
            self._waiting.extendleft(reversed(lost))
        while self._waiting and len(self._running) < self._most_running:
            if not (text := texts[index := self._waiting.popleft()]).reason:
                self._running.append(index)
                ending = self._engine.runner.prepare(Step(self._filters, runs_layers=False))
                text.start()
                ending()
                self._under_way.append(([index], self._queue.mark()))
                return True
        return False

    def _launch_steps(self) -> None:
        engine, texts = self._engine, [self._texts[index] for index in self._running]
        if not texts:
            return
        sequences = [text.sequence for text in texts]
        rows = min(engine.room.padded(len(texts)), engine.room.sequences)
        step = Step(self._filters, rows, _is_skewed([len(s.ids) for s in sequences], rows))
        while len(self._under_way) < self._queue.depth:
            ahead = len(self._under_way)
            for text in texts:
                if text.has_sequence and text.missing > ahead:
                    engine.reserve(text.sequence, ahead)
            if not all(text.has_sequence and text.missing > ahead for text in texts):
                return
            if not ahead:
                engine.load(sequences, rows)
            elif engine.loaded != sequences:  # Another text has had a turn.
                return
            engine.runner.prepare(step)()
            self._under_way.append((self._running, self._queue.mark()))

    def _give_up(self, error: MemoryError) -> None:
        """A text has found too little memory even alone. The others end before that is reported."""
        alone = [index for index in self._running if self._texts[index].has_sequence]
        if len(alone) != 1:
            raise error
        self._texts[alone[0]].release()
        self._running = [index for index in self._running if index != alone[0]]
        self._failure = self._failure or f"prompt {alone[0]}: {error}"

    @property
    def _filters(self) -> Filters:
        return self._engine.decoder.sampler.filters(self._texts[0].request.sampling)
