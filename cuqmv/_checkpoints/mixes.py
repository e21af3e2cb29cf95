"""llama.cpp's mixes, which give more bits to the matrices whose errors cost most."""

import re
from collections.abc import Collection, Mapping
from typing import Any

MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}  # With the format of most matrices.

# By GGUF's names, and by those of transformers.
_HEADS = re.compile(r"(output|(.*\.)?lm_head)\.weight")
_EMBEDDINGS = re.compile(r"(token_embd|(.*\.)?embed_tokens)\.weight")
_IN_LAYERS = (
    re.compile(r"(?:.*\.)?(?:blk|layers)\.(\d{1,9})\.(?:.*\.)?(?:attn_v|attn_qkv|v_proj)\.weight"),
    re.compile(
        r"(?:.*\.)?(?:blk|layers)\.(\d{1,9})\."
        r"(?:.*\.)?(?:(?:ffn_down\w*|down_proj)\.weight|experts\.down_proj)"
    ),
)
_OF_ATTENTION = re.compile(r"(?:.*\.)?(?:attn_(k|v|qkv|o)(?:utput)?|(k|v|o)_proj)\.weight")
_EXPERT_COUNTS = "num_local_experts", "num_experts"  # In a config.json.


def find_exceptions(names: Collection[str], metadata: Mapping[str, Any]) -> dict[str, str]:
    """The format of each matrix that may need more than the mix's usual one."""
    found = dict.fromkeys(_find_sensitive(names), "q6_k")
    keys = f"{metadata.get('general.architecture')}.expert_count", *_EXPERT_COUNTS
    if any(metadata.get(key) == 8 for key in keys):  # Attention is then a small part of the model.
        for name in names:
            if match := _OF_ATTENTION.fullmatch(name):
                found[name] = "q5_k" if "o" in match.groups() else "q8_0"
    return found


def _find_sensitive(names: Collection[str]) -> set[str]:
    """The output head; and V and down in the first and last eighth, and every third between."""
    found = set(filter(_HEADS.fullmatch, names)) or set(filter(_EMBEDDINGS.fullmatch, names))
    for pattern in _IN_LAYERS:
        layers = {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}
        count = max(layers.values(), default=0) + 1
        first, last = count // 8, 7 * count // 8
        found |= {
            name for name, i in layers.items() if not first <= i < last or (i - first) % 3 == 2
        }
    return found
