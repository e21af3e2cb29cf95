"""Repeated calls reuse a launch, and only when they may."""

import gc
import tracemalloc

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, to_numpy
from cuqmv._ops import running
from cuqmv._runtime.facts import Override
from tests.support import check, gaussian, quantized
from tests.support.frameworks import to_torch


@pytest.mark.parametrize("tokens", [2, 20])
def test_replays_take_every_new_address(kernels, monkeypatch, tokens):
    weights = [quantized(40, 256, f, kernels, i)[0] for i, f in enumerate(["q4_k", "q6_k", "q4_k"])]
    mixed, pair = cuqmv.fuse(*weights), cuqmv.fuse(weights[0], weights[2])
    unlike, experts = (
        cuqmv.fuse(*weights[:2]),
        cuqmv.quantize(gaussian((5, 9, 256)), "q4_k").to(kernels),
    )
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(override=Override(batch_rank=2)))

    def run(seed):
        shapes = [(tokens, 256), (tokens, 40), (tokens, 40), 40, 40]
        x, residual, out, a, b = (
            kernels.upload(gaussian(shape, FLOAT16, seed + i)) for i, shape in enumerate(shapes)
        )
        wide = kernels.upload(gaussian((tokens, 256), seed=seed))
        ids = kernels.upload(np.random.default_rng(seed).integers(0, 5, (tokens, 2)))
        return [
            cuqmv.linear(wide, weights[0]),
            cuqmv.glu(x, unlike),
            cuqmv.gather_linear(x, experts, ids),
            cuqmv.take(weights[0], ids),
            cuqmv.take(weights[0], ids, dtype=FLOAT16),
            *cuqmv.linear(x, mixed, bias=(None, a, b), out=(None, None, out)),
            cuqmv.glu(x, pair, bias=(a, b)),
            cuqmv.glu(x, pair, bias=(a, b), activation="relu"),
            cuqmv.linear(x, weights[1], bias=a, residual=residual, out=residual),
        ]

    expected, _alive = run(1), run(10)
    monkeypatch.setattr(running, "Caller", None)
    for actual, wanted in zip(run(1), expected, strict=True):
        np.testing.assert_array_equal(to_numpy(actual), to_numpy(wanted))


def test_the_same_layout_at_an_awkward_address(kernels):
    w, dense = quantized(256, 256, "q4_k", kernels)
    values = gaussian(4000, FLOAT16)
    for x_at, residual_at, out_at in (
        (0, 1000, 2000),
        (1, 1000, 2000),
        (0, 1000, 760),
        (0, 900, 901),
    ):
        buffer = kernels.upload(values.copy())
        x, residual, out = (buffer[at:][:768].reshape(3, 256) for at in (x_at, residual_at, out_at))
        before = to_numpy(x).copy(), to_numpy(residual).copy()
        check(cuqmv.linear(x, w, residual=residual, out=out), before[0], dense, before[1])


def test_checks_still_hold_after_a_good_call(kernels):
    w, _ = quantized(16, 64, "int4", kernels)
    x = gaussian((2, 64), FLOAT16)
    cuqmv.linear(kernels.upload(x), w)
    with pytest.raises(TypeError, match="int16"):
        cuqmv.linear(kernels.upload(x.view(np.int16)), w)
    if not kernels.holds(x):
        with pytest.raises(ValueError, match="x is on cpu"):
            cuqmv.linear(np.broadcast_to(x, x.shape), w)


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_memory_stays_flat(gpu, framework):
    w, _ = quantized(64, 256, "q4_k", gpu)
    x = gaussian((100, 256), FLOAT16)
    x = to_torch(x, gpu) if framework == "torch" else gpu.upload(x)
    inputs = [x[:1]] * 900 + [x[:tokens] for tokens in range(1, 101)]  # More than are kept.

    def used_after(rounds):
        for each in inputs * rounds:
            cuqmv.linear(each, w)
        gc.collect()
        pools = gpu.xp.get_default_memory_pool().total_bytes()
        if framework == "torch":
            pools += pytest.importorskip("torch").cuda.memory_reserved()
        return pools, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = used_after(2), used_after(100)
    finally:
        tracemalloc.stop()
    assert after[0] == before[0]
    assert after[1] < before[1] + 500_000
