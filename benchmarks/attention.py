"""Time attention, with norms and RoPE: python -m benchmarks.attention"""

from typing import NamedTuple

import cupy as cp

import cuqmv
from benchmarks.timing import ROTATED_BYTES, read_bandwidth, rest, time_calls
from benchmarks.workload import gaussian

SHORT, LONG, CHUNK, MOST_CACHES = 4096, 32768, 1024, 32


class Heads(NamedTuple):
    queries: int
    kv: int
    size: int
    window: int | None = None


LLAMA, QWEN_27B, QWEN_35B = Heads(32, 8, 128), Heads(24, 4, 256), Heads(16, 2, 256)
GEMMA, GEMMA_LOCAL, GPT_OSS = Heads(32, 4, 512), Heads(32, 16, 256, 1024), Heads(64, 8, 64, 128)
MODELS = {
    "Llama-3-8B": LLAMA,
    "Qwen3.5-27B": QWEN_27B,
    "Qwen3.5-35B-A3B": QWEN_35B,
    "Gemma 4 31B": GEMMA,
    "Gemma 4 31B, local": GEMMA_LOCAL,
    "gpt-oss-20b, local": GPT_OSS,
}
BATCHES = [("Llama-3-8B", 64, 320), ("Qwen3.5-27B", 32, 320)]  # The model, sequences and keys.


def call_at(heads, sequences, start, tokens):
    """Gives a function that takes a cache."""
    q, k, v = (gaussian((sequences, tokens, n, heads.size)) for n in (heads[0], heads.kv, heads.kv))
    angles = cp.outer(cp.arange(start + tokens), 1e4 ** -cp.linspace(0, 1, heads.size // 2))
    cos_sin = cp.stack([cp.cos(angles), cp.sin(angles)], -1).astype(cp.float32)
    norms, starts = [cuqmv.RmsNorm(cp.ones(heads.size, cp.float32))] * 2, cp.full(sequences, start)
    y = cp.empty_like(q)
    return lambda cache: cuqmv.attention(
        q, k, v, cache, starts, cos_sin=cos_sin, norms=norms, out=y
    )


def filled_caches(heads, sequences, keys, count):
    k, starts = gaussian((sequences, keys, heads.kv, heads.size)), cp.zeros(sequences, cp.int32)
    caches = [
        cuqmv.KvCache(sequences, keys, *heads[1:3], window=heads.window) for _ in range(count)
    ]
    for cache in caches:
        cuqmv.attention(k, k, k[:, ::-1], cache, starts)
    return caches


def time_prompt(heads, keys, tokens):
    """The TFLOP/s of a prompt's last tokens, which counts only the keys that each of them sees."""
    seen = sum(min(length + 1, heads.window or keys) for length in range(keys - tokens, keys))
    call, caches = call_at(heads, 1, keys - tokens, tokens), filled_caches(heads, 1, keys, 1)
    rest(tokens)
    microseconds = time_calls(call, caches * min(LONG // tokens, 4))
    return 4e-6 * seen * heads.queries * heads.size / microseconds


def time_step(heads, sequences, keys, tokens, bandwidth):
    """Its microseconds, and its floor's. Long contexts come in enough copies to leave L2."""
    read = 4 * sequences * min(keys, heads.window or keys) * heads.kv * heads.size
    caches = filled_caches(heads, sequences, keys, min(int(ROTATED_BYTES // read) + 2, MOST_CACHES))
    return time_calls(call_at(heads, sequences, keys - tokens, tokens), caches), read / bandwidth


def measure():
    bandwidth, steps, prompts = read_bandwidth(), {}, {}
    for name, sequences, keys in [(name, 1, LONG) for name in MODELS] + BATCHES:
        for tokens in 1, 4:
            time, floor = time_step(MODELS[name], sequences, keys, tokens, bandwidth)
            steps[title := f"{name}: {sequences} x {tokens} tokens of {keys}"] = time, floor
            print(f"{title}: {time:.1f} us, {floor / time:.0%} of the floor")
    for name, heads in MODELS.items():
        # The last goes back by a chunk for each call, which a window's cache cannot.
        for keys, tokens in [(SHORT, SHORT), (LONG, LONG), (LONG, CHUNK)][
            : 2 if heads.window else 3
        ]:
            prompts[title := f"{name}: {tokens} tokens of {keys}"] = time_prompt(
                heads, keys, tokens
            )
            print(f"{title}: {prompts[title]:.0f} TFLOP/s")
    return {"steps": steps, "prompts": prompts}


if __name__ == "__main__":
    measure()
