"""Sampling tokens from logits."""

import numpy as np
import pytest
from scipy.stats import chisquare

from cuqmv._arrays import to_numpy
from cuqmv._backends.operations.sample import MAILBOX_TOKENS, NOT_FINITE, Sample, Sampling, gumbel
from cuqmv._runtime.device import CPU
from tests.emulator import Emulator
from tests.support import gaussian
from tests.support.attention import run


def sample(device, logits, start=7, temperature=0.0, top_k=0, top_p=1.0, seed=0, min_p=0.0):
    """Each row is a sequence with two rows of padding, and is one position further on."""
    rows, queue = len(logits), device.queue()
    settings = Sampling(seed=seed, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p)
    positions, slots = start + np.arange(rows, dtype="i4"), np.arange(rows, 0, -1, dtype="i4")
    starts, seats, ids, counters = map(
        device.upload,
        (
            positions.copy(),
            np.int32([*zip(slots, [2] * rows, strict=True)]),
            np.zeros(3 * rows, "i4"),
            np.zeros(1 + rows, "u8"),
        ),
    )
    mailboxes = queue.mailbox((rows + 1, MAILBOX_TOKENS))
    operation = Sample(
        logits=device.upload(logits[:, None]),
        sampling=device.upload(
            np.uint8([[0] * len(bytes(settings))] + [list(bytes(settings))] * rows)
        ),
        starts=starts,
        seats=seats,
        mailboxes=mailboxes,
        cuts_off=bool(top_k or top_p < 1 or min_p),
        state=(counters,),
        results=(ids,),
    )
    run(device, operation)
    assert (to_numpy(starts) == positions + 1).all()  # This waits for the kernels.
    tokens = mailboxes[slots, (positions + 1) % MAILBOX_TOKENS]
    assert (to_numpy(ids)[:rows] == np.maximum(tokens, 0)).all()
    assert not to_numpy(seats)[:, 1].any()
    assert not to_numpy(counters).any()
    return tokens.tolist()


def luckiest(seed, count):
    """The tokens by their noise for the first sample, from the largest noise down."""
    return np.argsort(-gumbel(seed, 8, count))


def test_greedy_takes_the_first_of_the_largest(device):
    logits = gaussian((4, 5001)) - 9
    logits[1, [4100, 77]], logits[2, -1], logits[3, :5000] = 3, -1, -np.inf
    assert sample(device, logits) == [logits[0].argmax(), 77, 5000, 5000]


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_k": 3, "top_p": 0.9}])
def test_logits_that_are_not_finite_are_reported(device, options):
    logits = gaussian((3, 2500))
    logits[0, 2400], logits[1, 3], logits[2] = np.nan, np.inf, -np.inf
    assert sample(device, logits, **options) == [NOT_FINITE] * 3


CUT_OFFS = [(1, 1), (40, 1), (0, 0.9), (0, 1e-6), (50, 0.5), (2999, 0.99)]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), *CUT_OFFS])
def test_the_kernels_draw_as_numpy_does(kernels, top_k, top_p):
    logits = gaussian((3, 5000), scale=2)
    options = {"temperature": 0.8, "top_k": top_k, "top_p": top_p, "seed": 2**64 - 5}
    assert sample(kernels, logits, **options) == sample(CPU, logits, **options)


def check_the_edge(device, top_k, top_p, temperature):
    """The luckiest token wins as the last one that is kept, and must lose as the first one out."""
    ranked = -np.sort(-gaussian(3000, scale=0.05))
    shares = np.exp(np.float64(ranked[: top_k or None]) / temperature)
    kept = int(np.sum(np.cumsum(shares) - shares < top_p * shares.sum()))
    noise = np.sort(gumbel(seed := 1, 8, 3000))
    assert noise[-1] - noise[-2] > (ranked[0] - ranked[kept]) / temperature
    lucky = luckiest(seed, 3000)[0]
    for place in kept - 1, kept:
        logits = np.random.default_rng(0).permutation(ranked)
        other = np.flatnonzero(logits == ranked[place])[0]
        logits[[lucky, other]] = logits[[other, lucky]]
        (token,) = sample(device, logits[None], 7, temperature, top_k, top_p, seed)
        assert (token == lucky) == (place < kept)


@pytest.mark.parametrize("temperature", [0.8, 1e4, 1e30])
@pytest.mark.parametrize(("top_k", "top_p"), [*CUT_OFFS[:2], (0, 0.9001), (50, 0.51), (2999, 0.99)])
def test_exactly_the_right_tokens_are_kept(device, top_k, top_p, temperature):
    check_the_edge(device, top_k, top_p, temperature)


def test_one_token_too_many_is_noticed():
    faulty = Emulator(lambda text: text.replace("reach(k, limit, 1,", "reach(k + 1, limit, 1,"))
    with pytest.raises(AssertionError):
        check_the_edge(faulty, 40, 1, 0.8)


@pytest.mark.parametrize("temperature", [0.5, 3])
@pytest.mark.parametrize("share", [0.899, 0.901])
def test_min_p_keeps_what_has_that_share_of_the_likeliest(device, temperature, share):
    lucky, other = luckiest(1, 3000)[[0, -1]]
    logits = np.full((1, 3000), -50, np.float32)
    logits[0, [lucky, other]] = 2 + temperature * np.log(share), 2
    tokens = sample(device, logits, temperature=temperature, min_p=0.9, seed=1)
    assert tokens == [lucky if share > 0.9 else other]


def test_equal_logits_all_stay(device):
    logits = np.zeros((1, 300), np.float32)
    assert sample(device, logits, temperature=1, top_k=2, top_p=0.1) == [luckiest(0, 300)[0]]


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 1}])
def test_the_unluckiest_noise_is_finite(device, options):
    """With this seed, token 0's random bits round to a uniform of 1."""
    seed, logits = 91733120, np.float32([[30] + [0] * 299])
    assert gumbel(seed, 1, 1)[0] < -2.8
    assert sample(device, logits, start=0, temperature=0.7, seed=seed, **options) == [0]


def test_a_real_vocabulary(gpu):
    logits = gaussian((2, 262_147), scale=3)
    for seed, (top_k, top_p) in enumerate([(0, 1), (5000, 1), *CUT_OFFS]):
        options = {"temperature": 1.3, "top_k": top_k, "top_p": top_p, "seed": seed}
        assert sample(gpu, logits, **options) == sample(CPU, logits, **options)


@pytest.mark.parametrize(("top_k", "top_p", "kept"), [(0, 1, 5), (4, 1, 4), (4, 0.8, 3)])
def test_draws_have_the_right_distribution(top_k, top_p, kept):
    shares = np.array([0.4, 0.25, 0.2, 0.1, 0.05])
    logits, options = np.tile(np.float32(2 * np.log(shares)), (60, 1)), (2, top_k, top_p)
    tokens = [t for start in range(0, 3000, 60) for t in sample(CPU, logits, start, *options)]
    assert max(tokens) == kept - 1
    assert chisquare(np.bincount(tokens), 3000 * shares[:kept] / shares[:kept].sum()).pvalue > 1e-3
    assert tokens[:60] != sample(CPU, logits, 0, *options, seed=1)
