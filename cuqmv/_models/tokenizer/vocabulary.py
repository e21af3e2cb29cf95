"""What a GGUF's vocabulary and a folder's have in common, and the way from ids to text."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

SPACE = "▁"  # SentencePiece writes a space so.
# Byte-level BPE spells a visible byte as its Latin-1 letter, and the others from U+0100 onwards.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(0x100 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}
BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
# These special tokens divide a reply into thinking, tool calls and the answer, so a stream shows
# them. The first line is gpt-oss's, and the second Gemma 4's.
_DIVIDING = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"}
_DIVIDING |= {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
_DIVIDING |= {"<think>", "</think>", "[THINK]", "[/THINK]"}


class Added(NamedTuple):
    """A token that is cut out of a text before the rest is split and merged."""

    id: int
    special: bool
    lstrip: bool = False  # Whether it takes the white space before it.
    rstrip: bool = False


class Vocabulary(ABC):
    added: dict[str, Added]
    opening: list[int]  # The BOS, if texts start with one.
    opens_chats: bool  # Whether a chat gets `opening` where its template has not written it.
    adds_space: bool  # Whether encoding puts a space before a text, which decoding then drops.
    adds_space_after_special: bool
    templates: dict[str, str]  # By name: "default", and perhaps "tool_use".
    words: dict[str, str]  # What a template may name, such as `eos_token`.

    @cached_property
    def hidden(self) -> frozenset[int]:
        """A stream leaves these out."""
        # Where other tokens end a reply, <|end|> only ends one of its messages.
        divides = self.added.keys() & {"<|return|>", "<|flush|>"}
        shown = _DIVIDING | ({"<|end|>"} if divides else set())
        return frozenset(a.id for word, a in self.added.items() if a.special and word not in shown)

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Every added token in the text is recognized, and no BOS is added."""

    @abstractmethod
    def encode_without(self, text: str, left_out: frozenset[str], first: bool) -> list[int]:
        """Encode a stretch between added tokens, or the `first`, as if those were not added."""

    @abstractmethod
    def spell(self, word: str) -> list[int]:
        """The ids of a token's text, with no two characters merged."""

    @abstractmethod
    def piece(self, id: int) -> bytes:
        """What a token stands for in the middle of a text. Padding stands for nothing."""

    def decode(self, ids: Iterable[int], special: bool, continues: bool = False) -> Iterator[str]:
        """Whole characters as soon as they are known. `special` keeps the hidden tokens."""
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        drops_space = self.adds_space and not continues
        for id in ids:
            is_hidden = id in self.hidden
            if (is_hidden and not special) or not (piece := self.piece(id)):
                continue
            if text := utf8.decode(piece.removeprefix(b" ") if drops_space else piece):
                yield text
            drops_space = is_hidden and self.adds_space_after_special
        if text := utf8.decode(b"", final=True):
            yield text


def byte_level_piece(word: str) -> bytes:
    """A word with other letters than those of the bytes was added as plain text."""
    return bytes(map(_BYTES.__getitem__, word)) if _BYTES.keys() >= set(word) else utf8_of(word)


def utf8_of(word: str) -> bytes:
    """The GGUF reader keeps bytes that are no UTF-8 as surrogates."""
    return word.encode("utf-8", "surrogateescape")


def usable_templates(found: Mapping[str, object]) -> dict[str, str]:
    names = "default", "tool_use"
    return {name: text for name in names if isinstance(text := found.get(name), str) and text}
