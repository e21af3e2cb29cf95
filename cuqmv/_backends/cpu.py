"""Calls on the CPU. Only a slice of a weight is dense at any time."""

import functools

import numpy as np

from cuqmv._arrays import Array, row_slices
from cuqmv._backends.activations import ACTIVATIONS, GATES
from cuqmv._backends.call import Call
from cuqmv._formats.plain import Plain


@np.errstate(all="ignore")  # Infinities and NaNs pass through in silence, as they do on a GPU.
def run(call: Call) -> None:
    if call.x is None:
        call.weights[0].write_dense(call.results[0], call.ids)
        return
    x = call.x if call.gain is None else _normed(call.x, call.gain, call.eps)
    if call.router is not None:
        _route(x, call)
        return
    sums = _sums(x, call) if call.mix is None else [_mixture(x, call)]
    if call.residual is not None:
        sums[0] += call.residual.astype(np.float32, copy=False)
    # Last, as they may overlap the inputs.
    for out, result in zip(call.results, sums, strict=True):
        out[...] = result


def _sums(x: Array, call: Call) -> list[Array]:
    sums = [_product(x, w, call.ids, call.invariant_up_to is not None) for w in call.weights]
    for total, bias in zip(sums, call.biases, strict=False):
        if bias is not None:
            total += bias.astype(np.float32, copy=False)
    if not call.activation:
        return sums
    if call.is_gated:
        return [GATES[call.activation](*sums)]
    return list(map(ACTIVATIONS[call.activation], sums))


def _mixture(x: Array, call: Call) -> Array:
    """An expert at a time, so that each is dequantized once."""
    ids, mix = (a.reshape(-1, a.shape[-1]) for a in (call.ids, call.mix.astype(np.float32)))
    tokens, n = x.reshape(len(ids), -1), call.weights[2].shape[1]
    terms = np.zeros((*ids.shape, n), np.float32)
    for expert in np.unique(ids[ids >= 0]):
        chosen, weights = np.nonzero(ids == expert), [w.expert(int(expert)) for w in call.weights]
        biases = tuple(bias if bias is None else bias[expert] for bias in call.biases)
        own = call._replace(weights=tuple(weights[:2]), biases=biases[:2], ids=None)
        (hidden,) = _sums(tokens[chosen[0]], own)
        own = own._replace(weights=(weights[2],), biases=biases[2:], activation=None)
        terms[chosen] = mix[chosen][:, None] * _sums(hidden, own)[0]
    return functools.reduce(np.add, terms.swapaxes(0, 1)).reshape(*x.shape[:-1], n)


def _route(x: Array, call: Call) -> None:
    """In float64, so that the order of BLAS's sums hardly ever shows."""
    (ids, weights), (bias,) = call.results, call.biases
    logits = x.astype(np.float64) @ call.router.astype(np.float64).T
    logits = (logits if bias is None else logits + bias.astype(np.float64)).astype(np.float32)
    ids[...] = np.argsort(-np.fmin(logits, np.inf), kind="stable")[..., : ids.shape[-1]]
    # The logarithms of the scores, which cannot underflow.
    scores = -np.logaddexp(0, -logits) if call.activation == "sigmoid" else logits
    chosen = np.take_along_axis(scores, ids, axis=-1).astype(np.float64)
    if call.normalizes or call.activation == "softmax":
        among = chosen if call.normalizes else scores.astype(np.float64)
        chosen -= np.logaddexp.reduce(among, axis=-1, keepdims=True)
    weights[...] = np.exp(chosen)


def _normed(x: Array, gain: Array, eps: float) -> Array:
    """In float64, where no square overflows."""
    wide = np.array(x, np.float64, order="C")
    wide /= np.sqrt(np.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return wide * gain.astype(np.float64)


def _product(x: Array, w: Plain, ids: Array | None = None, row_by_row: bool = False) -> Array:
    """BLAS orders its sums by the shapes, so only `row_by_row` are a row's bits its own."""
    n, k = w.shape[-2], x.shape[-1]
    if ids is not None:
        x = np.broadcast_to(x[:, None] if x.ndim == 2 else x, (*ids.shape, k))
        sums = np.empty((*ids.shape, n), np.float32)
        for expert in np.unique(ids):
            chosen = ids == expert
            sums[chosen] = _product(x[chosen], w.expert(int(expert)), None, row_by_row)
        return sums
    tokens = np.asarray(x).reshape(-1, k).astype(np.float32, copy=False)
    flat = np.empty((len(tokens), n), np.float32)
    for rows in row_slices(n, k, np):
        dense = w.dense_rows(rows).T
        flat[:, rows] = [token.copy() @ dense for token in tokens] if row_by_row else tokens @ dense
    return flat.reshape(*x.shape[:-1], n)
