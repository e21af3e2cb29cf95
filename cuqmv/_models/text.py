"""One text that is being written: what was asked for, and how far it has come."""

from typing import NamedTuple

from cuqmv._backends.operations.sample import NOT_FINITE, Sampling
from cuqmv._models.engine import Engine
from cuqmv._models.sequences import Sequence


class Request(NamedTuple):
    prompt: list[int]
    max_tokens: int  # They fit the context, since the last is not cached.
    sampling: Sampling
    stop: frozenset[int]


class Text:
    """If it loses its sequence, it is written again from its start, and gives no token twice."""

    sequence: Sequence

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self.request = engine, request
        self.given = 0  # The tokens that the caller has got.
        self.reason: str | None = None

    @property
    def has_sequence(self) -> bool:
        return hasattr(self, "sequence") and self.sequence.claim is self

    @property
    def missing(self) -> int:
        """The most tokens that steps still have to give."""
        return len(self.request.prompt) + self.request.max_tokens - len(self.sequence.ids)

    @property
    def waiting(self) -> int:
        """The tokens that steps have given, and that the caller has not got."""
        return len(self.sequence.ids) - len(self.request.prompt) - self.given

    @property
    def has_token(self) -> bool:
        return self.waiting > 0

    def start(self) -> None:
        self.sequence = self._engine.sequences.take(self.request.prompt, self)
        self._engine.read_prompt(self.sequence, self.request.sampling)

    def collect(self) -> int:
        """Takes the tokens of a step that has ended, and gives their number."""
        tokens = self._engine.decoder.sampler.collect(self.sequence.slot, len(self.sequence.ids))
        self.sequence.ids += tokens
        return len(tokens)

    def give(self) -> int | None:
        """The next token, which it must have, or None if the text ends before that one."""
        position = len(self.request.prompt) + self.given
        if not self.request.max_tokens:
            self.end("length")
            return None
        if (token := self.sequence.ids[position]) == NOT_FINITE:
            raise RuntimeError(
                f"the logits for position {position} are not finite; a weight of the model is "
                "probably infinite or NaN"
            )
        if token in self.request.stop:
            self.end("stop")
            return None
        self.given += 1
        if self.given == self.request.max_tokens:
            self.end("length")
        return token

    def end(self, reason: str) -> None:
        self.reason = reason
        self.release()

    def release(self) -> None:
        if self.has_sequence:
            self.sequence.claim = None
