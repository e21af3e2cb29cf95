"""Every format that can be made, not only those that files and `pack` give."""

from dataclasses import replace

from hypothesis import assume
from hypothesis import strategies as st

from cuqmv._formats.fields import E4M3, E8M0, Fixed, Floats, Integers, Stepped
from cuqmv._formats.format import (
    BITSANDBYTES_FORMATS,
    FORMATS,
    GGUF_FORMATS,
    GROUP_SIZES,
    WIDTHS,
    Format,
    nvfp4,
)
from tests.support import DTYPES, FP8_FORMATS

INTEGERS = [Integers(4), *(Integers(bits, signed) for bits in (6, 8) for signed in (False, True))]
STORED = [*map(Floats, DTYPES), *INTEGERS, *map(Stepped, INTEGERS)]
# Those that come only from files.
READ_ONLY = {
    name: f for name, f in (GGUF_FORMATS | BITSANDBYTES_FORMATS).items() if name not in FORMATS
}
READ_ONLY |= {"nvfp4 times": nvfp4(1), "nvfp4 over": nvfp4(-1)} | FP8_FORMATS
WITH_TABLES = [f for f in (GGUF_FORMATS | BITSANDBYTES_FORMATS).values() if f.table]


@st.composite
def legal_formats(draw):
    bits, stored = draw(st.sampled_from(WIDTHS)), st.sampled_from(STORED)
    zeros = draw(st.integers(0, 2**bits - 1).map(Fixed) | stored)
    scales, size = (
        draw(st.sampled_from([*STORED, E8M0(), E4M3(-1)])),
        draw(st.sampled_from(GROUP_SIZES)),
    )
    try:
        if draw(st.integers(0, 3)) == 3:
            return replace(draw(st.sampled_from(WITH_TABLES)), scales=scales, group_size=size)
        return Format(f"int{bits}", bits, size, scales, zeros, draw(st.just(Fixed(0)) | stored))
    except ValueError:
        assume(False)
