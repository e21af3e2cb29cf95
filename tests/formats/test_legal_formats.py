"""A format either runs, or fails when it is made."""

import numpy as np
import pytest
from hypothesis import given, settings

import cuqmv
from cuqmv._arrays import FLOAT16, to_numpy
from cuqmv._formats.fields import E8M0, Fixed, Floats, Integers, Stepped
from cuqmv._formats.format import Format
from cuqmv._formats.tables import IQ4, ByteTable
from cuqmv._weights.handle import handle
from tests.support import BFLOAT16, check, gaussian, multiply, pack_arguments, random_weight
from tests.support.formats import legal_formats

HALF = Floats(FLOAT16)
ILLEGAL = {
    "6-bit scales are laid out for groups of 16 and 32": (4, 64, Stepped(Integers(6)), Fixed(4)),
    "codes have 2 or 3": (7, 32, HALF, Fixed(4)),
    "a group has 16 or": (4, 48, HALF, Fixed(8)),
    "scales must be stored": (4, 32, Fixed(1), Fixed(8)),
    "an offset is stored": (4, 32, HALF, Fixed(8), Fixed(1)),
    "a fixed zero is one of the codes": (4, 32, HALF, Fixed(16)),
    "integer zeros are unsigned": (8, 32, HALF, Integers(8, signed=True)),
    "scales are float16, bfloat16 or float32": (4, 32, Floats(np.dtype(float)), Fixed(8)),
    "need groups within those": (4, -1, Stepped(Integers(8)), Fixed(8)),
    "scales are U4 or": (4, 32, Stepped(Integers(4, signed=True)), Fixed(8)),
    "zeros are not 8-bit floats": (4, 32, HALF, E8M0()),
    "an entry for each code": (3, 32, HALF, Fixed(4), Fixed(0), IQ4),
    "out of its decoder's range": (4, 32, HALF, Fixed(0), Fixed(0), ByteTable(IQ4.entries[::-1])),
    "a table has a fixed zero": (4, 32, HALF, Fixed(128), HALF, IQ4),
}


@pytest.mark.parametrize("message", ILLEGAL)
def test_a_format_that_cannot_run_is_not_made(message):
    with pytest.raises(ValueError, match=message):
        Format("new", *ILLEGAL[message])


@settings(max_examples=12)
@given(format=legal_formats())
def test_a_format_that_can_be_made_runs(kernels, format):
    on_cpu = random_weight(format, (19, 300))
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
    handle(w).stored.streams[plane].view(np.float32)[0, 0] = bad
    y = multiply(x, w.to(device))
    assert not np.isfinite(y[:, 0]).any()
    check(y[:, 1:], x, dense[1:])
