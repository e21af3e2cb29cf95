"""What `cuqmv check` multiplies. Each function gives a result and its float64 reference.

NumPy makes the inputs and the references, so they owe nothing to the card.
"""

import math
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from ml_dtypes import bfloat16

import cuqmv
from cuqmv import QuantizedWeight

Pair: TypeAlias = tuple[Any, Any]

K = 2304  # Nine k tiles, which split-K cannot share out evenly.
N = 1100
_DISTINCT_ROWS = 256
_EXPERTS, _CHOSEN = 8, 2


class Target(NamedTuple):
    """Where the work is done."""

    device: Any = "cuda"
    library: str = "cupy"

    def put(self, array: Any) -> Any:
        return import_module(self.library).asarray(array)


def on_host(array: Any) -> Any:
    return (array if isinstance(array, np.ndarray) else array.get()).astype(np.float64)


def gaussian(*shape: int, dtype: Any = bfloat16, seed: int = 0, scale: float = 1) -> Any:
    return np.random.default_rng([seed, *shape]).normal(0, scale, shape).astype(dtype)


@cache
def few_rows(format: str, k: int) -> QuantizedWeight:
    """Quantizing on the CPU is slow, so larger weights repeat these rows at random."""
    return cuqmv.quantize(gaussian(_DISTINCT_ROWS, k, dtype=np.float32, scale=k**-0.5), format)


def pick_rows(count: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).integers(0, _DISTINCT_ROWS, count)


def _weight(on: Target, format: str, n: int = N, k: int = K, seed: int = 0) -> Pair:
    """A weight, and its dense form."""
    few, rows = few_rows(format, k), pick_rows(n, seed)
    return few[rows].to(on.device), on_host(cuqmv.dequantize(few))[rows]


def _experts(on: Target, format: str, n: int, k: int, seed: int = 0) -> Pair:
    """Experts, and a function that multiplies x of (T, 1 or k, K) by those with ids of (T, k)."""
    few, rows = few_rows(format, k), pick_rows(_EXPERTS * n, seed).reshape(_EXPERTS, n)

    def multiply(x: Any, ids: Any) -> Any:
        return np.take_along_axis(x @ on_host(cuqmv.dequantize(few)).T, rows[ids], axis=2)

    return cuqmv.stack([few[own] for own in rows]).to(on.device), multiply


def _pick_experts(tokens: int) -> Any:
    return np.argsort(gaussian(tokens, _EXPERTS, dtype=float))[:, :_CHOSEN].astype(np.int32)


def _silu(values: Any) -> Any:
    return values / (1 + np.exp(-values))


def product(on: Target, format: str, dtype: Any, tokens: int, n: int) -> Pair:
    (w, dense), x = _weight(on, format, n), gaussian(tokens, K, dtype=dtype)
    return cuqmv.linear(on.put(x), w), on_host(x) @ dense.T


def rows(on: Target, format: str) -> Pair:
    (w, dense), ids = _weight(on, format, 40), np.arange(40) * 7 % 40
    return cuqmv.take(w, on.put(ids)), dense[ids]


def options(on: Target, tokens: int) -> Pair:
    (w, dense), x = _weight(on, "q4_k"), gaussian(tokens, K)
    gain, bias, residual = gaussian(K), gaussian(N), gaussian(tokens, N)
    y = cuqmv.linear(
        on.put(x),
        w,
        norm=cuqmv.RmsNorm(on.put(gain)),
        bias=on.put(bias),
        activation="silu",
        residual=on.put(residual),
    )
    x, gain, bias, residual = map(on_host, (x, gain, bias, residual))
    normed = x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-5) * gain
    return y, _silu(normed @ dense.T + bias) + residual


def strides(on: Target, tokens: int) -> Pair:
    (w, dense), x = _weight(on, "q4_k"), gaussian(K, tokens)
    out = on.put(np.full((N, tokens), math.nan, bfloat16))
    cuqmv.linear(on.put(x).T, w, out=out.T)
    return on_host(out).T, on_host(x).T @ dense.T


