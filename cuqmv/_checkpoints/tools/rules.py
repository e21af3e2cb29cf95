"""Settings that apply to some layers only, chosen by a layer's name or by a regular expression."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Generic, TypeVar

from cuqmv._checkpoints.files import CheckpointError, File, quoted

_MATCH_SECONDS = 0.5  # For one pattern on one name. Patterns come from files.
_MOST_REPEATS = 10_000  # The regex package unrolls counted repeats as it compiles.
_MOST_SECOND_LOOKS = 1_000_000

# transformers moves the modules of a multimodal model between these as it loads and saves.
_PREFIXES = "model.language_model.", "language_model.model.", "language_model.", "model.", ""

Value = TypeVar("Value")


class PatternError(CheckpointError):
    """It concerns the whole model, and not the layer that met it."""


class Rules(Generic[Value]):
    """Patterns with a value each, in their order of priority. A pattern matches a name's start.

    Tools write a rule for each of 10,000 layers, so not every rule is tried on every layer. One
    that spells out a layer's name is filed under that name, and the others under the block and
    expert numbers that they ask for.
    """

    def __init__(
        self, file: File, rules: Iterable[tuple[str, Value]], layers: Collection[str]
    ) -> None:
        self._file, self._rules = file, list(rules)
        self._compiled: dict[str, Any] = {}
        self._by_name: dict[str, int] = {}
        self._by_numbers: dict[tuple[str, ...], list[int]] = {}
        self._second_looks = _MOST_SECOND_LOOKS
        stems = {_stem(name) for name in layers}
        for index, (pattern, _) in enumerate(self._rules):
            name = re.sub(r"^\^?(\.\*)?|(\.\*)?\$?$|\\(?=[._-])", "", pattern)
            if _stem(name) in stems:
                self._by_name.setdefault(name, index)
            else:
                self._by_numbers.setdefault(_numbers_asked_for(pattern), []).append(index)

    def first(self, name: str) -> Value | None:
        """Of the rules that are filed where this name looks."""
        numbers = re.findall(r"\d+", name)[:4]
        keys = {key for size in range(5) for key in itertools.combinations(numbers, size)}
        own = self._by_name.get(name, len(self._rules))
        for index in sorted(i for key in keys for i in self._by_numbers.get(key, ()) if i < own):
            if self._matches(self._rules[index][0], name):
                return self._rules[index][1]
        return self._rules[own][1] if own < len(self._rules) else None

    def candidates(self, name: str, default: Value | None) -> Iterator[Value]:
        """The likeliest first. The caller takes the first that fits the layer's tensors."""
        others = [prefix + _stem(name) for prefix in _PREFIXES]
        if (own := self.first(name)) is not None:
            yield own
        else:
            yield from (found for other in others if (found := self.first(other)) is not None)
            yield from [] if default is None else [default]
        for other, (pattern, value) in itertools.product(others, self._rules):
            if not self._second_looks:
                return
            self._second_looks -= 1
            if self._matches(pattern, other):
                yield value

    def _matches(self, pattern: str, name: str) -> bool:
        if pattern not in self._compiled:
            self._compiled[pattern] = self._compile(pattern)
        try:
            return bool(self._compiled[pattern].match(name, timeout=_MATCH_SECONDS))
        except TimeoutError:
            problem = f"takes too long to match {quoted(name)}; the limit is {_MATCH_SECONDS} s"
            raise self._error(pattern, problem) from None

    def _compile(self, pattern: str) -> Any:
        import regex  # Few files have patterns, and it takes as long to import as all the readers.

        counts = re.findall(r"\{\s*0*(\d{1,9})", pattern)
        if math.prod(max(int(count), 1) for count in counts) > _MOST_REPEATS:
            raise self._error(pattern, f"counts too many repeats; the limit is {_MOST_REPEATS}")
        try:
            return regex.compile(pattern, cache_pattern=False)
        except (regex.error, ValueError, OverflowError, RecursionError) as error:
            raise self._error(pattern, f"is damaged ({quoted(str(error))})") from error

    def _error(self, pattern: str, problem: str) -> PatternError:
        return PatternError(*self._file.error(f"the pattern {quoted(pattern)} {problem}").args)


def _stem(name: str) -> str:
    return next(name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix))


def _numbers_asked_for(pattern: str) -> tuple[str, ...]:
    """Those that stand alone between dots, outside any brackets or choice."""
    bare = re.sub(r"\([^()]*\)|\[[^][]*\]", "_", pattern)
    if "|" in bare or "(" in bare:
        return ()
    return tuple(re.findall(r"(?<=\.)\d+(?=\\\.|\.[a-z]|\$)", bare)[:4])
