"""Ending a stream of text at a stop string, wherever its tokens are cut."""

from collections.abc import Iterable, Iterator
from typing import Any

import regex


def check_stop(stop: Any) -> list[str]:
    """A single string is one stop string, and not a list of its characters."""
    words = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(word, str) for word in words):
        raise TypeError(f"stop is {stop!r:.80}; it must list strings")
    if "" in words:
        raise ValueError("stop holds an empty string, which would end every text at once")
    return words


def cut_at(pieces: Iterable[str], stop: list[str]) -> Iterator[str]:
    """The text before the stop string that starts first. Only a possible start is held back."""
    pattern, held = regex.compile("|".join(map(regex.escape, stop))), ""
    for piece in pieces:
        held += piece
        tries = (pattern.match(held, start, partial=True) for start in range(len(held) + 1))
        found = next(filter(None, tries))  # At the end, the empty text is a partial match.
        if found.start():
            yield held[: found.start()]
        if not found.partial:
            return
        held = held[found.start() :]
    if rest := pattern.split(held, 1)[0]:
        yield rest
