"""Tables, 2 and 3 bits, and the formats that only files give, in every operation."""

import pickle

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.format import GGML_FORMATS
from cuqmv._weights.handle import handle
from cuqmv.testing import assert_snr
from tests.support import BFLOAT16, check, gaussian, multiply, random_weight
from tests.support.checkpoint_files import modelopt, write
from tests.support.formats import READ_ONLY

EVERY = GGML_FORMATS | READ_ONLY

# The ways through the matvec that the tests of every format, with 1 and 11 tokens, do not take.
WAYS = [
    *(("q2_k", BFLOAT16, tokens) for tokens in (2, 4, 8)),
    ("q3_k", BFLOAT16, 3),
    ("q3_k", FLOAT16, 8),
    ("iq4_xs", BFLOAT16, 8),
    ("mxfp4", BFLOAT16, 8),
    ("nvfp4 over", BFLOAT16, 2),
    ("iq1_s", BFLOAT16, 8),
    *(("nf4", dtype, 4) for dtype in (BFLOAT16, FLOAT16, FLOAT32)),
    *(("nf4", dtype, 20) for dtype in (BFLOAT16, FLOAT16, FLOAT32)),
]


@pytest.mark.parametrize(("format", "dtype", "tokens"), WAYS, ids=str)
def test_each_keeps_the_promise(kernels, format, dtype, tokens):
    w, x = random_weight(EVERY[format], (1024 // tokens + 1, 512)), gaussian((tokens, 512), dtype)
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))


@pytest.mark.parametrize(("format", "tokens"), [("q2_k", 8), ("q3_k", 11), ("mxfp4", 8)])
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_bfloat16_keeps_its_range(kernels, format, tokens, size):
    w, x = random_weight(EVERY[format], (20, 256)), gaussian((tokens, 256), BFLOAT16, scale=size)
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))


@pytest.mark.parametrize("tokens", [8, 20])
@pytest.mark.parametrize("exponent", [0, 1, 240])
def test_the_ends_of_mxfp4(kernels, exponent, tokens):
    w = random_weight(EVERY["mxfp4"], (20, 96))
    handle(w).stored.streams["scales"][:] = exponent
    x = gaussian((tokens, 96), BFLOAT16, scale=2.0 ** ((120 - exponent) / 2))
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))


@pytest.mark.parametrize("format", READ_ONLY)
def test_cutting_and_joining_are_exact(library, format):
    on_cpu = random_weight(READ_ONLY[format], (6, 1024))
    w, dense = on_cpu.to(library), cuqmv.dequantize(on_cpu)
    for found, expected in [
        (w.shard(0, 1, 2), dense[3:]),
        (w.shard(1, 3, 4), dense[:, 768:]),
        (cuqmv.stack([w[:3], w[[5, 0, 1]]]), dense[[[0, 1, 2], [5, 0, 1]]]),
        (pickle.loads(pickle.dumps(on_cpu)), dense),
    ]:
        assert found.format == w.format
        np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(found)), expected)


def test_nvfp4_is_cut_between_any_groups_and_stacked_with_any_factors(device, tmp_path):
    weights, denses = [], []
    for factor in 1, 4:
        tensors, config, dense = modelopt(k=640)
        tensors["a.weight_scale_2"] *= factor
        w = cuqmv.load(write(tmp_path, tensors, config), device=device)["a.weight"]
        weights.append(w.shard(1, 1, 4))
        denses.append(factor * dense[:, 160:320])
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(cuqmv.stack(weights))), denses)


@pytest.mark.parametrize("format", ["mxfp4", "q2_k"])
def test_experts(device, format):
    w, x = random_weight(EVERY[format], (3, 19, 256)), gaussian((2, 256), BFLOAT16)
    ids = np.int32([[2], [0]])
    y = to_numpy(cuqmv.gather_linear(device.upload(x), w.to(device), device.upload(ids)))
    for token, (expert,) in enumerate(ids):
        check(y[token], x[token : token + 1], cuqmv.dequantize(w[int(expert)]))


@pytest.mark.parametrize("tokens", [7, 20])
def test_formats_of_every_kind_share_a_normed_launch(device, tokens):
    parts = [random_weight(EVERY[name], (40, 256)) for name in ("q3_k", "iq2_s", "fp4")]
    x, gain = gaussian((tokens, 256), FLOAT16), gaussian(256, seed=1)
    norm, wide = cuqmv.RmsNorm(device.upload(gain), eps=1e-5), x.astype(float)
    normed = wide / np.sqrt(np.mean(wide**2, axis=1, keepdims=True) + 1e-5) * gain
    results = cuqmv.linear(device.upload(x), cuqmv.fuse(*parts).to(device), norm=norm)
    for y, part in zip(results, parts, strict=True):
        assert_snr(to_numpy(y), normed @ cuqmv.dequantize(part).T, 60)
