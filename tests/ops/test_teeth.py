"""The accuracy check must catch real faults: plant them in the kernels' source, and see."""

import numpy as np
import pytest

import cuqmv
from cuqmv.testing import assert_snr, snr_db
from tests.emulator import Emulator
from tests.support import BFLOAT16, DTYPES, check, formula, gaussian, pack_arguments, strided

# Each is a piece of the source, and what replaces it.
FAULTS = {
    "flipped nibble": ("unit[p / 4] >> 4 * (p % 4)", "unit[p / 4] >> 4 * (p == 6 ? 0 : p % 4)"),
    "wrong stride": ("problem.x_stride", "(problem.x_stride - 16)"),
    "group off by one": (
        "widen_at<Number>(raw, i)",
        "widen_at<Number>(raw, (i + 2) % (2 * kCount))",
    ),
    "missing code mask": ("pair & kMask * lift(i)", "pair & (kMask * lift(i) | 0x10)"),
    "missing tail mask": ("math::max(left - 8 * lane, 0), 8)", "8, 8)"),
    "no tail": ("2 * math::min(math::max(left - 8 * lane, 0), 8)", "0"),
    "5% too large": ("1 / Tile::kUnit)", "1.05f / Tile::kUnit)"),
}


def product(n, k, old, new):
    """The arguments of check."""

    def edit(text):
        assert old in text or "struct Matvec " not in text
        return text.replace(old, new)

    device, arguments = Emulator(edit), pack_arguments(n, k, 4, 32, "symmetric")
    x = gaussian((8, k), BFLOAT16)
    # NaNs lie around x, so whatever a fault reads there shows, and stays inside the array.
    around = strided(np.vstack([x, np.full((8, k), np.nan, BFLOAT16)]), "padded", device)[0]
    return cuqmv.linear(around[:8], cuqmv.pack(**arguments).to(device)), x, formula(**arguments)


SHAPES = pytest.mark.parametrize(("n", "k"), [(256, 64), (256, 4160), (3, 10944), (19, 16512)])


@SHAPES
def test_without_a_fault_it_passes(n, k):
    check(*product(n, k, "", ""))


@SHAPES
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(fault, n, k):
    result = product(n, k, *FAULTS[fault])
    with pytest.raises(AssertionError, match="out of bounds"):
        check(*result)


@SHAPES
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_result_that_is_a_little_off_fails(n, k, dtype, tokens):
    x, dense = gaussian((tokens, k), dtype), gaussian((n, k), seed=1).astype(float)
    right, whole_tiles = x.astype(float) @ dense.T, k // 256 * 256
    check(right.astype(dtype), x, dense)
    for wrong in 1.05 * right, x[:, :whole_tiles].astype(float) @ dense[:, :whole_tiles].T:
        with pytest.raises(AssertionError, match="out of bounds"):
            check(wrong.astype(dtype), x, dense)


def test_snr_follows_its_formula():
    assert snr_db(np.float16([3, 4.5]), [3, 4]) == pytest.approx(20)
    assert snr_db([3e-300, 4.5e-300], [3e-300, 4e-300]) == pytest.approx(20)
    assert snr_db(np.float16([6e4]), np.float16([-6e4])) == pytest.approx(-6.0206, abs=1e-4)
    assert (snr_db([0], [0]), snr_db([1], [0])) == (np.inf, -np.inf)
    with pytest.raises(ValueError, match=r"\(2, 1\) and expected \(2,\)"):
        snr_db([[1], [1]], [1, 1])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [([1, np.nan], [1, 1]), ([np.nan], [np.nan]), ([np.inf], [np.inf]), ([[1, 1]], [1, 1])],
)
def test_nans_and_other_shapes_never_pass(actual, expected):
    with pytest.raises(AssertionError):
        assert_snr(actual, expected, min_db=-np.inf)
