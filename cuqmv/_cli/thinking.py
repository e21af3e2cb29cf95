"""Telling a model's thinking from its answer, as the text comes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Qwen and DeepSeek, Gemma 4, and Mistral open and close their thinking so.
_TAGS = {"<think>": "</think>", "<|channel>thought": "<channel|>", "[THINK]": "[/THINK]"}
_CHANNEL = "<|channel|>"  # A reply of gpt-oss is several messages, and each names its channel.


class Piece(NamedTuple):
    text: str
    is_thinking: bool = False


def divide(reply: Iterable[str], prompt: str) -> Iterator[Piece]:
    """The reply without its tags. A template may have opened the thinking at the prompt's end."""
    reader = _Reader(reply)
    opened = next((tag for tag in _TAGS if prompt.rstrip().endswith(tag)), None)
    tag = reader.take([*_TAGS, _CHANNEL]) or opened
    if tag == _CHANNEL:
        while reader.has_more():
            header = "".join(reader.until("<|message|>"))
            if not reader.has_more() and " " in header:  # The model has left out that tag.
                yield Piece(header)
            is_answer = header.rpartition(_CHANNEL)[2].strip().startswith("final")
            yield from (Piece(text, not is_answer) for text in reader.until("<|end|>"))
        return
    if tag:
        reader.skip_newlines()
        yield from (Piece(text, True) for text in reader.until(_TAGS[tag]))
        reader.skip_newlines()
    yield from map(Piece, reader.rest())


def as_message(pieces: list[Piece]) -> dict[str, str]:
    """Each template decides for itself whether earlier thinking goes back to the model."""
    content = "".join(piece.text for piece in pieces if not piece.is_thinking)
    thinking = "".join(piece.text for piece in pieces if piece.is_thinking).strip()
    message = {"role": "assistant", "content": content}
    return message | {"reasoning_content": thinking} if thinking else message


class _Reader:
    """It reads no further ahead than it must, and finds a tag that is cut across pieces."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces, self._held = iter(pieces), ""

    def take(self, tags: list[str]) -> str | None:
        """Takes the tag that comes next, after any white space, if one does."""
        while any(tag.startswith(self._held.lstrip()) for tag in tags) and self._read():
            pass
        for tag in tags:
            if self._held.lstrip().startswith(tag):
                self._held = self._held.partition(tag)[2]
                return tag
        return None

    def has_more(self) -> bool:
        return bool(self._held) or self._read()

    def skip_newlines(self) -> None:
        while not self._held.lstrip("\n") and self._read():
            pass
        self._held = self._held.lstrip("\n")

    def until(self, tag: str) -> Iterator[str]:
        while tag not in self._held:
            text = self._held
            safe = next(i for i in range(len(text) + 1) if tag.startswith(text[i:]))
            if safe:
                yield text[:safe]
            self._held = text[safe:]
            if not self._read():
                break
        text, _, self._held = self._held.partition(tag)
        if text:
            yield text

    def rest(self) -> Iterator[str]:
        if self._held:
            yield self._held
        yield from self._pieces

    def _read(self) -> bool:
        self._held += (piece := next(self._pieces, ""))
        return bool(piece)