def invariance(on: Target, tokens: int) -> Pair:
    """The reference is the same row among others."""
    (w, _), x = _weight(on, "q4_k"), on.put(gaussian(tokens, K))
    alone, together = (
        cuqmv.linear(each, w, invariant_up_to=tokens, out_dtype=np.float32) for each in (x[-1:], x)
    )
    return alone, on_host(together)[-1:]


def fused(on: Target, tokens: int) -> Pair:
    parts, dense = zip(_weight(on, "q4_k"), _weight(on, "q6_k", 200), strict=True)
    x = gaussian(tokens, K)
    results = cuqmv.linear(on.put(x), cuqmv.fuse(*parts))
    return np.hstack([on_host(y) for y in results]), on_host(x) @ np.vstack(dense).T


def gated(on: Target, tokens: int, up_format: str) -> Pair:
    parts, (gate, up) = zip(_weight(on, "q4_k"), _weight(on, up_format, seed=1), strict=True)
    x = gaussian(tokens, K)
    y, x = cuqmv.glu(on.put(x), cuqmv.fuse(*parts)), on_host(x)
    return y, _silu(x @ gate.T) * (x @ up.T)


def gathered(on: Target, tokens: int, n: int) -> Pair:
    (experts, multiply), x = _experts(on, "q4_k", n, K), gaussian(tokens, K)
    ids = _pick_experts(tokens)
    return cuqmv.gather_linear(on.put(x), experts, on.put(ids)), multiply(on_host(x)[:, None], ids)


def mixture(on: Target, tokens: int) -> Pair:
    parts, (gate, up) = zip(*(_experts(on, "q4_k", 256, 512, seed) for seed in (0, 1)), strict=True)
    (last, down), x = _experts(on, "q6_k", 520, 256), gaussian(tokens, 512)
    ids, weights = _pick_experts(tokens), gaussian(tokens, _CHOSEN, dtype=np.float32)
    ids[::3, -1] = -1
    y = cuqmv.moe(on.put(x), cuqmv.fuse(*parts), last, on.put(ids), on.put(weights))
    x = on_host(x)[:, None]
    chosen = down(_silu(gate(x, ids)) * up(x, ids), ids)
    return y, np.einsum("tjn,tj->tn", chosen, weights * (ids >= 0))


def routing(on: Target, tokens: int) -> Pair:
    """Each expert's weight, which is 0 unless it is chosen."""
    x, router = gaussian(tokens, K), gaussian(60, K, seed=1, scale=K**-0.5)
    ids, weights = cuqmv.route(on.put(x), on.put(router), 4)
    scores = np.exp(on_host(x) @ on_host(router).T)
    scores[scores < np.sort(scores)[:, -4, None]] = 0
    found = np.zeros_like(scores)
    np.put_along_axis(found, on_host(ids).astype(int), on_host(weights), axis=1)
    return found, scores / scores.sum(axis=1, keepdims=True)


def quantizing(on: Target) -> Pair:
    dense = gaussian(32, 1024, dtype=np.float32)
    return cuqmv.dequantize(cuqmv.quantize(on.put(dense), "int4").to("cpu")), on_host(dense)


def attention(on: Target, size: int) -> Pair:
    """A prompt and then steps, with a window. The result has a row for each token."""
    tokens, window = 600, 300
    q, k, v = (gaussian(1, tokens, n, size, seed=seed) for seed, n in enumerate((4, 1, 1)))
    cache, found = cuqmv.KvCache(1, tokens, 1, size, window=window, device=on.device), []
    for start, end in (0, 595), (595, 599), (599, 600):
        arrays = [on.put(a) for a in (q[:, start:end], k[:, start:end], v[:, start:end])]
        y = cuqmv.attention(arrays[0], arrays[1], arrays[2], cache, on.put([start]))
        found.append(on_host(y)[0])
    back = np.subtract.outer(np.arange(tokens), np.arange(tokens))[:, None]
    scores = on_host(q)[0] @ on_host(k)[0, :, 0].T / math.sqrt(size)
    shares = np.exp(scores) * ((back >= 0) & (back < window))
    wanted = shares @ on_host(v)[0, :, 0] / shares.sum(-1, keepdims=True)
    return np.vstack(found).reshape(tokens, -1), wanted.reshape(tokens, -1)
