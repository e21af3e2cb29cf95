"""The iterator that `Model.generate` gives."""

from collections import deque
from typing import Self

from cuqmv._models.engine import Engine
from cuqmv._models.text import Request, Text
from cuqmv._models.writer import Writer


class Tokens:
    """The tokens of one text, as they are written.

    `reason` is None until the text has ended, and then "stop" or "length". So far, `rounds` passes
    of the model have given tokens, and have accepted `accepted` of `drafted` drafts.
    """

    def __init__(
        self, engine: Engine, request: Request, speculate: int | None, overflow: str | None
    ) -> None:
        """`overflow` is the message of an error for a text that reaches its length."""
        self._engine, self._text = engine, Text(engine, request)
        self._speculate, self._overflow, self._is_closed = speculate, overflow, False
        self._drafts_behind: deque[int] = deque()  # For each token that the latest round has left.
        self.drafted = self.accepted = self.rounds = 0

    @property
    def reason(self) -> str | None:
        return self._text.reason

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> int:
        if self._is_closed:
            raise StopIteration
        token = None
        try:
            if not self.reason:
                with self._engine.active():
                    token = self._write()
        finally:
            if token is None:
                self.close()
        if token is not None:
            return token
        if self._overflow and self.reason == "length":
            raise ValueError(self._overflow)
        raise StopIteration

    def close(self) -> None:
        """End the text here, and free its place in the cache."""
        with self._engine.lock:
            self._is_closed = True
            self._text.release()

    def _write(self) -> int | None:
        engine, text = self._engine, self._text
        engine.score_from(None)
        if not text.has_sequence:
            self._writer = Writer(engine, text, self._speculate)
        while not text.has_token:
            step, count = self._writer.wait_for_step()
            self._drafts_behind = deque([1] * (count - 1) + [step.checks - (count - 1)])
            while len(self._drafts_behind) > max(text.waiting, 0):  # Those were given before.
                self._drafts_behind.popleft()
            self.rounds += text.has_token
        # Counts go by tokens, so that they leave out what a round has made past the text's end.
        self.drafted += self._drafts_behind.popleft()
        self.accepted += bool(self._drafts_behind)
        token = text.give()
        engine.score_from(text.sequence, len(text.request.prompt) + text.given - 1)
        return token
