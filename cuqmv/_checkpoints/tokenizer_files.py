"""What the files beside a tokenizer.json say about it, merged as transformers merges them."""

from pathlib import Path
from typing import Any

from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.tools.settings import Folder, Settings

_QWEN = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
# The tokens that each tokenizer class of transformers names unless its files say otherwise.
_DEFAULT_TOKENS = {
    "Llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "Gemma": {f"{name}_token": f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2": dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>"),
    "Qwen2": _QWEN,
    "Qwen3_5": _QWEN,
}
# For these model types transformers overrules the class that the files name.
_FORCED_CLASSES = {"mistral": "", "mixtral": "", "qwen2": "Qwen2"}
_FORCED_CLASSES |= dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5")
_DEFAULT_CLASSES = {"qwen3": "Qwen2", "qwen3_moe": "Qwen2", "qwen3_5_text": "Qwen3_5"}
_DEFAULT_CLASSES |= {"gemma3": "Gemma", "gemma3_text": "Gemma"}

Token = dict[str, Any]  # An added token as the files hold it: its `content`, and its flags.


class TokenizerFiles:
    """`config` has the keys of config.json. Nothing here needs the tokenizers package."""

    def __init__(self, config: Settings, path: Path) -> None:
        self.folder = Folder(path)
        own = self.folder.read("tokenizer_config.json") or Settings(config.file, {})
        self._file, self.options = own.file, dict(own.as_written)
        self.is_legacy = "added_tokens_decoder" not in own  # Only then do older files count.
        if self.is_legacy and (older := self.folder.read("special_tokens_map.json")):
            self.options |= older.as_written
        self._listed = own.get("added_tokens_decoder", dict, {})

        model_type = config.get("model_type", str, "")
        declared = self.options.get("tokenizer_class") or config.as_written.get("tokenizer_class")
        declared = str(declared or _DEFAULT_CLASSES.get(model_type, ""))
        declared = declared.removesuffix("Fast").removesuffix("Tokenizer")
        self.family: str = _FORCED_CLASSES.get(model_type, declared)  # "" takes the file as it is.

    def named(self) -> dict[str, Token]:
        """The tokens that a template may name, such as `eos_token`."""
        found = _DEFAULT_TOKENS.get(self.family, {}) | self.options
        found = {key: value for key, value in found.items() if key.endswith("_token")}
        if isinstance(extra := self.options.get("extra_special_tokens"), dict):
            found |= extra
        return {k: self._token(v) for k, v in found.items() if v and isinstance(v, str | dict)}

    def unnamed(self) -> list[Token]:
        """The special tokens that are only listed."""
        lists = (self.options.get(f"{name}_special_tokens") for name in ("extra", "additional"))
        return [self._token(each) for found in lists if isinstance(found, list) for each in found]

    def added(self) -> dict[int, Token]:
        """The added tokens that have their ids outside tokenizer.json."""
        pairs = list(self._listed.items())
        if self.is_legacy and (older := self.folder.read("added_tokens.json")):
            special = {token["content"] for token in [*self.named().values(), *self.unnamed()]}
            for word, id in older.as_written.items():
                pairs.append((id, {"content": word, "special": word in special}))
        if bad := [id for id, _ in pairs if not str(id).isdecimal() or len(str(id)) > 9]:
            raise self._file.error(f"an added token's id is {quoted(bad[0])}; it must be a count")
        return {int(id): self._token(token) for id, token in pairs}

    def id_of(self, word: str) -> int | None:
        """tokenizer.json is large, so it is read only if the small files lack the word."""
        ids = {token["content"]: id for id, token in self.added().items()}
        if word in ids or not (whole := self.folder.read("tokenizer.json")):
            return ids.get(word)
        try:
            words = whole.section("model").as_written.get("vocab", {})
            if isinstance(words, list):  # Unigram lists its words with their scores.
                words = {each[0]: id for id, each in enumerate(words)}
            ids = words | {
                each["content"]: each["id"] for each in whole.get("added_tokens", list, [])
            }
            return int(ids[word]) if word in ids else None
        except (TypeError, LookupError) as error:
            raise whole.file.error(f"the model's tokenizer is damaged: {quoted(error)}") from error

    def _token(self, value: Any) -> Token:
        token = {"content": value} if isinstance(value, str) else value
        if not isinstance(token, dict) or not isinstance(token.get("content"), str):
            raise self._file.error(
                f"a token is {quoted(value)}; it must be text, or have a content"
            )
        return token
