"""Products on the CPU. Only a slice of the weight is dense at any time."""

import numpy as np

from cuqmv._arrays import Array, row_slices
from cuqmv._plain import Plain


def multiply(x: Array, w: Plain, bias: Array | None, out: Array | None) -> Array:
    n, k = w.shape
    tokens = np.asarray(x).reshape(-1, k).astype(np.float32, copy=False)
    y = np.empty((len(tokens), n), x.dtype)
    # Infinities and NaNs pass through in silence, as they do on a GPU.
    with np.errstate(all="ignore"):
        for rows in row_slices(n, max(k, len(tokens) // 16), np):
            sums = tokens @ w.dense_rows(rows).T
            y[:, rows] = sums if bias is None else sums + bias[rows].astype(np.float32)
    y = y.reshape(*x.shape[:-1], n)
    if out is None:
        return y
    out[...] = y
    return out
