"""Weights whose columns are stored in another order."""

from dataclasses import replace

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.act_order import Order
from cuqmv._runtime.device import CPU
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import from_plain
from cuqmv.testing import assert_snr
from tests.support import BFLOAT16, LAYOUTS, check, each_plan, gaussian, multiply, strided
from tests.support.checkpoint_files import compressed, gptq, write


@pytest.fixture
def shuffled(tmp_path):
    def make(device, tool=gptq, **sizes):
        tensors, config, dense = tool(**sizes, **{"desc_act" if tool is gptq else "shuffled": True})
        return cuqmv.load(write(tmp_path, tensors, config), device=device)["a.weight"], dense

    return make


@pytest.mark.parametrize("k", [100, 576])
@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        (1, BFLOAT16),
        (2, FLOAT16),
        (3, BFLOAT16),
        (4, FLOAT16),
        (6, BFLOAT16),
        (3, FLOAT32),
        (20, BFLOAT16),
    ],
    ids=str,
)
def test_products(device, shuffled, k, tokens, dtype):
    w, dense = shuffled(device, compressed, n=37, k=k)
    for seed in 0, 1:
        x = gaussian((tokens, k), dtype, seed)
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize(("format", "tokens"), [("q4_k", 1), ("iq4_xs", 5), ("q6_k", 20)])
def test_an_order_may_cut_the_blocks_of_any_format(device, format, tokens):
    w = cuqmv.quantize(gaussian((24, 512)), format)
    columns = np.arange(512).reshape(2, 2, 128).swapaxes(0, 1).ravel()  # As in Qwen3.5's GGUFs.
    ordered = from_plain(replace(handle(w).plain(), order=Order.of(columns)), CPU).to(device)
    x = gaussian((tokens, 512), BFLOAT16)
    check(multiply(x, ordered), x, np.asarray(w)[:, columns])


@pytest.mark.parametrize(("tokens", "k"), [(2, 4800), (7, 4800), (13, 2496)])
def test_every_plan_that_reorders_x_itself(kernels, shuffled, tokens, k):
    w, dense = shuffled(kernels, n=72, k=k, group_size=128)
    x, plans = gaussian((tokens, k), FLOAT16), 0
    for plan in each_plan(w, x):
        assert "XScattered" in plan.launch.kernel.name
        check(multiply(x, w), x, dense)
        plans += 1
    assert plans


def test_rows_longer_than_a_window(kernels, shuffled):
    w, dense = shuffled(kernels, n=8, k=16512, group_size=128)
    x = gaussian((9, 16512), FLOAT16)
    check(multiply(x, w), x, dense)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(kernels, shuffled, layout):
    w, dense = shuffled(kernels, compressed)
    x = gaussian((4, 100), FLOAT16)
    check(cuqmv.linear(strided(x, layout, kernels)[0], w), x, dense)


@pytest.mark.parametrize("tokens", [4, 20])
@pytest.mark.parametrize("seed", [0, 1], ids=["one order", "two orders"])
def test_fused(device, shuffled, tokens, seed):
    (a, a_dense), (b, b_dense) = shuffled(device, n=256), shuffled(device, n=256, seed=seed)
    plain = cuqmv.quantize(gaussian((8, 128)), "int4")
    x = device.upload(gaussian((tokens, 128), FLOAT16))
    results = cuqmv.linear(x, cuqmv.fuse(a, plain.to(device), b))
    for y, dense in zip(results, (a_dense, cuqmv.dequantize(plain), b_dense), strict=True):
        check(y, x, dense)
    gate, up = (to_numpy(x).astype(float) @ dense.T for dense in (a_dense, b_dense))
    assert_snr(cuqmv.glu(x, cuqmv.fuse(a, b), activation="relu"), np.maximum(gate, 0) * up, 60)


def test_rows_and_moves(device, shuffled):
    w, dense = shuffled(device, compressed)
    rows = cuqmv.take(w, device.upload(np.int32([5, 0])))
    np.testing.assert_array_equal(to_numpy(rows), dense[[5, 0]])
    np.testing.assert_array_equal(cuqmv.dequantize(w.to("cpu")), dense)


@pytest.mark.parametrize(("k", "group_size"), [(4096, 128), (576, 64), (576, 128)])
def test_a_warp_scatters_into_different_banks(k, group_size):
    groups = np.random.default_rng(0).permutation(k) // group_size
    positions = Order.of_groups(groups, group_size).positions
    np.testing.assert_array_equal(np.sort(positions), np.arange(k))
    np.testing.assert_array_equal(positions // group_size, groups)
    for start in range(0, k, 256):
        for together in positions[start : start + 256].reshape(-1, 8).T:
            assert len(set(together // 2 % 32)) == len(together)
