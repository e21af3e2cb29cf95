"""The accuracy check must catch real faults: plant them in the kernels' source, and see."""

import numpy as np
import pytest

import cuqmv
from cuqmv.testing import assert_snr, snr_db
from tests.emulator import Emulator
from tests.support import BFLOAT16, formula, gaussian, pack_arguments, strided

# Each is a piece of the source, and what replaces it.
FAULTS = {
    "flipped nibble": ("unit[p / 4] >> 4 * (p % 4)", "unit[p / 4] >> 4 * (p == 6 ? 0 : p % 4)"),
    "wrong stride": ("problem.x_stride", "(problem.x_stride - 16)"),
    "group off by one": ("raw.word[i * kSize / 4]", "raw.word[(i * kSize / 4 + 1) % kCount]"),
    "missing code mask": ("pair & kMask * lift(i)", "pair & (kMask * lift(i) | 0x10)"),
    "missing tail mask": ("greater(left - 8 * lane, 0), 8)", "8, 8)"),
}


def product(k, old, new):
    def edit(text):
        assert old in text or "struct Matvec " not in text
        return text.replace(old, new)

    device, arguments = Emulator(edit), pack_arguments(256, k, 4, 32, "symmetric")
    x = gaussian((8, k), BFLOAT16)
    # NaNs lie around x, so whatever a fault reads there shows, and stays inside the array.
    around = strided(np.vstack([x, np.full((8, k), np.nan, BFLOAT16)]), "padded", device)[0]
    y = cuqmv.linear(around[:8], cuqmv.pack(**arguments).to(device))
    return y, x.astype(float) @ formula(**arguments).T


@pytest.mark.parametrize("k", [64, 4096, 4096 + 64])
def test_without_a_fault_it_passes(k):
    assert_snr(*product(k, "", ""))


@pytest.mark.parametrize("k", [64, 4096])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails(fault, k):
    if fault == "missing tail mask" and k % 256 == 0:
        k += 64  # Without a tail there is nothing to mask.
    result = product(k, *FAULTS[fault])
    with pytest.raises(AssertionError, match="the SNR is"):
        assert_snr(*result)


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
