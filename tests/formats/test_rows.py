"""Rows of a weight, its NumPy habits, and the formats that are plain floats."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from tests.support import BFLOAT16, DTYPES, check, gaussian, multiply, quantized
from tests.support.checkpoint_files import gptq, write

INDICES = [slice(3, 20), slice(None, None, -3), slice(-1, 99), [5, -1, 5], np.uint8([36, 0])]


@pytest.mark.parametrize("format", ["q4_k", "int5", "bfloat16", "act-order"])
def test_rows_are_exact(device, format, tmp_path):
    if format == "act-order":
        tensors, config, dense = gptq(n=40, k=256, desc_act=True)
        w = cuqmv.load(write(tmp_path, tensors, config), device=device)["a.weight"]
    else:
        w, dense = quantized(37, 256, format, device)
    for index in INDICES:
        np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w[index])), dense[index])
    order, x = np.random.default_rng(0).permutation(37), gaussian((2, 256), FLOAT16)
    check(multiply(x, w[device.upload(order)]), x, dense[order])
    with pytest.raises(IndexError, match="row 40 is out of range"):
        w[[0, 40]]


def test_slices_of_experts(device):
    w = cuqmv.quantize(gaussian((5, 3, 64)), "q4_0")
    for index in slice(1, 4), [4, 0], -2:
        np.testing.assert_array_equal(
            to_numpy(cuqmv.dequantize(w.to(device)[index])), np.asarray(w)[index]
        )


def test_numpys_habits():
    w = cuqmv.quantize(gaussian((3, 64)), "int4", group_size=32)
    np.testing.assert_array_equal(np.asarray(w), cuqmv.dequantize(w), strict=True)
    np.testing.assert_array_equal(np.asarray(w.T, float), cuqmv.dequantize(w).T)
    assert (w.ndim, w.group_size, w.T.shape, w.T.ndim, np.shape(w)) == (2, 32, (64, 3), 2, (3, 64))
    whole_row, floats = (
        cuqmv.pack(np.ones((1, 9), int), np.ones((1, 1))),
        cuqmv.quantize(gaussian((1, 9)), "float16"),
    )
    assert (whole_row.group_size, floats.group_size, floats.bits_per_weight) == (-1, None, 16)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_finite_float_is_kept(device, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        values = values[np.isfinite(values.astype(FLOAT32))].reshape(64, -1)
    w = cuqmv.quantize(device.upload(values), dtype.name).to(device)
    for each in w, w.to("cpu"):
        assert to_numpy(cuqmv.dequantize(each, dtype=dtype)).tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [3, 20])
def test_bfloat16_weights_beyond_the_range_of_float16(device, dtype, tokens):
    w = cuqmv.quantize(gaussian((60, 300), scale=1e5), "bfloat16")
    x = gaussian((tokens, 300), dtype, scale=1e-3)
    check(multiply(x, w.to(device)), x, np.asarray(w))


def test_experts_of_floats(device):
    w, ids = cuqmv.quantize(gaussian((3, 20, 70)), "float16"), np.int32([[2, 0]])
    x = gaussian((1, 70), FLOAT16)
    y = cuqmv.gather_linear(device.upload(x), w.to(device), device.upload(ids))
    check(y.reshape(1, 40), x, np.asarray(w[ids[0]]).reshape(40, 70))


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "int5", "bfloat16"])
def test_a_stack_is_exact(device, format):
    parts, dense = zip(
        *(quantized(21, 256, format, device, seed) for seed in range(3)), strict=True
    )
    experts = cuqmv.stack(iter(parts))
    assert (experts.shape, experts.format, experts.device) == ((3, 21, 256), format, device.name)
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(experts)), dense)
    x, ids = gaussian((1, 256), FLOAT16), np.int32([[2]])
    y = cuqmv.gather_linear(device.upload(x), experts, device.upload(ids))
    check(to_numpy(y)[:, 0], x, dense[2])


def test_what_cannot_be_stacked(tmp_path):
    def made(shape=(8, 256), format="int4", **options):
        return cuqmv.quantize(gaussian(shape), format, **options)

    tensors, config, _ = gptq(n=8, k=256, desc_act=True)
    others = {
        r"the shape \(9, 256\)": made((9, 256)),
        "the format int5": made(format="int5"),
        "the group size 32": made(group_size=32),
        "the scales, zeros and offsets": made(symmetric=True),
        "an act-order": cuqmv.load(write(tmp_path, tensors, config), device="cpu")["a.weight"],
        r"shape \(2, 8, 256\)": made((2, 8, 256)),
    }
    for message, other in others.items():
        with pytest.raises(ValueError, match=f"weight 1 has {message}"):
            cuqmv.stack([made(), other])
    with pytest.raises(ValueError, match="no weights"):
        cuqmv.stack([])
    with pytest.raises(TypeError, match="a list of weights"):
        cuqmv.stack(made())
