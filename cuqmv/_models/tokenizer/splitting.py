"""How byte-level BPE splits a text into words, for each name in `tokenizer.ggml.pre`."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each splits further what the one before it has left.
    whole_words: bool = False  # Whether a word that the vocabulary has is taken without merging.
    bos: bool = False  # Whether a text starts with the BOS, where no key says.

    def pre_tokenizer(self, add_prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
        return pre_tokenizers.Sequence([*splits, to_bytes])


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_ANY_ENDING = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_letters(digits: str, letter: str = r"\p{L}", signs: str = _SIGNS + r"[\r\n]*") -> str:
    return f"{_ANY_ENDING}|{_LEAD}{letter}+|{digits}|{signs}|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n/]*|{_SPACES}"


_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3, _O200K = _by_letters(_DIGITS), _by_case(_DIGITS, f"(?:{_ANY_ENDING})?")
_QWEN35 = _by_letters(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+"
_ASIAN = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+"
_DEEPSEEK = (
    r"[\r\n]",
    # These are the letters that have a case, less the blocks that DeepSeek's list leaves out.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}"
    r"\x{a78f}-\x{ab6f}\x{10570}-\x{105bc}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
    r"\s+\z",
    _ASIAN,
    r"\p{N}+",
)
_DEEPSEEK3 = (
    _DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_BY_NAMES = {
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_LLAMA3,), True, True),
    "smaug-bpe dbrx chatglm-bpe": Splitting((_LLAMA3,)),
    "glm4 glm5": Splitting((_LLAMA3,), True),
    "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 stablelm2 hunyuan solar-open grok-2": Splitting(
        (_by_letters(_DIGIT),)
    ),
    "qwen35": Splitting((_QWEN35,)),
    "seed-coder": Splitting((_by_letters(_DIGIT, signs=_SIGNS),)),
    "minicpm5": Splitting((_DIGITS, _by_letters(r"\p{N}+")), True),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Splitting((_O200K,)),
    "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum exaone4": Splitting((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Splitting((_DIGIT, _GPT2)),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "deepseek-llm": Splitting(_DEEPSEEK),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": Splitting(_DEEPSEEK3),
}
SPLITTINGS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
