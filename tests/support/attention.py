"""Attention by itself, and its float64 reference."""

import numpy as np

from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv._models.attention import Attend
from cuqmv._models.attention_launches import cache_shape
from cuqmv._models.layers import rope
from cuqmv._models.runner import CpuRunner, GpuRunner
from cuqmv._runtime.device import CPU
from tests.support import BFLOAT16, gaussian

EPS = 0.01


def run(device, operation):
    queue = device.queue()
    runner = CpuRunner() if device is CPU else GpuRunner(device, queue, lambda *_: None)
    runner.run([operation])  # On the caller's stream.


def inputs(heads, length, normed):
    """Values are far beyond float16's range."""
    qkv = gaussian((length, sum(heads.widths)), scale=1.5)
    qkv[:, -heads.widths[2] :] *= 1e6
    gains = [1 + gaussian(heads.size, seed=seed, scale=0.3) for seed in (1, 2)] if normed else None
    return qkv, gains, rope.cos_sin(rope.Rope(tuple(rope.plain(heads.size, 100))), length)


def attend(device, heads, pieces, window=1 << 20, normed=False):
    """The result for a text that comes in pieces of these lengths. The cache starts as NaNs."""
    length = sum(pieces)
    qkv, gains, turns = inputs(heads, length, normed)
    cache = np.full((2, heads.kv_heads, length, heads.size), np.nan, FLOAT32)
    if device is not CPU:
        cache = np.full(cache_shape(heads, length), 0xFF, np.uint8)
    y = np.full((length, heads.widths[0]), np.nan, FLOAT32 if device is CPU else BFLOAT16)
    counters = np.zeros(heads.kv_heads * heads.group, np.int32)
    qkv, y, cache, turns, counters = map(device.upload, (qkv, y, cache, turns, counters))
    gains = gains and tuple(map(device.upload, gains))
    for end, size in zip(np.cumsum(pieces), pieces, strict=True):
        rows, start = slice(end - size, end), device.upload(np.int32([end - size]))
        run(
            device,
            Attend(heads, qkv[rows], y[rows], start, cache, turns, window, gains, EPS, counters),
        )
        assert not to_numpy(counters).any()
    return to_numpy(y)


def expected(heads, length, window=1 << 20, normed=False):
    qkv, gains, turns = inputs(heads, length, normed)
    edges = np.cumsum(heads.widths)[:2]
    q, k, v = (a.reshape(length, -1, heads.size) for a in np.split(np.float64(qkv), edges, 1))

    def turned(a, gain):
        if normed:
            a = a / np.sqrt((a**2).mean(-1, keepdims=True) + EPS) * gain
        pairs = a.reshape(length, -1, heads.size // 2, 2)
        if not heads.interleaved:
            pairs = a.reshape(length, -1, 2, heads.size // 2).swapaxes(2, 3)
        return pairs @ [1, 1j] * (turns @ [1, 1j])[:, None]

    q, k = map(turned, (q, k), gains or (None, None))
    k, v = (np.repeat(a, heads.group, 1).swapaxes(0, 1) for a in (k, v))
    scores = (q.swapaxes(0, 1) @ k.conj().mT).real / heads.size**0.5
    back = np.subtract.outer(np.arange(length), np.arange(length))
    weights = np.exp(scores) * ((back >= 0) & (back < window))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(length, -1)


def check_attention(device, heads, pieces, **options):
    """Each head of each token, so that one wrong edge cannot hide among the others."""
    y = attend(device, heads, pieces, **options).astype(np.float64).reshape(-1, heads.size)
    right = expected(heads, sum(pieces), **options).reshape(y.shape)
    errors = np.linalg.norm(y - right, axis=1) / np.linalg.norm(right, axis=1)
    bound = 1e-4 if device is CPU else 0.012
    assert errors.max() < bound, f"a head is off by {errors.max()}, where {bound} is allowed"
