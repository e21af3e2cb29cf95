"""Attention with a cache."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from cuqmv._arrays import AnyArray, Array
from cuqmv._backends.gpu.replay import replay
from cuqmv._backends.operations.attend import Attend
from cuqmv._interop.frameworks import framework_of
from cuqmv._ops import checks
from cuqmv._ops.kv_cache import CacheMemory, KvCache, memory_of
from cuqmv._ops.norm import RmsNorm, gain_and_eps
from cuqmv._ops.running import Home, Results, run

_NO_NORMS: tuple[tuple[Array | None, float], ...] = (None, 0.0), (None, 0.0)
_OF_NORMS = "it must be a tuple of 2: the RmsNorm of Q's heads, and that of K's"


def attention(
    q: AnyArray,
    k: Array,
    v: Array,
    cache: KvCache,
    starts: Array,
    *,
    scale: float | None = None,
    sinks: Array | None = None,
    cos_sin: Array | None = None,
    norms: Sequence[RmsNorm | None] | None = None,
    out: Array | None = None,
) -> AnyArray:
    """Causal `softmax(scale * q @ keys.T) @ values`, after k and v have joined the cache.

    q and the result are (B, T, heads, size), and k and v (B, T, kv_heads, size), of one float type
    and with any strides. Row b belongs to the cache's sequence b, and Q's head h reads KV head
    `h // (heads // kv_heads)`. `scale` defaults to `size ** -0.5`. The result has the dtype of
    `out`, or else of q.

    `starts` is (B,) integers on the device: the position of each sequence's first new token. A
    smaller start than the last call's end goes back; with a window, by up to 16 tokens, or to 0. A
    start of -1 leaves that sequence alone, and gives it rows of zeros. Any other that does not fit
    raises on the CPU, and on a GPU gives rows of NaN.

    `norms` holds the RmsNorm of Q's heads and of K's. After them, `cos_sin` of (context, R / 2, 2)
    rotates the pairs (i, i + R / 2) of a head's first R values. `sinks` is (heads,): one more
    score in each head's softmax, unscaled and with no value.
    """
    if not isinstance(cache, KvCache):
        raise TypeError(f"cache is a {type(cache).__name__}; it must be a cuqmv.KvCache")
    pairs = _NO_NORMS
    if norms is not None:
        q_norm, k_norm = checks.check_each(norms, "norms", 2, _OF_NORMS)
        pairs = gain_and_eps(q_norm, "norms[0]"), gain_and_eps(k_norm, "norms[1]")
    y: AnyArray = attend(q, k, v, memory_of(cache), starts, scale, sinks, cos_sin, pairs, out)
    return y


def attend(
    q: Array,
    k: Array,
    v: Array,
    memory: CacheMemory,
    starts: Array,
    scale: float | None,
    sinks: Array | None,
    cos_sin: Array | None,
    norms: Sequence[tuple[Array | None, float]],
    out: Array | None,
) -> Any:
    """torch's operator starts here, since it has the cache's memory but not the KvCache."""
    (q_gain, q_eps), (k_gain, k_eps) = norms
    scale = memory.layout.head_size**-0.5 if scale is None else _check_scale(scale)
    arrays = q, k, v, starts, sinks, cos_sin, q_gain, k_gain, None, None, None, out
    if results := replay(memory.replays, options := (scale, q_eps, k_eps), arrays):
        return results[0]
    framework_of(k, "k"), framework_of(v, "v"), framework_of(starts, "starts")  # They must exist.
    inputs: dict[str, Any] = dict(zip(Attend.INPUTS, arrays, strict=False))
    op = Attend(
        **inputs,
        results=(out,),
        state=memory.arrays,
        cache=memory.layout,
        scale=scale,
        q_eps=q_eps,
        k_eps=k_eps,
    )
    home = Home(memory.device, memory.replays, options, owner="the cache")
    return run(op, partial(_check, memory.sequences), home)[0]


def _check_scale(scale: object) -> float:
    if isinstance(scale, bool) or not isinstance(scale, float | Real):
        raise TypeError(f"scale is {scale!r:.80}; it must be a number")
    if not abs(float(scale)) < 2.0**100:
        raise ValueError(f"scale is {scale}; it must be finite, and below 2**100 in size")
    return float(scale)


def _check(sequences: int, op: Attend) -> Results:
    q, (context, kv_heads, size, *_) = op.q, op.cache
    checks.check_floats(q, "q")
    if q.shape[3:] != (size,) or len(q) > sequences or q.shape[2] % kv_heads or not q.shape[2]:
        raise ValueError(
            f"q has shape {q.shape}; for this cache it must be (B, T, heads, {size}), with B at "
            f"most {sequences}, and heads a multiple of {kv_heads}"
        )
    for name, array in ("k", op.k), ("v", op.v):
        checks.check_floats(array, name, (*q.shape[:2], kv_heads, size))
        if array.dtype != q.dtype:
            raise TypeError(f"{name} is {array.dtype}; it must have q's dtype, {q.dtype}")
    if op.starts.dtype not in (np.int32, np.int64):
        raise TypeError(f"starts is {op.starts.dtype}; it must be int32 or int64")
    if op.starts.shape != q.shape[:1]:
        raise ValueError(f"starts has shape {op.starts.shape}; it must be {q.shape[:1]}")
    for slot, length in ("sinks", q.shape[2]), ("q_gain", size), ("k_gain", size):
        if (vector := getattr(op, slot)) is not None:
            checks.check_floats(vector, op.INPUTS[slot], (length,))
    if (table := op.cos_sin) is not None:
        checks.check_floats(table, "cos_sin")
        if table.shape[2:] != (2,) or len(table) < context or not 0 < 2 * table.shape[1] <= size:
            raise ValueError(
                f"cos_sin has shape {table.shape}; it must be (context, R / 2, 2), with at least "
                f"{context} positions, and R from 2 to {size}"
            )
    return Results([q.shape], [checks.result_type(op.results, q.dtype)])
