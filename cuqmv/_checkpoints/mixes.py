"""The format of each matrix of a model. llama.cpp's mixes give more bits where errors cost most."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from cuqmv._formats.format import GGML_FORMATS, block_size
from cuqmv._quantize.quantize import check_format

_MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}  # With the format of most matrices.
_SHORTER_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}  # As llama.cpp chooses.
_SHORTER_BLOCKS |= {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl"}

# These match GGUF's names, and those of transformers.
_HEAD = re.compile(r"(output|(.*\.)?(lm_head|embed_out|proj_out))\.weight")
_EMBEDDING = re.compile(r"(.*\.)?(token_embd|embed_tokens(_per_layer)?|wte|shared)\.weight")
_LAYER = r"(?P<stack>(.*\.)?(blk|layers|h))\.(?P<layer>\d{1,9})\.(.*\.)?"
_V = re.compile(
    rf"{_LAYER}(attn_(v|qkv|qkv_gate|kv_b)|(v|qkv)_proj|in_proj_qkvz?|c_attn|query_key_value)"
    r"\.weight"
)
_DOWN = re.compile(
    rf"{_LAYER}((ffn_down\w*|down_proj|w2|mlp\.c_proj|dense_4h_to_h)\.weight|experts\.down_proj)"
)
_OF_ATTENTION = re.compile(r"(?:.*\.)?(?:attn_(k|v|qkv|o)(?:utput)?|(k|v|o)_proj)\.weight")
_EXPERT_COUNTS = "num_local_experts", "num_experts"  # In a config.json.


def is_mix(format: str) -> bool:
    return format.lower() in _MIXES


class Recipe:
    """What a format or a mix means for a model with these tensors, and these settings.

    `options` are those of `quantize`. Only the matrices of the usual format get them.
    """

    def __init__(
        self, format: str, names: Collection[str], settings: Mapping[str, Any], **options: Any
    ) -> None:
        format = check_format(format, _MIXES)
        self.usual = _MIXES.get(format, format)
        self._options = options
        self._exceptions = _find_exceptions(names, settings) if is_mix(format) else {}

    def choose(self, name: str, k: int) -> str:
        """The matrix's format, or a stand-in if rows of K columns do not fill its blocks."""
        format = self._exceptions.get(name, self.usual)
        for own in format, _SHORTER_BLOCKS.get(format, format):
            if own not in GGML_FORMATS or k % block_size(GGML_FORMATS[own]) == 0:
                return own
        return f"int{GGML_FORMATS[own].bits}"

    def options(self, format: str) -> dict[str, Any]:
        return self._options if format == self.usual else {}


def _find_exceptions(names: Collection[str], settings: Mapping[str, Any]) -> dict[str, str]:
    """The format of each matrix that needs more than the mix's usual one."""
    sensitive = [*filter(_HEAD.fullmatch, names)]
    if not sensitive or settings.get("tie_word_embeddings"):
        sensitive += filter(_EMBEDDING.fullmatch, names)
    v, down = _find_stacks(names, _V), _find_stacks(names, _DOWN)
    for layers in *v, *down:
        # These are the first and the last eighth, and every third layer between.
        first, last = len(layers) // 8, 7 * len(layers) // 8
        for i, layer in enumerate(layers):
            sensitive += layer if not first <= i < last or (i - first) % 3 == 2 else []
    # In a model of 70B, which has 80 layers, V is so small that more bits cost almost nothing.
    found = {name: "q5_k" for layers in v if len(layers) == 80 for own in layers for name in own}
    found |= dict.fromkeys(sensitive, "q6_k")
    keys = f"{settings.get('general.architecture')}.expert_count", *_EXPERT_COUNTS
    if any(settings.get(key) == 8 for key in keys):  # Attention is then a small part of the model.
        for name in names:
            if match := _OF_ATTENTION.fullmatch(name):
                found[name] = "q5_k" if "o" in match.groups() else "q8_0"
    return found


def _find_stacks(names: Collection[str], pattern: re.Pattern[str]) -> list[list[list[str]]]:
    """The matching names of each layer, in each stack of layers, such as a vision tower's.

    Only layers with a match count: Gemma 4's global ones have no V.
    """
    stacks: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        if match := pattern.fullmatch(name):
            stacks[match["stack"]][int(match["layer"])].append(name)
    return [[layers[i] for i in sorted(layers)] for layers in stacks.values()]
