"""The tokens that give a chat its structure, and the masking that keeps them out of its texts.

Before a template sees a text, characters of the markers in it are swapped for stand-ins that the
chat does not use. The result is cut at the markers that remain, which are the template's own. The
stretches between them get their characters back, and are encoded as plain text.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from cuqmv._models.tokenizer.vocabulary import Added, Vocabulary

_BARS = "|\N{FULLWIDTH VERTICAL LINE}"
_BRACKETS = f"<>[]{_BARS}"
_TAG = re.compile(r"<[^<>\s]{1,64}>|\[[^\[\]\s]{1,64}\]")
# A template can put such a token together from pieces, as in '<|' + role + '|>'.
_LOOKS_STRUCTURAL = re.compile(
    rf"<[{_BARS}].+>|<.+[{_BARS}]>|"
    r"(?i:[<\[].*(system|user|assistant|developer|tool|think|turn|inst).*[>\]])"
)
_FIRST_STAND_IN = 0x17000  # Tangut: printable, so that repr keeps it, and without case.


def any_of(words: Iterable[str]) -> re.Pattern[str]:
    """One group, which takes the longest of the words."""
    longest_first = sorted(words, key=lambda word: (-len(word), word))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Markers:
    """Every special token, and each other token that templates use for structure.

    `written` is the source of the templates, and a sample of what they write.
    """

    def __init__(self, vocabulary: Vocabulary, written: str) -> None:
        self._vocabulary = vocabulary
        self.tokens = {
            word: token
            for word, token in vocabulary.added.items()
            if word.strip() and (token.special or _is_structural(word, written))
        }
        tags = set(_TAG.findall(written)) - vocabulary.added.keys()
        for tag in filter(_LOOKS_STRUCTURAL.fullmatch, tags):  # Merges may make it one token.
            for id in vocabulary.encode(tag):
                if vocabulary.piece(id) == tag.encode():
                    self.tokens[tag] = Added(id, special=False)
        self.pattern, self._words = any_of(self.tokens), frozenset(self.tokens)
        self._by_id = {token.id: word for word, token in self.tokens.items()}
        # A template may look for such a tag in a text, so it has to stay as it is.
        joined = "\n".join(self.tokens)
        self.plain_tags = frozenset(tag for tag in tags if tag not in joined)
        # A template may put brackets round a name. It must still find the names that it knows.
        known = set(re.findall(r"['\".]([\w/]+)", written))
        bracketed = [word for word in self.tokens if _TAG.fullmatch(word)]
        self.names = {
            name for w in bracketed for name in (w[1:-1], w.strip(_BRACKETS)) if name
        } - known

    def count(self, text: str) -> Counter[str]:
        return Counter(self.pattern.findall(text))

    def encode(self, text: str, mask: "Mask") -> list[int]:
        """Only what `text` spells out becomes a marker, and never what `mask` has hidden in it."""
        if mask.restore(text) == text:
            ids = self._vocabulary.encode(text)
            # A normalizer can make a marker of other characters, such as full-width ones.
            if Counter(self._by_id[id] for id in ids if id in self._by_id) <= self.count(text):
                return ids
        ids, parts = [], self.pattern.split(text)
        tokens = [None, *(self.tokens[word] for word in parts[1::2]), None]
        for stretch, before, after in zip(parts[::2], tokens, tokens[1:], strict=False):
            stretch = stretch.lstrip() if before and before.rstrip else stretch
            stretch = stretch.rstrip() if after and after.lstrip else stretch
            ids += self._as_text(mask.restore(stretch), first=not before)
            ids += [after.id] if after else []
        return ids

    def _as_text(self, text: str, first: bool) -> list[int]:
        ids = []
        for id in self._vocabulary.encode_without(text, self._words, first):
            word = self._by_id.get(id)  # Merges can lead to a marker too.
            is_unknown = word == self._vocabulary.words.get("unk_token") and str(word) not in text
            ids += self._vocabulary.spell(word) if word and not is_unknown else [id]
        return ids


def _is_structural(word: str, written: str) -> bool:
    """Added words, runs of signs and HTML tags that no template writes are ordinary text."""
    has_both = re.search(r"[^\W\d_]", word) and re.search(r"[^\w\s]", word)
    return bool(_LOOKS_STRUCTURAL.fullmatch(word) or (has_both and word in written))


class Mask:
    """The stand-ins of one chat. `used` holds all the text that the chat could come to have."""

    def __init__(self, markers: Markers, used: str) -> None:
        self._markers, self._stand_ins, taken = markers, dict[str, str](), set(used)
        unused = (chr(code) for code in range(_FIRST_STAND_IN, 0x110000))
        self._free = (
            c for c in unused if c.isprintable() and c not in taken and _json(c) not in used
        )

    def apply(self, value: Any, kept: re.Pattern[str], thorough: bool) -> Any:
        """Hide the markers in all strings of JSON data, except the words that `kept` matches.

        `thorough` hides every bracket as well. Then no marker can come of joining, trimming or
        editing the strings either.
        """
        if isinstance(value, list):
            return [self.apply(each, kept, thorough) for each in value]
        if isinstance(value, dict):
            pairs = (self.apply([key, each], kept, thorough) for key, each in value.items())
            return dict(pairs)
        if not isinstance(value, str):
            return value
        if thorough and value.strip() in self._markers.names:
            return self._hide(value)
        value = self._markers.pattern.sub(
            lambda found: found[0] if kept.fullmatch(found[0]) else self._hide(found[0]), value
        )
        if not thorough:
            return value
        parts = kept.split(value)
        parts[::2] = (self._swap(part, _BRACKETS) for part in parts[::2])
        return "".join(parts)

    def restore(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character).replace(_json(stand_in), _json(character))
        return text

    def _hide(self, word: str) -> str:
        """Both ends go, so that no marker that overlaps this one is left."""
        return self._swap(word, word.strip()[0] + word.strip()[-1] + _BRACKETS)

    def _swap(self, text: str, characters: str) -> str:
        for character in characters:
            if character in text:
                if character not in self._stand_ins:
                    if not (stand_in := next(self._free, None)):
                        raise ValueError("the chat uses every rare character; one must stay free")
                    self._stand_ins[character] = stand_in
                text = text.replace(character, self._stand_ins[character])
        return text


def _json(character: str) -> str:
    return json.dumps(character)[1:-1]
