"""Making weights, and getting them back exactly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.fields import Fixed, Floats, Integers
from cuqmv._formats.format import FORMATS, GROUP_SIZES
from cuqmv._quantize.quantize import _quantize
from cuqmv._weights.handle import handle
from cuqmv.testing import assert_snr, snr_db
from tests.support import (
    BFLOAT16,
    DTYPES,
    SCHEMES,
    WIDTHS,
    check,
    formula,
    gaussian,
    multiply,
    pack_arguments,
    packed,
    quantized,
)

# Bits for each weight, and what the search reaches on Gaussian weights, in dB.
EXPECTED = {
    "int2": (2.25, 9.4),
    "int3": (3.25, 14.9),
    "int4": (4.25, 20.7),
    "int5": (5.25, 26.8),
    "int6": (6.25, 32.9),
    "int8": (8.25, 45.0),
    "q4_0": (4.5, 21.7),
    "q4_1": (5.0, 23.1),
    "q5_0": (5.5, 27.8),
    "q5_1": (6.0, 29.3),
    "q8_0": (8.5, 46.25),
    "q4_k": (4.5, 23.0),
    "q5_k": (5.5, 29.0),
    "q6_k": (6.5625, 35.35),
    "q2_k": (2.625, 11.6),
    "q3_k": (3.4375, 16.7),
    "iq4_nl": (4.5, 22.6),
    "iq4_xs": (4.25, 22.5),
    "float16": (16, 73.0),
    "bfloat16": (16, 55.0),
}


def upload_all(device, arguments):
    return {n: device.upload(a) if isinstance(a, np.ndarray) else a for n, a in arguments.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_quantize(library, format):
    dense = gaussian((48, 1024), scale=0.02)
    w = cuqmv.quantize(library.upload(dense), format.upper())
    bits, snr = EXPECTED[format]
    assert (w.shape, w.format, w.device) == ((48, 1024), format, library.name)
    assert (w.bits_per_weight, w.nbytes) == (bits, bits * dense.size / 8)
    assert_snr(cuqmv.dequantize(w), dense, snr)


def test_a_large_matrix_is_quantized_as_its_rows_are():
    """It is cut among threads, and each piece again to fit the cache."""
    dense = gaussian((2200, 1024), np.float16)
    w = cuqmv.quantize(dense, "q5_0")
    np.testing.assert_array_equal(w[::100], cuqmv.quantize(dense[::100], "q5_0"))
    dense[-1, -1] = -np.inf
    with pytest.raises(ValueError, match="must be finite"):
        cuqmv.quantize(dense, "q5_0")


def test_the_search_beats_other_tools_on_a_real_weight(library, language_model):
    """Their figures are from llama.cpp and, for int4, from HQQ."""
    dense = cuqmv.load(language_model, device=library)["model.layers.5.mlp.down_proj.weight"]
    for format, snr in {
        "q4_k": 22.83,
        "q5_k": 28.75,
        "q6_k": 34.89,
        "q4_0": 21.17,
        "q2_k": 10.48,
        "q3_k": 16.32,
        "iq4_xs": 22.20,
        "int4": 20.02,
    }.items():
        assert_snr(cuqmv.dequantize(cuqmv.quantize(dense, format)), dense, snr)


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "iq4_xs"])
def test_the_search_by_kernel_agrees_with_numpy(kernels, format):
    dense = gaussian((5, 256))
    by_kernel = _quantize(kernels, kernels.upload(dense), format, None, None)
    by_numpy = cuqmv.quantize(dense, format)
    assert (
        abs(snr_db(cuqmv.dequantize(by_kernel), dense) - snr_db(cuqmv.dequantize(by_numpy), dense))
        < 0.05
    )


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", [16, 256, -1])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_quantize_any_size_and_range(library, symmetric, group_size, scale):
    dense = gaussian((301, 7), BFLOAT16, scale=scale)
    w = cuqmv.quantize(library.upload(dense).T, "int5", group_size=group_size, symmetric=symmetric)
    assert_snr(cuqmv.dequantize(w), dense.T, 23)


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_constant_rows(library, format):
    dense = np.repeat(np.float32([[0], [0.5], [-3]]), 256, axis=1)
    w = cuqmv.quantize(library.upload(dense), format)
    np.testing.assert_allclose(to_numpy(cuqmv.dequantize(w)), dense, rtol=5e-3)


def test_a_short_group_ignores_its_padding(library):
    dense = gaussian((4, 133), scale=0.01) + 5
    w = cuqmv.quantize(library.upload(dense), "int4")
    np.testing.assert_allclose(to_numpy(cuqmv.dequantize(w)), dense, atol=0.005)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_survives_the_trip(kernels, format):
    w, dense = quantized(21, 512 if format.endswith(("_k", "_xs")) else 352, format, kernels)
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense)
    np.testing.assert_array_equal(cuqmv.dequantize(w.to("cpu")), dense)


@settings(max_examples=60)
@given(
    n=st.integers(1, 40),
    k=st.integers(1, 600),
    bits=st.sampled_from(WIDTHS),
    group_size=st.sampled_from(GROUP_SIZES),
    scheme=st.sampled_from(list(SCHEMES)),
    dtype=st.sampled_from(DTYPES),
)
def test_pack_keeps_every_bit(device, n, k, bits, group_size, scheme, dtype):
    w, dense = packed(device, **pack_arguments(n, k, bits, group_size, scheme))
    result = to_numpy(cuqmv.dequantize(w, dtype=dtype))
    assert result.dtype == dtype
    np.testing.assert_array_equal(result, dense.astype(dtype))
    np.testing.assert_array_equal(cuqmv.dequantize(w.to("cpu")), dense)


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_is_stored_in_its_own_types(name):
    """Otherwise some field's kernels would go untested."""
    format = handle(cuqmv.pack(**pack_arguments(5, 100, 5, 32, name))).stored.format
    for field, kind in zip(format.fields.values(), SCHEMES[name], strict=True):
        if isinstance(kind, np.dtype):
            assert field == Floats(kind)
        else:
            assert isinstance(field, Integers if kind is int else Fixed)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_pack_stays_on_the_device_and_copies(library, scheme):
    arguments = pack_arguments(5, 100, 5, 32, scheme)
    dense, arguments = formula(**arguments), upload_all(library, arguments)
    w = cuqmv.pack(**arguments)
    arguments["codes"][...] = arguments["scales"][...] = 0
    assert w.device == library.name
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense)


