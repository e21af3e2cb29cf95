"""The product's values, on every device."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.format import FORMATS, GROUP_SIZES
from cuqmv.testing import assert_snr
from tests.support import (
    BFLOAT16,
    DTYPES,
    LAYOUTS,
    PROMISED_DB,
    SCHEMES,
    WIDTHS,
    check,
    gaussian,
    multiply,
    pack_arguments,
    packed,
    quantized,
    strided,
    takes_the_gemm,
)


# With the test of this name in test_gemm.py, each format meets each dtype and each kernel.
@pytest.mark.take_turns(among=3)
@pytest.mark.parametrize("tokens", [1, 11])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_keeps_the_promise(device, format, dtype, tokens):
    w, dense = quantized(1030, 512, format, device)
    x = gaussian((tokens, 512), dtype)
    check(multiply(x, w), x, dense)


@pytest.mark.take_turns(among=2)
@pytest.mark.parametrize("format", ["q4_k", "q5_k", "q6_k", "q8_0"])
@pytest.mark.parametrize("tokens", [1, 2, 3, 4])
def test_few_tokens_with_three_seeds(device, format, tokens):
    for seed in 1, 2, 3:
        w, dense = quantized(1024 // tokens + 1, 768, format, device, seed)
        x = gaussian((tokens, 768), BFLOAT16, seed)
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize("bits", WIDTHS)
@settings(max_examples=14)
@given(
    n=st.integers(1, 150),
    k=st.integers(1, 900),
    tokens=st.integers(1, 18),
    group_size=st.sampled_from(GROUP_SIZES),
    scheme=st.sampled_from(list(SCHEMES)),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_packed_weight(device, bits, n, k, tokens, group_size, scheme, dtype, layout):
    w, dense = packed(device, **pack_arguments(n, k, bits, group_size, scheme))
    x = gaussian((tokens, k), dtype, seed=n)
    check(cuqmv.linear(strided(x, layout, device)[0], w), x, dense)


@settings(max_examples=30)
@given(
    n=st.integers(1, 200),
    blocks=st.integers(1, 5),
    leading=st.lists(st.integers(1, 3), max_size=3),
    format=st.sampled_from(FORMATS),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_quantized_weight(device, n, blocks, leading, format, dtype, layout):
    k = blocks * (256 if format.endswith(("_k", "_xs")) else 96)
    w, dense = quantized(n, k, format, device)
    x = gaussian((*leading, k), dtype)
    check(cuqmv.linear(strided(x, layout, device)[0], w), x, dense)


@pytest.mark.take_turns(among=3)
@pytest.mark.parametrize("tokens", [2, 8, 40])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("group_size", [32, -1])
def test_small_integers_are_exact(device, bits, dtype, group_size, tokens):
    random, n, k = np.random.default_rng(bits), 37, 328
    groups = (n, 1 if group_size == -1 else 11)
    w, dense = packed(
        device,
        codes=random.integers(0, 2**bits, (n, k)),
        scales=random.choice([-2.0, 0.0, 1.0], groups),
        zeros=random.integers(0, 2**bits, groups) if group_size == 32 else None,
        bits=bits,
        group_size=group_size,
    )
    x = random.integers(-3, 4, (tokens, k)).astype(dtype)
    np.testing.assert_array_equal(multiply(x, w), (x.astype(float) @ dense.T).astype(dtype))


def test_every_token_count_on_ragged_shapes(device):
    w, dense = quantized(35, 300, "int4", device)
    for tokens in *range(1, 18), 31, 32, 33:
        x = gaussian((tokens, 300), BFLOAT16, tokens)
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (1, 64), (3, 192), (17, 576), (3, 10944), (19, 16512), (50257, 64)]
)
def test_tails(device, n, k):
    w, dense = quantized(n, k, "int4", device)
    x = gaussian((3, k), BFLOAT16)
    check(cuqmv.linear(strided(x, "padded", device)[0], w), x, dense)


@pytest.mark.parametrize("leading", [(0,), (2, 0)])
def test_no_tokens(device, leading):
    w, _ = quantized(5, 64, "int4", device)
    y = cuqmv.linear(device.upload(np.empty((*leading, 64), FLOAT16)), w)
    assert (y.shape, y.dtype) == ((*leading, 5), FLOAT16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("format", ["q4_k", "q6_k", "int4"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_group_of_outliers_does_not_overflow(device, format, dtype, tokens):
    w = cuqmv.quantize(gaussian((1024 // tokens + 1, 512), scale=1e-3), format)
    x = gaussian((tokens, 512), dtype)
    x[:, 64:96] = 3000
    check(multiply(x, w.to(device)), x, cuqmv.dequantize(w))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("size", [1e5, 1e30, 1e-30])
def test_wide_types_keep_their_range(device, dtype, size):
    w, dense = quantized(130, 256, "q4_k", device)
    for tokens in 1, 8, 9, 16, 17:
        x = gaussian((tokens, 256), dtype, scale=size)
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize(
    ("scale", "size", "dtype"),
    [
        (np.float16(6e-7), 1e3, FLOAT16),
        (np.float16(6e-7), 1, BFLOAT16),
        (np.float32(1e-39), 1e30, BFLOAT16),
    ],
)
@pytest.mark.parametrize("tokens", [4, 40])
def test_negative_zero_and_subnormal_scales(device, scale, size, dtype, tokens):
    arguments = pack_arguments(256, 128, 4, 32, "symmetric")
    arguments["scales"] = (
        np.random.default_rng(0).integers(-9, 10, (256, 4)).astype(scale.dtype) * scale
    )
    w, dense = packed(device, **arguments)
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense)
    x = gaussian((tokens, 128), dtype, scale=size)
    check(multiply(x, w), x, dense)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("format", ["q4_0", "int4"])
@pytest.mark.parametrize("tokens", [1, 8, 40])
def test_subnormal_x(device, dtype, format, tokens):
    step = 2.0**-24 if dtype == FLOAT16 else 2.0**-133
    w = cuqmv.quantize(gaussian((130, 512), scale=1e3), format)
    x = (np.random.default_rng(0).integers(-127, 128, (tokens, 512)) * step).astype(dtype)
    check(multiply(x, w.to(device)), x, cuqmv.dequantize(w))


@cache
def equal_halves():
    half = gaussian((128, 8192), scale=0.05) + 0.02
    return cuqmv.quantize(np.hstack([half, half]), "q4_k")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [8, 24])
def test_halves_that_nearly_cancel(device, dtype, tokens):
    w, first = equal_halves(), gaussian((tokens, 8192), dtype)
    second = gaussian((tokens, 8192), seed=5, scale=0.03) - first.astype(FLOAT32)
    x = np.hstack([first, second.astype(dtype)])
    expected = x.astype(float) @ cuqmv.dequantize(w).T
    # Cancelling costs 30 dB. The GEMM's float16 sums stay in the tensor cores, which truncate, so
    # they may fall just short of the promise here. Sums kept in 16 bits would be under 45 dB.
    truncates = dtype == FLOAT16 and takes_the_gemm(device, x) and device.name != "emulator"
    bound = 55 if truncates else PROMISED_DB[dtype]
    assert_snr(multiply(x, w.to(device)), expected, bound)


@pytest.mark.parametrize("tokens", [2, 4, 16, 20])
def test_a_nan_stays_in_its_row(device, tokens):
    w, dense = quantized(40, 256, "q4_k", device)
    x = gaussian((tokens, 256), BFLOAT16)
    x[0, 100] = np.nan
    y = multiply(x, w)
    assert np.isnan(y[0].astype(FLOAT32)).all()
    check(y[1:], x[1:], dense)


def test_one_weight_serves_every_dtype_in_turn(device):
    w, dense = quantized(48, 256, "q6_k", device)
    for dtype in FLOAT16, BFLOAT16, FLOAT32, FLOAT16:
        x = gaussian((1, 256), dtype)
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize("bias_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [3, 19])
def test_bias_of_any_float_type(device, bias_dtype, tokens):
    w, dense = quantized(45, 300, "int4", device)
    x, bias = gaussian((tokens, 300), BFLOAT16), gaussian(45, bias_dtype, seed=3)
    y = cuqmv.linear(device.upload(x), w, bias=strided(bias, "spread", device)[0])
    check(y, x, dense, bias)


def test_the_matmul_operator(device):
    w, dense = quantized(35, 300, "int4", device)
    x = gaussian((2, 3, 300), BFLOAT16)
    on_device = device.upload(x)
    check(on_device @ w.T, x, dense)
    check(w @ on_device[0, 0], x[0, 0], dense)
    check((w @ on_device.swapaxes(1, 2)).swapaxes(1, 2), x, dense)
