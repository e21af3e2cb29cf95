"""The time and the memory that one rendering of a chat template may take."""

import sys
import time
from itertools import chain
from typing import Any, TypeVar

SECONDS, INPUT_PER_SECOND = 2.0, 100_000  # The processor time grows with the input.
PAIRS_PER_SECOND = 50_000  # Gemma 4's template looks at every pair of messages.
CHARACTERS, INPUT_FACTOR = 1 << 20, 16  # These bound one value, and the result.
VALUES_HELD = 16  # All live values together may be so many times as large as one.
INTEGER_BITS = 1024
ITEM = 8  # An item of a list counts as so many characters, beside its own.
_SMALL = 256  # The time limit alone bounds what strings of this size can add up to.
_VIEWS: tuple[type[Any], ...] = type({}.keys()), type({}.values()), type({}.items())
_COLLECTIONS: tuple[type[Any], ...] = list, tuple, dict, set, *_VIEWS

_T = TypeVar("_T")


class LimitError(ValueError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the model's chat template was stopped: {problem}")


class Budget:
    """A size counts what a value would print, so a list that holds another twice pays twice."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        # Templates cannot change a list or a dict, so a size holds while its value lives.
        self._known: dict[int, tuple[object, int]] = {}
        self._held, self._next_sweep = 0, 4 * CHARACTERS
        given = self.size(inputs)
        self.most = CHARACTERS + INPUT_FACTOR * given
        self._seconds = SECONDS + given / INPUT_PER_SECOND
        self._seconds += len(inputs["messages"]) ** 2 / PAIRS_PER_SECOND
        self._start, self._next_look = time.thread_time(), time.monotonic() + self._seconds

    def tick(self) -> None:
        """The processor's clock is slow to read, and cannot be ahead of the wall's."""
        if time.monotonic() > self._next_look:
            left = self._seconds - (time.thread_time() - self._start)
            if left <= 0:
                raise LimitError(f"it ran for {self._seconds:.1f} s, the limit for this chat")
            self._next_look = time.monotonic() + left

    def allow(self, size: float) -> None:
        if size > self.most:
            raise LimitError(
                f"it makes a value of more than {self.most} characters, the limit for this chat"
            )

    def allow_bits(self, bits: int) -> None:
        if bits > INTEGER_BITS:
            raise LimitError(f"it makes an integer of more than {INTEGER_BITS} bits, the limit")

    def count(self, value: _T) -> _T:
        """Every value that a template makes passes through here."""
        self.tick()
        if isinstance(value, int):
            self.allow_bits(value.bit_length())
            return value
        self.allow(size := self.size(value))
        if size > _SMALL:
            self._remember(value, size)
        if self._held > self._next_sweep:
            self._forget_dead_values()
        return value

    def size(self, value: Any) -> int:
        if isinstance(value, (str, bytes)):
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if known := self._known.get(id(value)):
            return known[1]
        if isinstance(value, range):
            return ITEM * len(value)
        if not isinstance(value, _COLLECTIONS):
            return 0
        items = chain(value, value.values()) if isinstance(value, dict) else value
        size = ITEM * len(value) + sum(map(self.size, items))
        self._remember(value, size)
        return size

    def _remember(self, value: object, size: int) -> None:
        if id(value) not in self._known:
            self._known[id(value)] = value, size
            self._held += size

    def _forget_dead_values(self) -> None:
        """Templates add to a long text again and again, and the old copies must not count."""
        unused = (object(), 0)
        only_here = sys.getrefcount(unused[0])
        for key in reversed([*self._known]):  # A list comes after its items, and frees them.
            if sys.getrefcount(self._known[key][0]) <= only_here:
                self._held -= self._known.pop(key)[1]
        self._next_sweep = 2 * self._held + 4 * CHARACTERS
        if self._held > VALUES_HELD * self.most:
            raise LimitError(
                f"it holds more than {VALUES_HELD * self.most} characters, the limit for this chat"
            )
