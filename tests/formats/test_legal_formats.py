"""A format either runs, or fails when it is made."""

import numpy as np
import pytest
from hypothesis import given, settings

import cuqmv
from cuqmv._arrays import FLOAT16, to_numpy
from cuqmv._formats.format import Fixed, Floats, Format, Integers, Stepped
from cuqmv._runtime.device import CPU
from cuqmv._weights.weight import wrap
from tests.support import BFLOAT16, check, gaussian, multiply, pack_arguments
from tests.support.formats import legal_formats, random_plain

HALF = Floats(FLOAT16)
ILLEGAL = {
    "6-bit scales are laid out for groups of 32": (4, 16, Stepped(Integers(6)), Fixed(4)),
    "codes have 4 or 5": (3, 32, HALF, Fixed(4)),
    "a group has 16 or": (4, 48, HALF, Fixed(8)),
    "scales must be stored": (4, 32, Fixed(1), Fixed(8)),
    "an offset is stored": (4, 32, HALF, Fixed(8), Fixed(1)),
    "a fixed zero is one of the codes": (4, 32, HALF, Fixed(16)),
    "integer zeros are unsigned": (8, 32, HALF, Integers(8, signed=True)),
    "scales are float16, bfloat16 or float32": (4, 32, Floats(np.dtype(float)), Fixed(8)),
    "need groups within those": (4, -1, Stepped(Integers(8)), Fixed(8)),
    "scales are U4 or": (4, 32, Stepped(Integers(6, signed=True)), Fixed(8)),
}


@pytest.mark.parametrize("message", ILLEGAL)
def test_a_format_that_cannot_run_is_not_made(message):
    with pytest.raises(ValueError, match=message):
        Format("new", *ILLEGAL[message])


@settings(max_examples=12)
@given(format=legal_formats())
def test_a_format_that_can_be_made_runs(kernels, format):
    on_cpu = wrap(random_plain(format, 19, 300), CPU)
    w, dense = on_cpu.to(kernels), cuqmv.dequantize(on_cpu)
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense)
    for tokens, dtype in (1, BFLOAT16), (7, FLOAT16), (20, BFLOAT16):
        x = gaussian((tokens, 300), dtype, scale=2**-8)
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("plane", ["scales", "zeros", "offsets"])
@pytest.mark.parametrize("tokens", [4, 40])
def test_a_damaged_group_spoils_only_its_channel(device, plane, bad, tokens):
    arguments = pack_arguments(32, 256, 4, 32, "catch-all")
    arguments["scales"] *= 100
    w = cuqmv.pack(**arguments)
    dense, x = cuqmv.dequantize(w), gaussian((tokens, 256), FLOAT16)
    w._stored.streams[plane].view(np.float32)[0, 0] = bad
    y = multiply(x, w.to(device))
    assert not np.isfinite(y[:, 0]).any()
    check(y[:, 1:], x, dense[1:])
