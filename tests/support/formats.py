"""Every format that can be made, not only those that files and `pack` give."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from cuqmv._formats.format import GROUP_SIZES, Fixed, Floats, Format, Integers, Stepped
from cuqmv._formats.plain import Plain
from tests.support import DTYPES, FLOAT16, WIDTHS

INTEGERS = [Integers(4), Integers(6), Integers(8), Integers(8, signed=True)]
STORED = [*map(Floats, DTYPES), *INTEGERS, *map(Stepped, INTEGERS)]


@st.composite
def legal_formats(draw):
    bits, stored = draw(st.sampled_from(WIDTHS)), st.sampled_from(STORED)
    zeros = draw(st.integers(0, 2**bits - 1).map(Fixed) | stored)
    fields = draw(stored), zeros, draw(st.just(Fixed(0)) | stored)
    try:
        return Format(f"int{bits}", bits, draw(st.sampled_from(GROUP_SIZES)), *fields)
    except ValueError:
        assume(False)


def random_plain(format, n, k):
    """Floats are near 1 and steps near 1 / 16, so that sums stay in the range of float16."""
    random, values = np.random.default_rng(0), {}
    for plane in format.planes:
        field, shape = format.fields.get(plane.name), (n, plane.length(k))
        if plane.name.endswith("_steps"):
            values[plane.name] = (random.uniform(0.5, 1, shape) / 16).astype(FLOAT16)
        elif isinstance(field, Floats):
            values[plane.name] = random.uniform(0.5, 1, shape).astype(field.dtype)
        else:
            values[plane.name] = random.integers(0, 2**plane.bits, shape, np.uint8)
    return Plain.build(format, (n, k), np, lambda rows: {p: v[rows] for p, v in values.items()})
