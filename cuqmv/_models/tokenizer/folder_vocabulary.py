"""A folder's tokenizer.json and the files beside it, as transformers reads them."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers

from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.tokenizer_files import Token, TokenizerFiles
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.tokenizer.splitting import SPLITTINGS
from cuqmv._models.tokenizer.vocabulary import (
    BYTE_TOKENS,
    SPACE,
    Added,
    Vocabulary,
    byte_level_piece,
    usable_templates,
)

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_TEMPLATE_FILES = {"default": "chat_template.jinja"}
_TEMPLATE_FILES["tool_use"] = "additional_chat_templates/tool_use.jinja"
# This stands for the token before a stretch. Unicode keeps these characters out of texts.
_BEFORE = "\U0010ffff\ufdd0\U0010fffe"


class FolderVocabulary(Vocabulary):
    def __init__(self, config: Settings, path: Path) -> None:
        files = TokenizerFiles(config, path)
        if not (description := files.folder.read("tokenizer.json")):
            raise config.file.error("the model has no tokenizer, and no tokenizer.json beside it")
        self._whole = whole = Tokenizer.from_str(json.dumps(description.as_written))
        whole.no_truncation()  # Training scripts leave theirs in the file.
        whole.no_padding()
        if "ByteLevel" in _steps(whole.decoder) and files.family == "Llama":
            files.family = ""  # Llama 3 is often given the class of Llama 2.
        _apply_class(whole, files.family, files.options)
        _add_tokens(whole, files)

        sample = whole.encode("a")
        self.opening, self.opens_chats = sample.ids[: [*sample.sequence_ids, 0].index(0)], False
        self._added = whole.get_added_tokens_decoder()
        self.added = {
            token.content: Added(id, token.special, token.lstrip, token.rstrip)
            for id, token in self._added.items()
        }
        self.words = {name: token["content"] for name, token in files.named().items()}
        self.templates = _templates(files, path)

        self._decoder, self._decoding = whole.decoder, _steps(whole.decoder)
        self.adds_space = self._join(["a", f"{SPACE}a"]) == "a " + self._join([f"{SPACE}a"])
        self.adds_space_after_special = False
        self._without: dict[frozenset[str], tuple[Tokenizer, dict[int, int]]] = {}

    def encode(self, text: str) -> list[int]:
        return list(self._whole.encode(text, add_special_tokens=False).ids)

    def encode_without(self, text: str, left_out: frozenset[str], first: bool) -> list[int]:
        if left_out not in self._without:
            self._without[left_out] = self._leave_out(left_out)
        tokenizer, true_ids = self._without[left_out]
        ids = tokenizer.encode(text if first else _BEFORE + text).ids
        before = tokenizer.token_to_id(_BEFORE)
        return [true_ids.get(id, id) for id in ids if id != before]

    def spell(self, word: str) -> list[int]:
        return [token.id for letter in word for token in self._whole.model.tokenize(letter)]

    def piece(self, id: int) -> bytes:
        word: str | None = self._whole.id_to_token(id)
        if word is None:
            return b""
        if "ByteLevel" in self._decoding:
            # A word that merges can make is spelled in bytes, also if it has been added again.
            token = self._added.get(id)
            is_text = token and (token.special or self._whole.model.token_to_id(word) is None)
            return word.encode() if is_text else byte_level_piece(word)
        if "ByteFallback" in self._decoding and word in BYTE_TOKENS:
            return BYTE_TOKENS[word]
        # Decoders treat the first and the last token differently, so it stands between two.
        after = self._join(["a", "a"])[1:]
        return self._join(["a", word, "a"])[1:].removesuffix(after).encode()

    def _join(self, words: list[str]) -> str:
        return str(self._decoder.decode(words)) if self._decoder else " ".join(words)

    def _leave_out(self, words: frozenset[str]) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that shares the model, and the true ids of the tokens added to it."""
        made = Tokenizer(self._whole.model)
        made.normalizer, made.pre_tokenizer = self._whole.normalizer, self._whole.pre_tokenizer
        kept = {id: token for id, token in self._added.items() if token.content not in words}
        made.add_tokens([*kept.values(), AddedToken(_BEFORE, normalized=False)])
        return made, {made.token_to_id(token.content): id for id, token in kept.items()}


def _steps(decoder: Any) -> set[str]:
    described = json.loads(decoder.__getstate__()) if decoder else {}
    return {step.get("type") for step in described.get("decoders", [described])}


def _apply_class(tokenizer: Tokenizer, family: str, options: dict[str, Any]) -> None:
    """These classes of transformers keep only the vocabulary and the merges of tokenizer.json."""
    space = options.get("add_prefix_space")
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if family == "Llama":
        scheme = "never" if space is False else "always" if options.get("legacy") else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        steps += [] if space is False else [decoders.Strip(" ", left=1)]
    elif family == "Gemma":
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", SPACE), None
    elif family == "GPT2":
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
    elif family in ("Qwen2", "Qwen3_5"):
        splitting = SPLITTINGS["qwen2" if family == "Qwen2" else "qwen35"]
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = splitting.pre_tokenizer(bool(space))
    else:
        return
    has_byte_tokens = family in ("Llama", "Gemma")
    tokenizer.decoder = decoders.Sequence(steps) if has_byte_tokens else decoders.ByteLevel()
    model = tokenizer.model
    model.byte_fallback, model.ignore_merges, model.dropout = has_byte_tokens, False, None


def _add_tokens(tokenizer: Tokenizer, files: TokenizerFiles) -> None:
    """Adding the file's own again makes their matching follow a normalizer that has changed."""
    tokens = {id: _added_token(token) for id, token in files.added().items()}
    own = tokenizer.get_added_tokens_decoder()
    tokens = tokens | own if files.is_legacy else own | tokens
    found = {tokens[id].content: tokens[id] for id in sorted(tokens)}
    named = [*files.named().values()]
    for token in *named, *files.unnamed():
        if token["content"] not in found:
            found[token["content"]] = _added_token(token | {"special": True})
    for token in named:
        found[token["content"]].special = True
    tokenizer.add_tokens([*found.values()])


def _added_token(token: Token) -> AddedToken:
    flags = {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token["content"], **flags)


def _templates(files: TokenizerFiles, path: Path) -> dict[str, str]:
    own = {
        key: File(path / name) for key, name in _TEMPLATE_FILES.items() if (path / name).exists()
    }
    if own:
        texts = {key: f.read(0, f.size).tobytes().decode("utf-8-sig") for key, f in own.items()}
        return usable_templates(texts)
    found = files.options.get("chat_template")
    if not found and (of_processor := files.folder.read("chat_template.json")):
        found = of_processor.as_written.get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}
    return usable_templates(found if isinstance(found, dict) else {"default": found})
