"""Attention with RoPE and a cache: its description, and its meaning in NumPy."""

from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array

STEP_TOKENS = 4  # Up to so many at once, a token's bits do not depend on how many they are.


class Heads(NamedTuple):
    kv_heads: int
    group: int  # The heads of Q for each KV head.
    size: int
    interleaved: bool  # Whether RoPE turns neighbours together, or else i and i + size / 2.

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of Q, K and V."""
        kv = self.kv_heads * self.size
        return self.group * kv, kv, kv


class Attend(NamedTuple):
    """The tokens' keys and values join the cache, and each token attends to what it can see."""

    heads: Heads
    qkv: Array  # float32, [token][the heads of Q, then of K, then of V]
    y: Array  # [token][the heads of Q]
    start: Array  # One int32: the position of the first token.
    cache: Array  # On the CPU float32, [keys, values][KV head][position][head].
    turns: Array  # See rope.py.
    window: int
    gains: tuple[Array, Array] | None  # Of the norms of Q's heads and of K's.
    eps: float
    counters: Array  # int32 zeros, one for each head of Q.


@np.errstate(all="ignore")
def attend_on_cpu(call: Attend) -> None:
    (kv_heads, group, size, _), tokens, start = call.heads, len(call.qkv), int(call.start[0])
    q, k, v = np.split(call.qkv.reshape(tokens, -1, size), [-2 * kv_heads, -kv_heads], axis=1)
    if call.gains:
        q, k = _normed(q, call.gains[0], call.eps), _normed(k, call.gains[1], call.eps)
    turns = call.turns[start : start + tokens, None]
    q, k = (_turned(each, turns, call.heads.interleaved) for each in (q, k))
    keys, values = call.cache
    keys[:, start : start + tokens] = k.swapaxes(0, 1)
    values[:, start : start + tokens] = v.swapaxes(0, 1)

    y = call.y.reshape(q.shape)
    at_once = 1 if tokens <= STEP_TOKENS else 128  # BLAS orders its sums by the shapes.
    for first in range(0, tokens, at_once):
        positions = np.arange(start + first, start + min(first + at_once, tokens))
        seen = slice(max(positions[0] - call.window + 1, 0), positions[-1] + 1)
        back = positions[:, None] - np.arange(seen.start, seen.stop)
        queries = q[first : first + at_once].swapaxes(0, 1).reshape(kv_heads, group, -1, size)
        scores = queries.copy() @ keys[:, None, seen].mT * np.float32(size**-0.5)
        scores[..., (back < 0) | (back >= call.window)] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights @ values[:, None, seen] / weights.sum(-1, keepdims=True)
        y[first : first + at_once] = mixed.reshape(kv_heads * group, -1, size).swapaxes(0, 1)


def _normed(heads: Array, gain: Array, eps: float) -> Array:
    return heads / np.sqrt(np.mean(heads * heads, -1, keepdims=True) + np.float32(eps)) * gain


def _turned(heads: Array, turns: Array, interleaved: bool) -> Array:
    """Scores do not depend on the order of a head's values, so the result has them in halves."""
    first, second = (heads[..., ::2], heads[..., 1::2]) if interleaved else np.split(heads, 2, -1)
    cos, sin = turns[..., 0], turns[..., 1]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
