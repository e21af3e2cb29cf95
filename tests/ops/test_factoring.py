"""The GEMM with a factor left out of the weights: see kernels_cu/gemm/factored.cuh."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.format import GGML_FORMATS
from cuqmv._weights.handle import handle
from cuqmv.testing import snr_db
from tests.emulator import Emulator
from tests.support import (
    BFLOAT16,
    each_plan,
    gaussian,
    pack_arguments,
    packed,
    random_weight,
    steps_of,
)

TOKENS, K = 70, 1280
ROUNDED_ONCE = {BFLOAT16: 55.5, FLOAT16: 73.5}  # In dB.
CASES = [("q4_k", BFLOAT16), ("q5_k", BFLOAT16), ("q6_k", BFLOAT16), ("q6_k", FLOAT16)]
EACH_CASE = pytest.mark.parametrize(("format", "dtype"), CASES, ids=str)


def product(device, w, x, **options):
    """In float32, so that only the weights' rounding shows."""
    w = w.to(device)
    is_factored = "Factored" in steps_of(w, x, **options).steps[0].launch.kernel.name
    assert is_factored != bool(options)
    return to_numpy(cuqmv.linear(device.upload(x), w, out_dtype=FLOAT32, **options))


def exact(x, w):
    return x.astype(float) @ cuqmv.dequantize(w).T


def loss(device, format, dtype):
    """In dB, against rounding each whole weight. Outliers put a group's zero far from its middle,
    and rows of x that are constant in each group add up the errors that its weights share."""
    dense = np.random.default_rng(1).standard_t(5, (256, K)).astype(FLOAT32) / 50
    w, x = cuqmv.quantize(dense, format), gaussian((TOKENS, K), dtype)
    x[TOKENS // 2 :] = x[TOKENS // 2 :, ::32].repeat(32, axis=1)
    results = product(device, w, x, invariant_up_to=200), product(device, w, x), exact(x, w)
    halves = zip(*(np.split(y, 2) for y in results), strict=True)
    return max(snr_db(whole, right) - snr_db(factored, right) for whole, factored, right in halves)


@EACH_CASE
def test_it_is_as_accurate_as_whole_weights(kernels, format, dtype):
    assert loss(kernels, format, dtype) < 0.3


# Each is a piece of the source, and what replaces it.
FAULTS = {
    "a fixed zero": ("ptx::add(clamped, kRounding) - (kRounding + 0.5f)", "-7 * kUnit"),
    "no fill": ("kHasOffset ? 7 / 8.f : 1", "1"),
    "a stale factor": ("factors_of_sums[0] = low,", ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_it_is_noticed(fault):
    assert loss(Emulator(lambda text: text.replace(*FAULTS[fault])), "q4_k", BFLOAT16) > 0.3


def with_steps(format, change):
    """Random codes and integers, and steps of either sign that differ widely from tile to tile."""
    w, random = random_weight(GGML_FORMATS[format], (32, K)), np.random.default_rng(2)
    steps = handle(w).stored.streams["scales_steps"].view(FLOAT16)
    steps *= random.choice([-1, 1], steps.shape) * 2.0 ** random.integers(-12, 0, steps.shape)
    change(steps)
    return w


@EACH_CASE
def test_zero_negative_and_subnormal_steps(kernels, format, dtype):
    def change(steps):
        steps[1:8, 0], steps[5:12, 2], steps[10:16, -1], steps[16:20, 1:3] = 0, 0, 0, 6e-8

    w, x = with_steps(format, change), gaussian((TOKENS, K), dtype)
    channels = zip(product(kernels, w, x).T, exact(x, w).T, strict=True)
    # Where an offset dwarfs its scale, the rest is large, and its rounding counts too.
    assert min(snr_db(*pair) for pair in channels) > ROUNDED_ONCE[dtype] - 6


@EACH_CASE
def test_a_damaged_step_spoils_only_its_channel(kernels, format, dtype):
    def change(steps):
        steps[0, 0], steps[2, 2], steps[4, -1] = np.nan, np.inf, -np.inf

    y = product(kernels, with_steps(format, change), gaussian((TOKENS, K), dtype))
    assert (np.isfinite(y) == ~np.isin(np.arange(32), [0, 2, 4])).all()


@pytest.mark.parametrize(("scale", "size"), [(1, 1), (1e15, 1e-30), (1e-30, 1e30)])
@pytest.mark.parametrize(
    ("bits", "group_size", "scheme"), [(4, 128, "integer zero"), (8, -1, "symmetric")]
)
def test_large_groups_round_no_scaled_integer(kernels, bits, group_size, scheme, scale, size):
    arguments = pack_arguments(48, K, bits, group_size, scheme)
    factors = np.random.default_rng(0).choice([0, 1e-3, 1, 30], arguments["scales"].shape)
    arguments["scales"] = (arguments["scales"] * factors * scale).astype(BFLOAT16)
    (w, dense), x = packed(kernels, **arguments), gaussian((TOKENS, K), BFLOAT16, scale=size)
    plans = each_plan(w, x, lambda plan: plan.tiling.rows == 96 and plan.block_splits < 3)
    assert min(snr_db(product(kernels, w, x), x.astype(float) @ dense.T) for _ in plans) > 90
