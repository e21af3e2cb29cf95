"""A GGUF's vocabulary, described to the tokenizers package."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from cuqmv._checkpoints.tools.settings import Settings

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4


class _Splitting(NamedTuple):
    """What a name in `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # Whether a piece that the vocabulary has is taken without merging.
    bos: bool = False
    nfc: bool = False


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_MARKS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_MARKS}[\r\n/]*|{_SPACES}"
_SPLITTINGS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting((_LLAMA3,), True, True)),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), _Splitting((_LLAMA3.replace("{1,3}", ""),), nfc=True)
    ),
    "tekken": _Splitting((_TEKKEN,), True, True),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "gpt-2": _Splitting((_GPT2,)),
}


def build(keys: Settings) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether a text starts with the BOS."""
    kind = keys.choice(f"{_KEY}model", ("gpt2", "llama"))
    words = keys.names(f"{_KEY}tokens")
    types = keys.get(f"{_KEY}token_type", list, [_NORMAL] * len(words))
    added = [
        AddedToken(word, special=type != _USER_DEFINED, normalized=False)
        for word, type in zip(words, types, strict=True)
        if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    if kind == "llama":
        tokenizer, bos = _sentencepiece(keys, words, types, [each.content for each in added]), True
    else:
        splitting = _SPLITTINGS[keys.choice(f"{_KEY}pre", _SPLITTINGS)]
        tokenizer, bos = _byte_level(keys, words, splitting), splitting.bos
    tokenizer.add_tokens(added)
    return tokenizer, keys.get(f"{_KEY}add_bos_token", bool, bos)


def _byte_level(keys: Settings, words: list[str], splitting: _Splitting) -> Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in keys.names(f"{_KEY}merges")]
    ids = {word: id for id, word in enumerate(words)}
    tokenizer = Tokenizer(BPE(ids, merges, ignore_merges=splitting.whole_words))
    if keys.get(f"{_KEY}normalizer.nfc", bool, splitting.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(
    keys: Settings, words: list[str], types: list[int], added: list[str]
) -> Tokenizer:
    """It joins the pair that makes the best piece, which is BPE with merges in that order."""
    ids, scores = {word: id for id, word in enumerate(words)}, keys.get(f"{_KEY}scores", list)
    pieces = [(w, -s) for w, s, type in zip(words, scores, types, strict=True) if type == _NORMAL]
    ranked = (word for word, _ in sorted(pieces, key=lambda piece: piece[1]))
    merges = [pair for word in ranked for pair in _halves(word, ids)]
    unknown = words[types.index(_UNKNOWN)] if _UNKNOWN in types else None
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=unknown, byte_fallback=True))
    encoding = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get(f"{_KEY}add_space_prefix", bool, True):  # To each stretch between added tokens.
        encoding.insert(0, normalizers.Prepend("▁"))
        starts = "|".join([r"\A", *map(re.escape, filter(None, added))])
        decoding.append(decoders.Replace(Regex(f"(?<={starts}) "), ""))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _halves(word: str, ids: dict[str, int]) -> Iterator[tuple[str, str]]:
    """The longest first half first, since of equal pairs the leftmost is joined."""
    pairs = ((word[:at], word[at:]) for at in range(len(word) - 1, 0, -1))
    return (pair for pair in pairs if pair[0] in ids and pair[1] in ids)
