"""Guessing that a text goes on as it did the last time that it ended in the same tokens."""

from collections.abc import Iterable

_LENGTHS = 3, 2, 1  # Of the endings that are looked for.


class Lookup:
    def __init__(self, ids: Iterable[int]) -> None:
        self._ids: list[int] = []
        self._after: dict[tuple[int, ...], int] = {}  # The position after each run of tokens.
        for id in ids:
            self.append(id)

    def __len__(self) -> int:
        return len(self._ids)

    def append(self, id: int) -> None:
        for length in _LENGTHS:
            self._after[tuple(self._ids[-length:])] = len(self._ids)
        self._ids.append(id)

    def guess(self, count: int) -> list[int]:
        """So many tokens, or none."""
        for length in _LENGTHS:
            if at := self._after.get(tuple(self._ids[-length:])):
                return (self._ids[at : at + count] * count)[:count]  # It may be a short cycle.
        return []
