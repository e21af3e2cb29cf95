"""Arrays laid out in any way."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from tests.support import BFLOAT16, DTYPES, LAYOUTS, check, gaussian, quantized, strided


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("leading", [(), (3,), (2, 1, 2), (19,)], ids=str)
def test_strided_x_and_out(device, layout, dtype, leading):
    w, dense = quantized(35, 296, "int4", device)
    x = gaussian((*leading, 296), dtype)
    out, buffer = strided(np.full((*leading, 35), np.nan, dtype), layout, device)
    assert cuqmv.linear(strided(x, layout, device)[0], w, out=out) is out
    check(out, x, dense)
    assert np.isnan(to_numpy(buffer).astype(FLOAT32)).sum() == buffer.size - out.size


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 296), (19, 1), (1, 1)])
def test_broadcast_x(device, dtype, shape):
    w, dense = quantized(35, 296, "int4", device)
    x = gaussian(shape, dtype)
    y = cuqmv.linear(device.xp.broadcast_to(device.upload(x), (19, 296)), w)
    # Where x is constant along K, a group's 128 terms have only 16 values.
    check(y, np.broadcast_to(x, (19, 296)), dense, alike=8 if shape[-1] == 1 else 1)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("shift", [0, 8, 304])
def test_out_may_overlap_x(device, tokens, shift):
    w, dense = quantized(304, 304, "int4", device)
    values = gaussian(tokens * 304 + shift, FLOAT16)
    buffer = device.upload(values.copy())
    x, out = buffer[: tokens * 304].reshape(tokens, 304), buffer[shift:].reshape(tokens, 304)
    cuqmv.linear(x, w, out=out)
    check(out, values[: tokens * 304].reshape(tokens, 304), dense)


def test_out_may_overlap_the_bias(device):
    w, dense = quantized(35, 296, "int4", device)
    x, values = gaussian((19, 296), FLOAT16), gaussian((19, 35), FLOAT16, seed=2)
    out = device.upload(values.copy())
    cuqmv.linear(device.upload(x), w, bias=out[0], out=out)
    check(out, x, dense, values[0])
