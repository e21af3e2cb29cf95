"""SentencePiece's BPE, which a GGUF gives as scores and not as merges."""

import heapq
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from cuqmv._models.tokenizer.vocabulary import SPACE


class SentencePiece:
    """Joins the neighbours that make the best piece, and of equal ones the leftmost.

    A list of merges cannot say that, and real vocabularies give all runs of spaces one score.
    """

    def __init__(self, ids: Mapping[str, int], scores: Sequence[float]) -> None:
        self._ids, self._scores = ids, scores
        # No piece reaches across such a place, so words can be merged singly and remembered.
        joining = {each for word in ids for each in re.findall(f"(?s)(.){SPACE}", word)}
        self._word_start = re.compile(f"(?<![{re.escape(''.join({SPACE, *joining}))}])(?={SPACE})")
        self._remembered = lru_cache(1 << 14)(self._merge)

    def pieces(self, text: str) -> list[str]:
        """Each is in the vocabulary, or else is a single character."""
        found = []
        for word in self._word_start.split(text):
            found += self._remembered(word) if len(word) < 32 else self._merge(word)
        return found

    def _merge(self, word: str) -> list[str]:
        # A piece is known by its start. `ends` has its end, or 0 once another has taken it in.
        ends, before = list(range(1, len(word) + 1)), list(range(-1, len(word)))
        pairs: list[tuple[float, int, int]] = []

        def offer(start: int) -> None:
            if start >= 0 and ends[start] < len(word):
                end = ends[ends[start]]
                if (id := self._ids.get(word[start:end])) is not None:
                    heapq.heappush(pairs, (-self._scores[id], start, end))

        for start in range(len(word)):
            offer(start)
        while pairs:
            _, start, end = heapq.heappop(pairs)
            middle = ends[start]
            if 0 < middle < end and ends[middle] == end:
                ends[start], ends[middle], before[end] = end, 0, start
                offer(before[start])
                offer(start)
        return [word[start:end] for start, end in enumerate(ends) if end]
