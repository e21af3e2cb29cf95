"""A GGUF's vocabulary, as llama.cpp reads it."""

import re
import unicodedata
from collections.abc import Callable
from string import whitespace

from gguf import TokenType
from tokenizers import Tokenizer
from tokenizers.models import BPE

from cuqmv._checkpoints.gguf_tokens import KEY, GgufTokens, per_token
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.tokenizer.sentencepiece import SentencePiece
from cuqmv._models.tokenizer.splitting import SPLITTINGS
from cuqmv._models.tokenizer.vocabulary import (
    BYTE_TOKENS,
    SPACE,
    Added,
    Vocabulary,
    byte_level_piece,
    usable_templates,
    utf8_of,
)

_SPECIAL = TokenType.UNKNOWN, TokenType.CONTROL
_ADDED = *_SPECIAL, TokenType.USER_DEFINED
_WORDS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_WORDS |= {"seperator": "sep", "mask": "mask"}  # The key has that spelling.
_NO_UTF8 = re.compile("[\ud800-\udfff]")


class GgufVocabulary(Vocabulary):
    def __init__(self, keys: Settings) -> None:
        kind = keys.choice(f"{KEY}model", ("gpt2", "llama", "gemma4"))
        self._tokens = tokens = GgufTokens(keys)
        if not tokens.words:
            raise keys.file.error(f"{KEY}tokens is missing or empty; it must list the tokens")
        self._is_byte_level, self._nfc = (
            kind == "gpt2",
            keys.get(f"{KEY}normalizer.nfc", bool, False),
        )
        self.adds_space = kind == "llama" and keys.get(f"{KEY}add_space_prefix", bool, True)
        self.adds_space_after_special = self.adds_space
        self._merge: Callable[[str], list[int]]
        if kind == "llama":
            scores = per_token(keys, "scores", len(tokens.words), 0.0)
            self._pieces = SentencePiece(tokens.ids, scores).pieces
            self._merge, bos = self._by_scores, keys.get(f"{KEY}add_bos_token", bool, True)
        elif kind == "gemma4":
            self._bpe = self._read_merges(keys, byte_fallback=True)
            self._merge, bos = self._by_lines, True  # Its first files wrongly turn the BOS off.
        else:
            splitting = SPLITTINGS[keys.choice(f"{KEY}pre", SPLITTINGS)]
            self._bpe = self._read_merges(keys, ignore_merges=splitting.whole_words)
            self._bpe.pre_tokenizer = splitting.pre_tokenizer()
            self._merge, bos = self._by_ranks, keys.get(f"{KEY}add_bos_token", bool, splitting.bos)
        if bos and "bos" not in tokens.named:
            raise keys.file.error(f"texts start with a BOS, but {KEY}bos_token_id names no token")

        self.opening, self.opens_chats = [tokens.named["bos"]] if bos else [], True
        self.added = _added(tokens, keys.get("general.name", str, ""))
        self.words = {
            f"{_WORDS[key]}_token": tokens.words[id]
            for key, id in tokens.named.items()
            if key in _WORDS
        }
        template, written = "tokenizer.chat_template", keys.as_written
        self.templates = usable_templates(
            {"default": written.get(template), "tool_use": written.get(f"{template}.tool_use")}
        )

    def encode(self, text: str) -> list[int]:
        return self.encode_without(text, frozenset(), True)

    def encode_without(self, text: str, left_out: frozenset[str], first: bool) -> list[int]:
        parts: list[str | int] = [text]
        for word, token in self.added.items():
            if word in text and word not in left_out:
                parts = [each for part in parts for each in _cut(part, word, token)]
        ids = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part:
                part = unicodedata.normalize("NFC", part) if self._nfc else part
                ids += self._merge(" " + part if self.adds_space else part)
        return ids

    def spell(self, word: str) -> list[int]:
        return [id for letter in word for id in self._merge(letter)]

    def piece(self, id: int) -> bytes:
        if id >= len(self._tokens.words):
            return b""
        word, type = self._tokens.words[id], self._tokens.types[id]
        if word == f"[PAD{id}]":  # Early converters typed their padding as user-defined.
            return b""
        if type in _ADDED:
            return utf8_of(word)
        if type == TokenType.NORMAL:
            return (
                byte_level_piece(word) if self._is_byte_level else utf8_of(word.replace(SPACE, " "))
            )
        return BYTE_TOKENS.get(word, b"") if type == TokenType.BYTE else b""

    def _read_merges(self, keys: Settings, **options: bool) -> Tokenizer:
        keys.choice(f"{KEY}metaspace.prepend_scheme", ("never",), "never")
        keys.get(f"{KEY}merges", list)
        ids = {word: id for word, id in self._tokens.ids.items() if not _NO_UTF8.search(word)}
        merges = []
        for merge in dict.fromkeys(keys.names(f"{KEY}merges")):  # A repeat keeps its first rank.
            left, _, right = merge[1:].partition(" ")  # The left half may itself be a space.
            left = merge[:1] + left
            if left in ids and right in ids and left + right in ids:
                merges.append((left, right))
        return Tokenizer(BPE(ids, merges, **options))

    def _by_ranks(self, text: str) -> list[int]:
        return list(self._bpe.encode(text).ids)

    def _by_lines(self, text: str) -> list[int]:
        ids, known = [], self._tokens.ids
        for run in re.findall(r"\n+|[^\n]+", text.replace(" ", SPACE)):
            ids += [known[run]] if run[0] == "\n" and run in known else self._by_ranks(run)
        return ids

    def _by_scores(self, text: str) -> list[int]:
        ids, known = [], self._tokens.ids
        for piece in self._pieces(text.replace(" ", SPACE)):
            if piece in known:
                ids.append(known[piece])
            else:
                unknown = self._tokens.named["unknown"]
                ids += [known.get(f"<0x{byte:02X}>", unknown) for byte in piece.encode()]
        return ids


def _added(tokens: GgufTokens, model_name: str) -> dict[str, Added]:
    """The longest come first, since they are cut out first."""
    # A GGUF has no key for tokens that take the white space after them, so the name decides.
    is_phi3, keep_space = re.search("phi-?3", model_name), ("<unk>", "<s>", "<|endoftext|>")
    added = {
        word: Added(id, type in _SPECIAL, rstrip=bool(is_phi3) and word not in keep_space)
        for id, (word, type) in enumerate(zip(tokens.words, tokens.types, strict=True))
        if type in _ADDED
    }
    return dict(sorted(added.items(), key=lambda item: -len(utf8_of(item[0]))))


def _cut(part: str | int, word: str, token: Added) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    first, *others = part.split(word)
    parts: list[str | int] = [first]
    for other in others:
        parts += token.id, other.lstrip(whitespace) if token.rstrip else other
    return parts
