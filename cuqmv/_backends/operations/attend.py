"""Causal attention, with norms, RoPE and a cache."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.base import Operation, rms_normed
from cuqmv._backends.pages import CacheArrays, HostCache
from cuqmv._plan.attention import INVARIANT_TOKENS, CacheLayout

_BLOCK_QUERIES = 128  # The CPU holds the scores of so many tokens at a time.


@dataclass(frozen=True, kw_only=True)
class Attend(Operation):
    """The new keys and values join the cache, and each token attends to those that it can see.

    q, the gate and the result are (B, T, heads, size), and k and v (B, T, kv_heads, size). The
    state is the cache's CacheArrays. A row that takes no part gets zeros.
    """

    INPUTS: ClassVar = {
        **{name: name for name in ("q", "k", "v", "starts", "sinks", "cos_sin")},
        **{"q_gain": "the gain of Q's norm", "k_gain": "the gain of K's norm"},
        **{name: name for name in ("gate", "frequencies", "seats")},
    }
    ALIGNED = ("out 0",)

    cache: CacheLayout
    q: Any
    k: Any  # Without k and v, the cache must already hold these tokens.
    v: Any
    starts: Any  # (B,): the position of each sequence's first token, or -1 to leave it alone.
    scale: float
    sinks: Any = None  # (heads,): one more score in each softmax, which has no value.
    q_gain: Any = None
    k_gain: Any = None
    q_eps: float = 0
    k_eps: float = 0
    v_eps: float | None = None  # With it, V's heads get an RMS norm that has no gain.
    gate: Any = None  # Its sigmoid multiplies the result.

    # RoPE's angles come from a table of (context, pairs, 2), or else from uint64 frequencies in
    # units of 2**-64 of a turn, whose cosines and sines are multiplied by the magnitude.
    cos_sin: Any = None
    frequencies: Any = None
    magnitude: float = 1
    interleaved: bool = False  # Whether a pair is two neighbours, or else i and i + pairs.

    # (B, 2) int32: each sequence's slot in the cache, and the rows of padding before its first
    # token. Without seats, sequence b has slot b and no padding.
    seats: Any = None
    is_settled: bool = False  # See DecodeArguments in kernels_cu/attention/decode.cuh.
    # With it, a step gives a token the same bits in any row of a call of up to so many sequences.
    planned_sequences: int | None = None
    is_skewed: bool = False  # Whether one context is far longer than the rest. It changes no bit.

    def compute(self) -> None:
        y, tokens = np.zeros(self.q.shape, np.float32), self.q.shape[1]
        seats = [(b, 0) for b in range(len(y))] if self.seats is None else self.seats.tolist()
        caches = [HostCache(self.cache, CacheArrays(*self.state), slot) for slot, _ in seats]
        active = [(b, start) for b, start in enumerate(self.starts.tolist()) if start != -1]
        for b, start in active:  # A bad start must leave every sequence as it was.
            caches[b].check_start(start, tokens - seats[b][1])
        at_once = 1 if tokens <= INVARIANT_TOKENS else _BLOCK_QUERIES  # BLAS's sums go by shapes.
        for b, start in active:
            for first in range(padding := seats[b][1], tokens, at_once):
                rows = b, slice(first, first + at_once)
                y[rows] = self._attend(rows, caches[b], start + first - padding)
        if self.gate is not None:
            y /= 1 + np.exp(-self.gate.astype(np.float32))
        self.results[0][...] = y

    def _attend(self, rows: tuple[int, slice], cache: HostCache, start: int) -> Array:
        q = self._turned(rms_normed(self.q[rows], self.q_gain, self.q_eps), start)
        if self.k is not None:
            k = self._turned(rms_normed(self.k[rows], self.k_gain, self.k_eps), start)
            gain = None if self.v_eps is None else np.ones(1)
            cache.write(start, k, rms_normed(self.v[rows], gain, self.v_eps or 0))
        (tokens, heads, size), seen = q.shape, self.cache.first_seen(start)
        keys, values = cache.read(seen, start + tokens)[:, :, None]
        queries = q.swapaxes(0, 1).reshape(len(keys), -1, tokens, size).copy()
        scores = queries @ keys.mT * np.float32(self.scale)
        back = np.arange(start, start + tokens)[:, None] - np.arange(seen, start + tokens)
        scores[..., (back < 0) | (back >= self.cache.window)] = -np.inf
        peaks = scores.max(-1, keepdims=True)
        weights = np.exp(scores - peaks)
        totals = weights.sum(-1, keepdims=True)
        if self.sinks is not None:
            totals += np.exp(self.sinks.astype(np.float32).reshape(len(keys), -1, 1, 1) - peaks)
        return (weights @ values / totals).reshape(heads, tokens, size).swapaxes(0, 1)

    def _turned(self, heads: Array, start: int) -> Array:
        heads, positions = heads.astype(np.float32), np.arange(start, start + len(heads))
        if self.frequencies is not None:
            angles = np.outer(positions.astype(np.uint64), self.frequencies) * (math.tau / 2**64)
            cos, sin = (self.magnitude * np.array([np.cos(angles), np.sin(angles)])).astype(
                np.float32
            )
        elif self.cos_sin is not None:
            cos, sin = np.moveaxis(self.cos_sin[positions].astype(np.float32), -1, 0)
        else:
            return heads
        turned, cos, sin = heads[..., : 2 * cos.shape[1]], cos[:, None], sin[:, None]
        a, b = (turned[..., ::2], turned[..., 1::2]) if self.interleaved else np.split(turned, 2, 2)
        a[...], b[...] = a * cos - b * sin, b * cos + a * sin
        return heads
