"""A GGUF's tokens, with the defaults and the corrections that llama.cpp applies to them."""

from gguf import TokenType

from cuqmv._checkpoints.tools.settings import Settings

KEY = "tokenizer.ggml."
_DEFAULT_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}}
_DEFAULT_IDS["t5"] = {"padding": 0, "eos": 1, "unknown": 2}
_OLDER_KEYS = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Where no key names a token for one of these purposes, the first with such a text takes it.
_FIM_WORDS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <PRE> ▁<PRE> <|code_prefix|> <|prefix|> "
    f"<{_BAR}fim▁begin{_BAR}> <|plamo:fim_prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <SUF> ▁<SUF> <|code_suffix|> <|suffix|> "
    f"<{_BAR}fim▁hole{_BAR}> <|plamo:fim_suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <MID> ▁<MID> <|code_middle|> <|middle|> "
    f"<{_BAR}fim▁end{_BAR}> <|plamo:fim_middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_ENDING_PURPOSES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_PURPOSES = "bos", "unknown", "seperator", "padding", "mask", *_ENDING_PURPOSES, *_FIM_WORDS
# Each of these ends a text and is a control token, whatever the keys and its type say.
_END_WORDS = (
    "</s> <eos> [EOS] <EOT> _<EOT> [EOT] [e~[ <turn|> <end_of_turn> <end_of_utterance> <|end|> "
    "<|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|> "
    f"<|return|> <|call|> <|calls|> <|flush|> <|tool_response> <{_BAR}end▁of▁sentence{_BAR}>"
)
# These divide a reply of gpt-oss into its channels, and are control tokens too.
_CHANNEL_WORDS = "<|start|> <|channel|> <|constrain|> <|message|>"


class GgufTokens:
    """`named` gives ids by purpose, such as "bos"."""

    def __init__(self, keys: Settings) -> None:
        self.words = [word or f"[EMPTY_{id}]" for id, word in enumerate(keys.names(f"{KEY}tokens"))]
        self.ids = {word: id for id, word in enumerate(self.words)}
        self.types = per_token(keys, "token_type", len(self.words), TokenType.NORMAL)
        self.named = self._read_named(keys)
        for purpose, words in _FIM_WORDS.items():
            if purpose not in self.named and (found := self._find(words)):
                self.named[purpose] = min(found)
                self.types[min(found)] = TokenType.CONTROL
        self.ends = self._find(_END_WORDS)
        if keys.get(f"{KEY}pre", str, None) == "flint":
            self.ends |= self._find("<|user|> <|observation|>")
        for id in self.ends | self._find(_CHANNEL_WORDS):
            self.types[id] = TokenType.CONTROL
        self.ends |= {self.named[each] for each in _ENDING_PURPOSES if each in self.named}

        # Where other tokens end a reply, <|end|> only ends one of its messages.
        if self._find("<|call|> <|calls|>") and self._find("<|return|> <|flush|>"):
            self.ends -= self._find("<|end|>")
        # In Gemma 4, PLaMo and Beam, </s> is the HTML tag.
        is_html = self.ends & self._find("<|tool_response> <|plamo:eos|>")
        if (is_html or '<rfl:parameter name="' in self.ids) and "</s>" in self.ids:
            self.ends.remove(self.ids["</s>"])
            self.types[self.ids["</s>"]] = TokenType.NORMAL

    def _find(self, words: str) -> set[int]:
        return {self.ids[word] for word in words.split() if word in self.ids}

    def _read_named(self, keys: Settings) -> dict[str, int]:
        defaults = _DEFAULT_IDS.get(keys.get(f"{KEY}model", str, None), {})
        named = {purpose: id for purpose, id in defaults.items() if id < len(self.words)}
        if keys.get(f"{KEY}pre", str, None) in ("chatglm-bpe", "glm4", "glm5", "inkling2"):
            named.pop("bos", None)
        for key in *_PURPOSES, *_OLDER_KEYS:
            id = keys.get(f"{KEY}{key}_token_id", int, -1)
            if id >= 0 and (id < len(self.words) or not self.words):
                named[_OLDER_KEYS.get(key, key)] = id
        return named


def per_token(keys: Settings, name: str, count: int, default: float) -> list[float]:
    values: list[float] = keys.get(KEY + name, list, [default] * count)
    if len(values) < count or not all(isinstance(value, int | float) for value in values):
        raise keys.file.error(f"{KEY}{name} must have a number for each of the {count} tokens")
    return values[:count]
