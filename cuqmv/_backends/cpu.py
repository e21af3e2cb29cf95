"""Products on the CPU, the twin of _product.py. Only a slice of a weight is dense at any time."""

from collections.abc import Sequence

import numpy as np

from cuqmv._arrays import Array, row_slices
from cuqmv._backends.activations import ACTIVATIONS
from cuqmv._formats.plain import Plain

# Infinities and NaNs pass through in silence, as they do on a GPU. Results are written last, since
# they may overlap the inputs.


@np.errstate(all="ignore")
def linear(
    x: Array,
    weights: Sequence[Plain],
    biases: Sequence[Array | None],
    residual: Array | None,
    outs: Sequence[Array],
    are_new: bool,
) -> None:
    results = [_sums(x, w, bias, residual) for w, bias in zip(weights, biases, strict=True)]
    for out, result in zip(outs, results, strict=True):
        out[...] = result


@np.errstate(all="ignore")
def glu(
    x: Array,
    weights: Sequence[Plain],
    biases: Sequence[Array | None],
    activation: str,
    out: Array,
    is_new: bool,
) -> None:
    gate, up = (_sums(x, w, bias) for w, bias in zip(weights, biases, strict=True))
    out[...] = ACTIVATIONS[activation](gate) * up


@np.errstate(all="ignore")
def gather_linear(x: Array, w: Plain, ids: Array, out: Array, is_new: bool) -> None:
    x = np.broadcast_to(x[:, None] if x.ndim == 2 else x, (*ids.shape, x.shape[-1]))
    result = np.empty_like(out)
    for expert in np.unique(ids):
        chosen = ids == expert
        result[chosen] = _sums(x[chosen], w.expert(int(expert)))
    out[...] = result


def _sums(x: Array, w: Plain, *addends: Array | None) -> Array:
    n, k = w.shape[0], x.shape[-1]
    tokens = np.asarray(x).reshape(-1, k).astype(np.float32, copy=False)
    flat = np.empty((len(tokens), n), np.float32)
    for rows in row_slices(n, k, np):
        flat[:, rows] = tokens @ w.dense_rows(rows).T
    sums = flat.reshape(*x.shape[:-1], n)
    for addend in addends:
        if addend is not None:
            sums += addend.astype(np.float32, copy=False)
    return sums
