"""Picking tokens from logits."""

import numpy as np
import pytest
from scipy.stats import chisquare

from cuqmv._arrays import to_numpy
from cuqmv._models.sampling import NOT_FINITE, Pick, Sampling
from cuqmv._runtime.device import CPU
from tests.support import gaussian
from tests.support.attention import run


def pick(device, logits, start=7, temperature=0.0, top_k=0, top_p=1.0, seed=0):
    """The picks, and the logits afterwards."""
    rows, queue = len(logits), device.queue()
    sampling = Sampling(seed=seed, temperature=temperature, top_p=top_p, top_k=top_k)
    logits, sampling = map(device.upload, (logits.copy(), np.uint8(list(bytes(sampling)))))
    state, counters = map(device.upload, (np.int32([start] * (1 + rows)), np.zeros(1 + rows, "u8")))
    picks, cuts_off = queue.mailbox(start + rows + 1), bool(top_k or top_p < 1)
    run(device, Pick(logits, sampling, cuts_off, state[:1], state[1:], picks, counters))
    assert to_numpy(state)[:2].tolist() == [start + rows, max(picks[-1], 0)]
    assert not to_numpy(counters).any()
    return picks[start + 1 :].tolist(), to_numpy(logits)


def test_greedy_takes_the_first_of_the_largest(device):
    logits = gaussian((4, 5001)) - 9
    logits[1, [4100, 77]], logits[2, -1], logits[3, :5000] = 3, -1, -np.inf
    assert pick(device, logits)[0] == [logits[0].argmax(), 77, 5000, 5000]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 3, "top_p": 0.9}])
def test_logits_that_are_not_finite_are_reported(device, options):
    logits = gaussian((3, 2500))
    logits[0, 2400], logits[1, 3], logits[2] = np.nan, np.inf, -np.inf
    assert pick(device, logits, **options)[0] == [NOT_FINITE] * 3


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(0, 1), (1, 1), (40, 1), (0, 0.9), (0, 1e-6), (50, 0.5), (2999, 0.99)]
)
def test_the_kernels_cut_off_and_draw_as_numpy_does(kernels, top_k, top_p):
    logits = gaussian((3, 3000), scale=2)
    options = {"temperature": 0.8, "top_k": top_k, "top_p": top_p, "seed": 2**64 - 5}
    picks, after = pick(kernels, logits, **options)
    assert picks == pick(CPU, logits, **options)[0]
    for row, left in zip(logits.astype(np.float64), after, strict=True):
        order = np.argsort(-row)[: top_k or None]
        shares = np.exp(row[order] / 0.8) / np.exp(row[order] / 0.8).sum()
        kept = order[np.cumsum(shares) - shares < top_p] if top_p < 1 else order
        assert set(np.flatnonzero(np.isfinite(left))) == set(kept)


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 1, 5), (4, 1, 4), (4, 0.8, 3)])
def test_draws_have_the_right_distribution(top_k, top_p, kept):
    shares = np.array([0.4, 0.25, 0.2, 0.1, 0.05])
    logits = np.tile(np.float32(2 * np.log(shares)), (3000, 1))
    picks, _ = pick(CPU, logits, temperature=2, top_k=top_k, top_p=top_p)
    assert max(picks) == kept - 1
    assert chisquare(np.bincount(picks), 3000 * shares[:kept] / shares[:kept].sum()).pvalue > 1e-3
    assert picks != pick(CPU, logits, temperature=2, top_k=top_k, top_p=top_p, seed=1)[0]
