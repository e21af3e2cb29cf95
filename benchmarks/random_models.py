"""GGUFs of real shapes with random weights, in the types that llama.cpp's Q4_K_M gives them."""

import math
from typing import NamedTuple

import numpy as np

from tests.support import gguf_files

F32, Q4_K, Q6_K = 0, 12, 14
BLOCK_BYTES = {Q4_K: 144, Q6_K: 210}
HEADS, VOCABULARY = 32, 128256


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    tied: bool
    head: int
    kv_heads: int = 8
    vocabulary: int = VOCABULARY
    experts: int = 0  # With any, it is a Qwen3-MoE, and otherwise a Llama.
    choices: int = 0

    def cache_bytes(self, tokens):
        return 2 * 2 * self.layers * tokens * self.head * self.kv_heads


SHAPES = {
    "Llama-3-8B": Shape(32, 4096, 14336, False, 128),
    "Llama-3.2-1B": Shape(16, 2048, 8192, True, 64),
}
QWEN_MOE = Shape(48, 2048, 768, False, 128, 4, 151936, experts=128, choices=8)


def list_tensors(shape):
    layers, width, hidden, tied, head, kv_heads, vocabulary, experts, _ = shape
    yield "token_embd", (vocabulary, width), Q6_K if tied else Q4_K
    yield "output_norm", (width,), F32
    if not tied:
        yield "output", (vocabulary, width), Q6_K
    q, kv, edge = HEADS * head, kv_heads * head, layers // 8
    ending, each = ("_exps", (experts,)) if experts else ("", ())
    for i in range(layers):
        finer = Q6_K if not edge <= i < layers - edge or (i - edge) % 3 == 2 else Q4_K
        own = {"attn_norm": ((width,), F32), "ffn_norm": ((width,), F32)}
        own |= {"attn_q": ((q, width), Q4_K), "attn_output": ((width, q), Q4_K)}
        own |= {"attn_k": ((kv, width), Q4_K), "attn_v": ((kv, width), finer)}
        own |= {f"ffn_{role}{ending}": ((*each, hidden, width), Q4_K) for role in ("gate", "up")}
        own |= {f"ffn_down{ending}": ((*each, width, hidden), finer)}
        if experts:
            own |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((head,), F32))
            own |= {"ffn_gate_inp": ((experts, width), F32)}
        yield from ((f"blk.{i}.{name}", *kind) for name, kind in own.items())


def random_blocks(type, count=100_003):
    """Their weights have a mean of 0, and a deviation near 0.02."""
    blocks = np.random.default_rng(0).integers(0, 256, (count, BLOCK_BYTES[type]), np.uint8)
    if type == Q6_K:
        blocks[:, -2:] = np.float16([1.5e-5]).view(np.uint8)
    else:  # Each group's minimum is 7.5 of its steps.
        blocks[:, :4] = np.float16([2**-13, 7.5 * 2**-13]).view(np.uint8)
        blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], blocks[:, 12:16] % 16 * 17
    return blocks.reshape(-1)


def write(path, shape):
    """Gives the bytes that a decode step reads."""
    keys = {"block_count": shape.layers, "embedding_length": shape.width}
    keys |= {"feed_forward_length": shape.hidden, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"attention.head_count": HEADS, "attention.head_count_kv": shape.kv_heads}
    keys |= {"attention.key_length": shape.head, "context_length": 131072}
    keys |= {"expert_count": shape.experts, "expert_used_count": shape.choices}
    family = "qwen3moe" if shape.experts else "llama"
    keys = {"general.architecture": family} | {f"{family}.{key}": v for key, v in keys.items()}
    entries, sizes, read = [], [], 0
    for name, dimensions, type in list_tensors(shape):
        entries.append((f"{name}.weight", dimensions, type, b"", sum(sizes)))
        sizes.append(math.prod(dimensions) * BLOCK_BYTES.get(type, 4 * 256) // 256)
        read += sizes[-1] * shape.choices // shape.experts if "_exps" in name else sizes[-1]
    pools = {type: random_blocks(type) for type in BLOCK_BYTES}
    gains, random = np.ones(shape.width, np.float32), np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(gguf_files.gguf(entries, gguf_files.typed(keys)))
        for (name, dimensions, type, *_), size in zip(entries, sizes, strict=True):
            pool = pools.get(type, gains.view(np.uint8))
            if "gate_inp" in name:
                pool = np.float32(random.normal(0, 0.02, dimensions)).ravel().view(np.uint8)
            for start in range(0, size, len(pool)):
                file.write(pool[: size - start])
    return read - (0 if shape.tied else sizes[0])
