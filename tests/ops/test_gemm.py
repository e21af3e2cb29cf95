"""Many tokens: the GEMM against float64, against the matvec, and against dense weights."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.format import FORMATS
from cuqmv.testing import assert_snr
from tests.support import (
    BFLOAT16,
    DTYPES,
    SCHEMES,
    WIDTHS,
    check,
    each_plan,
    gaussian,
    multiply,
    pack_arguments,
    packed,
    quantized,
    strided,
)

# (M, N, K, group size), from the tests of ExecuTorch's INT4 GEMM.
SMALL = [
    (1, 16, 64, 32),
    (1, 256, 256, 32),
    (7, 256, 256, 32),
    (1, 512, 512, 32),
    (4, 512, 512, 32),
]
LARGE = [(1, 256, 2048, 128), (1, 1024, 2048, 128), (1, 12352, 2048, 128), (4, 12352, 2048, 128)]
LARGE += [(m, 2048, 2048, 128) for m in (1, 4, 16, 64, 256, 1024, 4095)]


def compare_three_ways(device, m, n, k, group_size):
    w = cuqmv.quantize(gaussian((n, k)), "int4", group_size=group_size, symmetric=True)
    dense, w = cuqmv.dequantize(w), w.to(device)
    x = gaussian((max(m, 17), k), BFLOAT16)  # More rows send the first m through the GEMM.
    by_gemm = multiply(x, w)[:m]
    x = x[:m]
    by_matvec = np.vstack([multiply(x[i : i + 16], w) for i in range(0, m, 16)])
    rounded = to_numpy(cuqmv.dequantize(w, dtype=BFLOAT16))
    exact = x.astype(float) @ dense.T
    assert_snr(by_matvec, exact)
    assert_snr(by_gemm, exact)
    assert_snr(by_gemm, by_matvec)
    assert_snr(by_gemm, (x.astype(FLOAT32) @ rounded.astype(FLOAT32).T).astype(BFLOAT16))


@pytest.mark.parametrize("shape", SMALL, ids=str)
def test_small_executorch_shapes(kernels, shape):
    compare_three_ways(kernels, *shape)


@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_executorch_shapes(gpu, shape):
    compare_three_ways(gpu, *shape)


@pytest.mark.take_turns(among=3, offset=2)  # See test_linear.py.
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_keeps_the_promise(device, format, dtype):
    w, dense = quantized(70, 512, format, device)
    x = gaussian((30, 512), dtype)
    check(multiply(x, w), x, dense)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_weight_is_rounded_once(kernels, scheme, dtype):
    """An identity x shows the very operands. Two roundings would stray over half a step."""
    bits = WIDTHS[list(SCHEMES).index(scheme) % len(WIDTHS)]
    w, dense = packed(kernels, **pack_arguments(48, 96, bits, 32, scheme))
    x = kernels.upload(np.eye(96, dtype=dtype))
    operands = to_numpy(cuqmv.linear(x, w, invariant_up_to=200)).T.astype(float)  # Never bare.
    half_step = 2.0 ** (np.frexp(dense)[1] - (9 if dtype == BFLOAT16 else 12))
    assert (np.abs(operands - dense) <= 1.02 * half_step + 3e-7).all()


@pytest.mark.parametrize(
    ("tokens", "result", "adds"),
    [(21, FLOAT16, False), (75, FLOAT16, True), (40, FLOAT32, True)],
    ids=str,
)
def test_the_shortcut_stores_the_same_bits_and_nothing_else(kernels, tokens, result, adds):
    """It takes an even N in aligned rows, and a misaligned `out` goes the long way."""
    w, dense = quantized(150, 520, "int4", kernels)
    x, bias = gaussian((tokens, 520), FLOAT16), gaussian(150, BFLOAT16, seed=1)
    residual = gaussian((tokens, 150), result, seed=2)
    given = {"bias": kernels.upload(bias), "residual": kernels.upload(residual) if adds else None}
    nans = np.full((tokens + 1, 150), np.nan, result)
    for _ in each_plan(w, x):
        results = []
        for layout in "padded", "misaligned":
            out, buffer = strided(nans, layout, kernels)
            y = cuqmv.linear(kernels.upload(x), w, out=out[:-1], **given)
            assert np.isfinite(to_numpy(buffer)).sum() == y.size
            results.append(to_numpy(y))
        np.testing.assert_array_equal(*results)
        check(results[0].astype(FLOAT16), x, dense, np.float64(bias) + adds * residual)


@pytest.mark.parametrize(("scale", "size"), [(1e-8, 1e3), (1e5, 1e-3)])
@pytest.mark.parametrize("symmetric", [True, False])
def test_weights_outside_the_range_of_float16(kernels, scale, size, symmetric):
    w = cuqmv.quantize(gaussian((64, 256), scale=scale), "int4", symmetric=symmetric)
    x = gaussian((20, 256), FLOAT16, scale=size)
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))


@pytest.mark.take_turns(among=2)
@pytest.mark.parametrize(
    ("bits", "group_size", "scheme", "tokens"),
    [(4, 32, "symmetric", 17), (5, 64, "integer zero", 40), (8, -1, "bfloat16", 64)],
)
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_few_rows_round_no_scaled_integer(kernels, bits, group_size, scheme, tokens, dtype):
    """A rounded weight would give 55 dB in bfloat16, and 73 in float16."""
    w, dense = packed(kernels, **pack_arguments(150, 1280, bits, group_size, scheme))
    x, bare = gaussian((tokens, 1280), dtype), 0
    for _ in each_plan(w, x, lambda plan: "BareLoop" in plan.launch.kernel.name):
        y = cuqmv.linear(kernels.upload(x), w, out_dtype=FLOAT32)
        assert_snr(y, x.astype(float) @ dense.T, 90)
        bare += 1
    assert bool(bare) == (kernels.facts.capability == 90 and kernels.facts.wgmma)
