"""Calls on the CPU. Only a slice of a weight is dense at any time."""

import numpy as np

from cuqmv._arrays import Array, row_slices
from cuqmv._backends.activations import ACTIVATIONS
from cuqmv._backends.call import Call
from cuqmv._formats.plain import Plain


@np.errstate(all="ignore")  # Infinities and NaNs pass through in silence, as they do on a GPU.
def run(call: Call) -> None:
    if call.x is None:
        _write_rows(call.weights[0], call.ids, call.results[0])
        return
    x = call.x if call.gain is None else _normed(call.x, call.gain, call.eps)
    sums = [_product(x, w, call.ids, call.invariant_up_to is not None) for w in call.weights]
    for total, bias in zip(sums, call.biases, strict=False):
        if bias is not None:
            total += bias.astype(np.float32, copy=False)
    if call.activation:
        activate = ACTIVATIONS[call.activation]
        sums = [activate(sums[0]) * sums[1]] if call.is_gated else list(map(activate, sums))
    if call.residual is not None:
        sums[0] += call.residual.astype(np.float32, copy=False)
    # Last, as they may overlap the inputs.
    for out, result in zip(call.results, sums, strict=True):
        out[...] = result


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


def _write_rows(w: Plain, ids: Array | None, dense: Array) -> None:
    """`dense` is contiguous."""
    k = dense.shape[-1]
    flat, chosen = dense.reshape(-1, k), None if ids is None else ids.ravel()
    for rows in row_slices(len(flat), k, np):
        flat[rows] = w.dense_rows(rows if chosen is None else chosen[rows])
