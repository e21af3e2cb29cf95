"""The norms after a branch, and soft-capping."""

import numpy as np
import pytest

from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv._backends.operations.blend import Blend
from cuqmv._backends.operations.logits import Cap
from cuqmv.testing import snr_db
from tests.emulator import Emulator
from tests.ops.test_options import normed
from tests.support import BFLOAT16, gaussian
from tests.support.attention import run


def rms(x, gain):
    return x if gain is None else normed(x, gain, 0.1)


def check_blend(device, rows, width, has_norm, padding=0):
    """`has_norm` says which of the terms, and then their sum, have a norm. It works in place."""
    *terms, x = (
        gaussian((rows, width), FLOAT32, seed=i, scale=i + 0.5) for i in range(len(has_norm))
    )
    gains = [
        gaussian(width, FLOAT32, seed=9 + i) if has else None for i, has in enumerate(has_norm)
    ]
    y = device.upload((x := x.astype(BFLOAT16)).copy())
    next_gain, normed_y = gaussian(width, FLOAT32, seed=8), device.upload(np.full_like(x, np.nan))
    blend = Blend(
        terms=tuple(map(device.upload, terms)),
        gains=tuple(gain if gain is None else device.upload(gain) for gain in gains),
        eps=(0.1,) * len(gains),
        residual=y,
        scale=1.7,
        seats=device.upload(np.int32([[5, padding]])) if padding else None,
        next_gain=device.upload(next_gain),
        next_eps=0.1,
        results=(y, normed_y),
    )
    run(device, blend)
    terms = [np.roll(terms[0], padding, 0), *terms[1:]]
    right = 1.7 * (np.float64(x) + rms(sum(map(rms, np.float64(terms), gains)), gains[-1]))
    assert min(map(snr_db, to_numpy(y)[padding:], right[padding:])) > 50
    assert min(map(snr_db, to_numpy(normed_y), rms(np.float64(to_numpy(y)), next_gain))) > 50


@pytest.mark.parametrize(
    ("rows", "width", "has_norm", "padding"),
    [(1, 1001, (1, 0), 0), (4, 1001, (1, 1), 2), (3, 1001, (0, 0), 0), (140, 70, (1, 1, 1), 0)],
)
def test_against_float64(device, rows, width, has_norm, padding):
    check_blend(device, rows, width, has_norm, padding)


@pytest.mark.parametrize(
    "fault", [("squares / width", "squares / (width + 23)"), ("(next_gain, a", "(first_gain, a")]
)
def test_a_wrong_norm_is_noticed(fault):
    faulty = Emulator(lambda text: text.replace(*fault))
    with pytest.raises(AssertionError):
        check_blend(faulty, 1, 1001, (1, 0))


def test_soft_capping(device):
    logits = gaussian((3, 700), FLOAT32, scale=40)
    run(device, Cap(limit=30, results=(capped := device.upload(logits.copy()),)))
    assert snr_db(capped, 30 * np.tanh(np.float64(logits) / 30)) > 110