@pytest.mark.parametrize(("groups", "zeros"), [(1, None), (3, 7.5), (6, np.int32(16)), (6, -2)])
def test_pack_defaults_and_scalar_zeros(groups, zeros):
    codes, scales = np.arange(192).reshape(2, 96) % 16, gaussian((2, groups), np.float64)
    w = cuqmv.pack(codes, scales, zeros=zeros)
    np.testing.assert_array_equal(cuqmv.dequantize(w), formula(codes, scales, zeros=zeros))


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize(
    ("scheme", "bits"), [("integer zero", 4), ("integer zero", 5), ("offset", 4)]
)
def test_size_is_within_three_percent_of_the_file(kernels, scheme, bits, group_size):
    arguments = pack_arguments(16, 8192, bits, group_size, scheme)
    group_bits = 16 + (bits if scheme == "integer zero" else 16)
    in_file = (arguments["codes"].size * bits + arguments["scales"].size * group_bits) / 8
    arguments["scales"] = arguments["scales"].astype(FLOAT32)  # They still fit in float16.
    assert cuqmv.pack(**arguments).to(kernels).nbytes <= 1.03 * in_file


def test_experts(device):
    w = cuqmv.quantize(gaussian((3, 21, 256)), "q4_k")
    dense, w = cuqmv.dequantize(w), w.to(device)
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense)
    np.testing.assert_array_equal(cuqmv.dequantize(w.to("cpu")), dense)
    x = gaussian((1, 256), FLOAT16)
    for expert in 1, -1:
        check(multiply(x, w[expert]), x, dense[expert])
    with pytest.raises(IndexError, match="expert 3 is out of range for 3"):
        w[3]


def test_executorch_vectors(device, data):
    paths = sorted((data / "executorch").glob("*.npz"))
    assert len(paths) == 11
    for path in paths:
        arrays = dict(np.load(path))
        x, y = (arrays.pop(name).view(BFLOAT16) for name in ("x_bf16_bits", "y_bf16_bits"))
        w = cuqmv.from_executorch(**upload_all(device, arrays)).to(device)
        assert w.format == path.name[:4]
        dense = executorch_formula(w.format, **{n: a.astype(float) for n, a in arrays.items()})
        np.testing.assert_allclose(to_numpy(cuqmv.dequantize(w)), dense, rtol=2e-7)
        result = multiply(x, w)
        check(result, x, dense)
        # Its own kernels round x to 8 bits; its tests allow this much.
        np.testing.assert_allclose(result.astype(float), y.astype(float), atol=0.5)


def executorch_formula(format, ql, scale, scale_step, qh=None, zero=None, zero_step=None):
    k = np.arange(2 * ql.shape[1])
    q = ql[:, k // 2] // 16 ** (k % 2) % 16
    if format == "int6":
        q += 16 * (qh[:, 8 * (k // 32) + 4 * (k % 2) + k % 32 // 8] // 4 ** (k % 8 // 2) % 4)
        return (q - 32) * scale[:, k // 16] * scale_step[:, k // 256]
    if format == "int5":
        q += 16 * (qh[:, k // 8] // 2 ** (4 * (k % 2) + k % 8 // 2) % 2)
    zero = zero[:, k // 32] * zero_step[:, k // 256]
    return (q - zero) * scale[:, k // 32] * scale_step[:, k // 256]


@pytest.mark.parametrize("byte", [np.uint8, np.int8])
def test_executorch_simple_form(library, byte):
    arguments = pack_arguments(5, 192, 4, 64, "bfloat16") | {"zeros": 8}
    codes = arguments["codes"]
    ql = (codes[:, ::2] | codes[:, 1::2] << 4).view(byte)
    w = cuqmv.from_executorch(library.upload(ql), library.upload(arguments["scales"]))
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), formula(**arguments))
