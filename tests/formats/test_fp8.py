"""E4M3 codes in every kernel, and the scales of blocks in a tile."""

import pickle

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.description import describe_format, read_format
from cuqmv._weights.handle import handle
from tests.support import BFLOAT16, FP8_FORMATS, check, gaussian, multiply, random_weight
from tests.support.experts import Layer

# The matvec with and without folds, the GEMM's bare, factored and whole weights, and two terms.
WAYS = [
    ("fp8 by block", BFLOAT16, 2),
    ("fp8 by block", BFLOAT16, 20),
    ("fp8 by block", BFLOAT16, 90),
    ("fp8 by block", FLOAT16, 90),
    ("fp8 by row", FLOAT16, 11),
    ("fp8 by row", FLOAT32, 20),
    ("mxfp8", FLOAT32, 1),
    ("mxfp8", BFLOAT16, 90),
]


def of_codes(format, codes):
    w = random_weight(FP8_FORMATS[format], codes.shape)
    handle(w).stored.streams["codes"][:] = codes
    return w


@pytest.mark.parametrize(("format", "dtype", "tokens"), WAYS, ids=str)
def test_each_keeps_the_promise(kernels, format, dtype, tokens):
    """The second weight has only subnormal codes."""
    w, x = random_weight(FP8_FORMATS[format], (523, 416)), gaussian((tokens, 416), dtype)
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))
    w, x = of_codes(format, handle(w).stored.streams["codes"] & 0x87), x * dtype.type(1024)
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))


@pytest.mark.parametrize("tokens", [2, 20, 90])
@pytest.mark.parametrize(("size", "scale"), [(1e-28, 1e25), (1e28, 1e-30)])
def test_bfloat16_keeps_its_range(kernels, tokens, size, scale):
    w = random_weight(FP8_FORMATS["fp8 by block"], (523, 416))
    handle(w).stored.streams["scales"].view(FLOAT32)[:] *= scale
    x = gaussian((tokens, 416), BFLOAT16, scale=size)
    check(multiply(x, w.to(kernels)), x, cuqmv.dequantize(w))


def test_every_code_has_its_value(device):
    codes = np.arange(17 * 254).reshape(17, 254) % 254 + np.arange(17)[:, None]
    codes = np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF])[codes % 254]
    w = of_codes("fp8 by row", codes)
    scales = handle(w).stored.streams["scales"].view(BFLOAT16).astype(FLOAT32)
    dense = codes.view(float8_e4m3fn).astype(FLOAT32) * scales
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w.to(device))), dense)
    rows = cuqmv.take(w.to(device), device.upload(np.int32([16, 3])))
    np.testing.assert_array_equal(to_numpy(rows), dense[[16, 3]])


def test_blocks_take_almost_no_room_until_rows_are_picked(kernels):
    on_cpu = random_weight(FP8_FORMATS["fp8 by block"], (48, 512))
    w, dense = on_cpu.to(kernels), cuqmv.dequantize(on_cpu)
    whole, picked = w[16:40], w[8:32]
    assert w.nbytes < 1.008 * 48 * 512
    assert whole.bits_per_weight < 8.02 < picked.bits_per_weight
    for found, expected in [
        (w.shard(0, 1, 2), dense[24:]),
        (w.shard(1, 3, 4), dense[:, 384:]),
        (cuqmv.stack([whole, picked]), [dense[16:40], dense[8:32]]),
        (cuqmv.stack([whole, whole])[1], dense[16:40]),
        (pickle.loads(pickle.dumps(w.to("cpu"))), dense),
    ]:
        np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(found)), expected)
        format = handle(found).stored.format
        assert read_format(describe_format(format)) == format  # As a traced graph holds it.
    assert cuqmv.stack([whole, whole]).bits_per_weight == whole.bits_per_weight


@pytest.mark.parametrize("tokens", [2, 70])
def test_experts(device, tokens):
    layer = Layer(device, experts=3, k=256, hidden=40, n=150)
    weights = [random_weight(FP8_FORMATS["fp8 by block"], dense.shape) for dense in layer.dense]
    weights[1] = cuqmv.stack([weights[1][i] for i in (1, 2, 0)])
    layer.dense = [cuqmv.dequantize(w).astype(np.float64) for w in weights]
    layer.gate_up, layer.down = cuqmv.fuse(*weights[:2]).to(device), weights[2].to(device)
    layer.check(*layer.inputs(tokens))
