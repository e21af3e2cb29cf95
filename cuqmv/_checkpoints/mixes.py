"""llama.cpp's mixes, which give more bits to the matrices whose errors cost most."""

import re
from collections.abc import Collection

MIXES = {"q4_k_m": "q4_k", "q5_k_m": "q5_k"}  # With the format of most matrices.
FINER = "q6_k"

# By GGUF's names, and by those of transformers.
_HEADS = re.compile(r"(output|(.*\.)?lm_head)\.weight")
_EMBEDDINGS = re.compile(r"(token_embd|(.*\.)?embed_tokens)\.weight")
_IN_LAYERS = (
    re.compile(r"(?:.*\.)?(?:blk|layers)\.(\d{1,9})\.(?:.*\.)?(?:attn_v|attn_qkv|v_proj)\.weight"),
    re.compile(r"(?:.*\.)?(?:blk|layers)\.(\d{1,9})\.(?:.*\.)?(?:ffn_down\w*|down_proj)\.weight"),
)


def find_sensitive(names: Collection[str]) -> set[str]:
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
