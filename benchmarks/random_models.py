"""GGUFs of Llama's shapes, with random weights, in the types that llama.cpp's Q4_K_M gives them."""

import math
from typing import NamedTuple

import numpy as np

from tests.support import gguf_files

F32, Q4_K, Q6_K = 0, 12, 14
BLOCK_BYTES = {Q4_K: 144, Q6_K: 210}
HEADS, KV_HEADS, VOCABULARY = 32, 8, 128256


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    tied: bool

    def cache_bytes(self, tokens):
        return 2 * 2 * self.layers * tokens * self.width // HEADS * KV_HEADS


SHAPES = {"Llama-3-8B": Shape(32, 4096, 14336, False), "Llama-3.2-1B": Shape(16, 2048, 8192, True)}


def list_tensors(shape):
    layers, width, hidden, tied = shape
    yield "token_embd", (VOCABULARY, width), Q6_K if tied else Q4_K
    yield "output_norm", (width,), F32
    if not tied:
        yield "output", (VOCABULARY, width), Q6_K
    kv, edge = width // HEADS * KV_HEADS, layers // 8
    for i in range(layers):
        finer = Q6_K if not edge <= i < layers - edge or (i - edge) % 3 == 2 else Q4_K
        own = {"attn_norm": ((width,), F32), "ffn_norm": ((width,), F32)}
        own |= dict.fromkeys(("attn_q", "attn_output"), ((width, width), Q4_K))
        own |= dict.fromkeys(("ffn_gate", "ffn_up"), ((hidden, width), Q4_K))
        own |= {"attn_k": ((kv, width), Q4_K), "attn_v": ((kv, width), finer)}
        own |= {"ffn_down": ((width, hidden), finer)}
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
    keys |= {"attention.head_count": HEADS, "attention.head_count_kv": KV_HEADS}
    keys = {"general.architecture": "llama"} | {f"llama.{key}": v for key, v in keys.items()}
    entries, sizes = [], []
    for name, dimensions, type in list_tensors(shape):
        entries.append((f"{name}.weight", dimensions, type, b"", sum(sizes)))
        sizes.append(math.prod(dimensions) // 256 * BLOCK_BYTES.get(type, 4 * 256))
    pools = {type: random_blocks(type) for type in BLOCK_BYTES}
    pools[F32] = np.ones(shape.width, np.float32).view(np.uint8)
    with path.open("wb") as file:
        file.write(gguf_files.gguf(entries, gguf_files.typed(keys)))
        for (_, _, type, *_), size in zip(entries, sizes, strict=True):
            for start in range(0, size, len(pools[type])):
                file.write(pools[type][: size - start])
    return sum(sizes) - (0 if shape.tied else sizes[0])
