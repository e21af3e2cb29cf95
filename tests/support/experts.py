"""A layer of experts with random weights, and its result in float64."""

import numpy as np

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._runtime.device import CPU
from cuqmv.testing import snr_db
from tests.support import BFLOAT16, gaussian

# Besides the roundings of a product, there are those of the hidden values and of each expert's row.
LEAST_DB = {BFLOAT16: 45, FLOAT16: 60, FLOAT32: 70}
BATCHES = {
    "as planned": None,
    "ungrouped": 0,
    "batches of 8": 1,
    "batches of 32": 2,
    "the largest batches": 99,
}


def force_batches(device, monkeypatch, name):
    """The number counts among batching.batch_sizes."""
    if device is not CPU:
        override = device.facts.override._replace(batch_rank=BATCHES[name])
        monkeypatch.setattr(device, "facts", device.facts._replace(override=override))


def silu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


class Layer:
    def __init__(self, device, experts=5, k=264, hidden=41, n=150, formats=("int4",) * 3):
        shapes = (experts, hidden, k), (experts, hidden, k), (experts, n, hidden)
        weights = [
            cuqmv.quantize(gaussian(shape, seed=100 + seed, scale=shape[2] ** -0.5), format)
            for seed, (shape, format) in enumerate(zip(shapes, formats, strict=True))
        ]
        self.dense = [cuqmv.dequantize(w).astype(np.float64) for w in weights]
        self.gate_up, self.down = cuqmv.fuse(*weights[:2]).to(device), weights[2].to(device)
        self.device, self.experts, self.k = device, experts, k

    def inputs(self, tokens, choices=2, dtype=BFLOAT16, seed=0):
        random = np.random.default_rng(seed)
        ids = random.integers(0, self.experts, (tokens, choices), np.int32)
        weights = random.uniform(0.1, 1, ids.shape).astype(FLOAT32)
        return gaussian((tokens, self.k), dtype, seed), ids, weights

    def run(self, x, ids, weights, **options):
        x, ids, weights = map(self.device.upload, (x, ids, weights))
        return to_numpy(cuqmv.moe(x, self.gate_up, self.down, ids, weights, **options))

    def expected(self, x, ids, weights, biases=None, unit=silu):
        x, weights = (np.asarray(a).astype(np.float64) for a in (x, weights))
        biases = biases or np.zeros((3, self.experts, 1))
        y = np.zeros((*x.shape[:-1], self.down.shape[1]))
        for expert in np.unique(ids[ids >= 0]):
            gate, up = (x @ self.dense[i][expert].T + biases[i][expert] for i in (0, 1))
            share = np.where(ids == expert, weights, 0).sum(-1, keepdims=True)
            y += share * (unit(gate, up) @ self.dense[2][expert].T + biases[2][expert])
        return y

    def check(self, x, ids, weights, **options):
        y = self.run(x, ids, weights, **options)
        assert y.dtype == x.dtype
        check_rows(y, self.expected(x, ids, weights))
        return y


def check_rows(y, expected, dtype=None):
    """The whole, and each row, so that one wrong row cannot hide."""
    y, least = to_numpy(y), LEAST_DB[dtype or y.dtype]
    assert y.shape == expected.shape
    rows = zip(y.reshape(-1, y.shape[-1]), expected.reshape(-1, y.shape[-1]), strict=True)
    for index, (row, wanted) in enumerate(rows):
        assert snr_db(row, wanted) >= least - 7 if wanted.any() else not row.any(), f"row {index}"
    assert y.size < 1024 or not expected.any() or snr_db(y, expected) >= least
