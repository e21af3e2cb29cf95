"""What is measured: shapes, random operands, and timed products whose outputs are checked."""

import dataclasses

import cupy as cp
import ml_dtypes
import numpy as np

import cuqmv
from benchmarks import foreign, modes
from benchmarks.timing import count_copies, time_calls
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import wrap

BFLOAT16 = cp.dtype(ml_dtypes.bfloat16)
HEADLINE, FORMATS = modes.HEADLINE, modes.FORMATS
LAYER = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]  # Llama-3-8B's
SHAPES = [HEADLINE, *LAYER, (2048, 2048)]
MATVEC_TOKENS = [1, 2, 3, 4, 8, 16]
GEMM_SHAPES = LAYER[2:]
GEMM_TOKENS = [32, 64, 128, 256, 1024, 4096]
STEP_TOKENS = [4, 8, 16, *range(32, 641, 32)]


def card_name():
    return cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id)["name"].decode()


def gaussian(shape, dtype=BFLOAT16, scale=1.0):
    values = cp.random.default_rng(shape[0]).standard_normal(shape, dtype=cp.float32)
    return (values * scale).astype(dtype)


def random_weight(shape, format):
    """int4 is symmetric; the other int formats keep their default, an offset."""
    symmetric = True if format == "int4" else None
    return cuqmv.quantize(gaussian(shape, cp.float32, 0.02), format, symmetric=symmetric)


def clone(w):
    tiles, tables = handle(w).stored.tiles.copy(), handle(w).stored.tables.copy()
    return wrap(dataclasses.replace(handle(w).stored, tiles=tiles, tables=tables), handle(w).device)


def stored_bytes(w):
    return w.bits_per_weight * w.shape[-2] * w.shape[-1] / 8


def exact(x, w):
    return x.astype(cp.float64) @ cuqmv.dequantize(w).astype(cp.float64).T


class Product:
    """One weight, in enough copies that none stays in L2."""

    def __init__(self, first):
        self.copies = [clone(first) for _ in range(count_copies(first.nbytes))]
        self.bytes = stored_bytes(first)
        self.checked = slice(0, None, max(first.shape[0] // 2048, 1) | 1)
        self.dense = cuqmv.dequantize(first)[self.checked].astype(cp.float64)

    @classmethod
    def random(cls, shape, format):
        return cls(random_weight(shape, format))

    def time(self, tokens, dtype=BFLOAT16, after_norm=False):
        n, k = self.copies[0].shape
        x, y = gaussian((tokens, k), dtype), cp.empty((tokens, n), dtype)

        def call(w):
            cuqmv.linear(foreign.rms_norm(x, x) if after_norm else x, w, out=y)

        microseconds = time_calls(call, self.copies, lambda: y.view(cp.uint8).fill(0xFF))
        rows = slice(0, None, max(tokens // 64, 1) | 1)
        expected = x[rows].astype(cp.float64) @ self.dense.T
        cuqmv.testing.assert_snr(y[rows, self.checked], expected)
        return microseconds


class Gated:
    """Like Product, for `glu`. The shape is that of the gate."""

    def __init__(self, shape, format):
        w = random_weight(shape, format)
        self.copies = [cuqmv.fuse(clone(w), clone(w)) for _ in range(count_copies(2 * w.nbytes))]
        self.w = w

    def time(self, tokens):
        n, k = self.w.shape
        x, y = gaussian((tokens, k)), cp.empty((tokens, n), BFLOAT16)
        microseconds = time_calls(
            lambda w: cuqmv.glu(x, w, out=y), self.copies, lambda: y.view(cp.uint8).fill(0xFF)
        )
        sums = exact(x[-1], self.w)
        cuqmv.testing.assert_snr(y[-1], sums * sums / (1 + cp.exp(-sums)))
        return microseconds


class Routed:
    """Like Product, for `gather_linear` with random routes. The shape is that of one expert."""

    EXPERTS = modes.ROUTED_EXPERTS

    def __init__(self, shape, format, chosen=modes.ROUTED_CHOICES):
        self.w, self.chosen = random_weight((self.EXPERTS, *shape), format), chosen
        least_read = self.w.nbytes * chosen / self.EXPERTS
        self.copies = [clone(self.w) for _ in range(count_copies(least_read))]

    def time(self, tokens):
        _, n, k = self.w.shape
        routes = np.random.default_rng(0).random((tokens, self.EXPERTS)).argsort()[:, : self.chosen]
        x, ids = gaussian((tokens, k)), cp.asarray(routes)
        y = cp.empty((*ids.shape, n), BFLOAT16)
        microseconds = time_calls(
            lambda w: cuqmv.gather_linear(x, w, ids, out=y),
            self.copies,
            lambda: y.view(cp.uint8).fill(0xFF),
        )
        cuqmv.testing.assert_snr(y[-1, -1], exact(x[-1], self.w[int(routes[-1, -1])]))
        return microseconds
