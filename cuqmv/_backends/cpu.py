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
    sums = [_product(call.x, w, call.ids) for w in call.weights]
    for total, bias in zip(sums, call.biases, strict=False):
        for addend in bias, call.residual:
            if addend is not None:
                total += addend.astype(np.float32, copy=False)
    if call.activation:
        sums = [ACTIVATIONS[call.activation](sums[0]) * sums[1]]
    for out, result in zip(
        call.results, sums, strict=True
    ):  # Last, as they may overlap the inputs.
        out[...] = result


def _product(x: Array, w: Plain, ids: Array | None = None) -> Array:
    n, k = w.shape[-2], x.shape[-1]
    if ids is not None:
        x = np.broadcast_to(x[:, None] if x.ndim == 2 else x, (*ids.shape, k))
        sums = np.empty((*ids.shape, n), np.float32)
        for expert in np.unique(ids):
            chosen = ids == expert
            sums[chosen] = _product(x[chosen], w.expert(int(expert)))
        return sums
    tokens = np.asarray(x).reshape(-1, k).astype(np.float32, copy=False)
    flat = np.empty((len(tokens), n), np.float32)
    for rows in row_slices(n, k, np):
        flat[:, rows] = tokens @ w.dense_rows(rows).T
    return flat.reshape(*x.shape[:-1], n)


def _write_rows(w: Plain, ids: Array | None, dense: Array) -> None:
    """`dense` is contiguous."""
    k = dense.shape[-1]
    flat, chosen = dense.reshape(-1, k), None if ids is None else ids.ravel()
    for rows in row_slices(len(flat), k, np):
        flat[rows] = w.dense_rows(rows if chosen is None else chosen[rows])
