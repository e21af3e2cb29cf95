"""Writing one text, in plain steps or in rounds of speculation.

Each step leaves the next its input on the device, so the host only has to stay ahead. It does not
know how many drafts the steps under way will accept, and so works with bounds.
"""

from collections import deque
from dataclasses import replace

from cuqmv._models.decoder import Step
from cuqmv._models.engine import Engine
from cuqmv._models.memory import STEP_TOKENS
from cuqmv._models.payoff import Payoff
from cuqmv._models.text import Text
from cuqmv._runtime.queue import Work

_MOST_DRAFTS = STEP_TOKENS - 1
_RECENT, _MOST_RARE = 48, 2  # With more rare tokens, wrong drafts cost what a short head saves.


class Writer:
    """It lasts as long as its text keeps its sequence. The engine must be active."""

    def __init__(self, engine: Engine, text: Text, speculate: int | None) -> None:
        self._engine, self._text, self._queue = engine, text, engine.room.queue
        self._plain = Step(engine.decoder.sampler.filters(text.request.sampling))
        drafter = engine.decoder.drafter
        self._drafts = _MOST_DRAFTS * drafter.is_default if speculate is None else speculate
        self._drafts = min(self._drafts, _MOST_DRAFTS)
        full = replace(self._plain, checks=self._drafts, drafts=self._drafts)
        full = replace(full, among=self._among(text.request.prompt) if self._drafts else None)
        self._payoff, steps = None, [self._plain, full]
        if self._drafts and speculate is None:
            cost = engine.decoder.cost(full) / engine.decoder.cost(self._plain)
            self._payoff = Payoff(cost, self._queue.depth)
            steps += [
                replace(full, checks=0),
                replace(self._plain, is_read=not drafter.can_catch_up),
            ]
        for step in steps:  # They are prepared now, so that no compiling interrupts the text.
            engine.runner.prepare(step)

        text.start()
        self._under_way: deque[tuple[Step, Work]] = deque()
        self._last = replace(self._plain, is_read=True)  # The drafter has read the prompt.
        self._read_tokens = len(text.sequence.ids)
        self._launch(replace(self._next_step(), runs_layers=False))

    def wait_for_step(self) -> tuple[Step, int]:
        """The text takes the tokens of the next step. Gives that step, and their number."""
        engine, text = self._engine, self._text
        if not self._under_way and engine.loaded != [text.sequence]:  # Another has had a turn.
            engine.load([text.sequence])
            self._last = replace(self._last, drafts=0, is_read=self._last.feeds_drafter)
        while engine.loaded == [text.sequence] and len(self._under_way) < self._queue.depth:
            if self._most_coming >= text.missing:
                break
            if (step := self._next_step()).feeds_drafter and not self._last.feeds_drafter:
                if self._under_way:  # The drafter needs tokens that the host has not seen yet.
                    break
                engine.catch_up(text.sequence, self._read_tokens)
            self._launch(step)

        step, wait = self._under_way.popleft()
        wait()
        count = text.collect()
        if step.feeds_drafter:
            self._read_tokens = len(text.sequence.ids)
        if self._payoff:
            self._payoff.count(count, was_round=step.checks > 0)
        return step, count

    @property
    def _most_coming(self) -> int:
        return sum(1 + step.checks for step, _ in self._under_way)

    def _next_step(self) -> Step:
        most_length = len(self._text.sequence.ids) + self._most_coming + 1 + self._last.drafts
        if most_length + self._drafts > self._engine.room.context:
            self._drafts = 0  # A round could run past the context.
        if not self._drafts:
            return self._plain
        if self._payoff and not self._payoff.pays:
            return replace(self._plain, is_read=not self._engine.decoder.drafter.can_catch_up)
        among = self._among(self._text.sequence.ids)
        return replace(self._plain, checks=self._last.drafts, drafts=self._drafts, among=among)

    def _among(self, ids: list[int]) -> int | None:
        """Drafts keep to the common tokens while the text nearly does."""
        if common := self._engine.decoder.drafter.common_tokens:
            return common if sum(id >= common for id in ids[-_RECENT:]) <= _MOST_RARE else None
        return None

    def _launch(self, step: Step) -> None:
        work, ahead = self._engine.runner.prepare(step), self._most_coming + step.checks
        for_drafter = ahead + max(step.drafts, 1) if step.feeds_drafter else None
        self._engine.reserve(self._text.sequence, ahead, for_drafter)
        work()
        self._under_way.append((step, self._queue.mark()))
        self._last = step
