"""Choosing each token's experts."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._backends.operations.route import Route
from cuqmv._interop.caller import Caller
from cuqmv._ops import running
from tests.conftest import EMULATOR
from tests.ops.test_options import gains, normed
from tests.support import BFLOAT16, gaussian, strided


@pytest.fixture
def device(device, monkeypatch):
    """No weight says where `route` runs, and the emulator's arrays look like the CPU's."""
    if device is EMULATOR:
        monkeypatch.setattr(running, "Caller", lambda x, name, *_: Caller(x, name, device))
    return device


def route(device, x, router, top_k, **options):
    found = cuqmv.route(device.upload(x), device.upload(router), top_k, **options)
    return tuple(map(to_numpy, found))


def check(found, logits, scoring="softmax", normalize=True):
    ids, weights = found
    assert (ids.dtype, weights.dtype) == (np.int32, FLOAT32)
    np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[..., : ids.shape[-1]])
    powers = np.exp(logits)
    scores = powers / (powers.sum(-1, keepdims=True) if scoring == "softmax" else 1 + powers)
    chosen = np.take_along_axis(scores, ids, -1)
    np.testing.assert_allclose(
        weights, chosen / (chosen.sum(-1)[..., None] if normalize else 1), 3e-5
    )


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("tokens", [2, 35])
def test_scores(device, scoring, normalize, tokens):
    x, router = gaussian((tokens, 301), BFLOAT16), gaussian((37, 301), seed=1, scale=0.1)
    found = route(device, x, router, 4, scoring=scoring, normalize=normalize)
    check(found, x.astype(float) @ router.T, scoring, normalize)


@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 1, 1), (33, 512, 40), (1, 8, 8)])
def test_sizes(device, tokens, experts, top_k):
    x, router = gaussian((tokens, 24), BFLOAT16), gaussian((experts, 24), seed=1, scale=0.3)
    check(route(device, x, router, top_k), x.astype(float) @ router.T)


@pytest.mark.parametrize(("dtype", "scale"), [(FLOAT16, 1), (FLOAT32, 1e25)])
def test_a_norm_a_bias_and_any_strides(device, dtype, scale):
    x, router = gaussian((2, 17, 2100), dtype, scale=scale), gaussian((9, 2100), BFLOAT16, 1, 0.03)
    gain, bias = gains(2100), gaussian(9, FLOAT16)
    options = {"norm": cuqmv.RmsNorm(device.upload(gain)), "bias": device.upload(bias)}
    own_x, own_router = strided(x, "fortran", device)[0], strided(router, "misaligned", device)[0]
    found = route(device, own_x, own_router, 3, **options)
    check(found, normed(x, gain) @ router.astype(float).T + bias)
    for alone, among in zip(route(device, x[1, 2], router, 3, **options), found, strict=True):
        np.testing.assert_array_equal(alone, among[1, 2])


@pytest.mark.parametrize("tokens", [2, 35])
def test_scales_and_a_shared_expert(device, tokens):
    """Only the models use these. The shared expert's logit is the largest, yet it is no choice."""
    x, router = abs(gaussian((tokens, 24), BFLOAT16)), gaussian((33, 24), seed=1, scale=0.3)
    gain, scales, router[32] = gains(24), gaussian(32, seed=2), 0.2
    given = {"x": x, "router": router, "gain": gain, "scales": scales}
    arrays = {name: device.upload(array) for name, array in given.items()}
    op = Route(**arrays, eps=1e-5, shared_ids=range(32, 34), results=(None, None))
    results = running.Results([(tokens, 5)] * 2, [np.dtype(np.int32), FLOAT32])
    ids, weights = map(to_numpy, running.run(op, lambda _: results, running.Home(None, {}, 0)))
    logits = normed(x, gain) @ router.T
    check((ids[:, :3], weights[:, :3] / scales[ids[:, :3]]), logits[:, :32])
    assert ids[:, 3:].tolist() == [[32, 33]] * tokens
    np.testing.assert_allclose(weights[:, 3:], 1 / (1 + np.exp(-logits[:, [32, 32]])), 1e-5)


def test_ties_extremes_and_nan(device):
    logits = np.float32([[1, 2, 2, 2], [-300, -200, -201, -400], [3e30, 0, -3e30, 1]])
    x = np.vstack([logits, np.float32([[np.nan] * 4])]).astype(BFLOAT16)
    for scoring in "softmax", "sigmoid":
        ids, weights = route(device, x, np.eye(4, dtype=FLOAT32), 2, scoring=scoring)
        assert ids.tolist() == [[1, 2], [1, 2], [0, 3], [0, 1]]
        np.testing.assert_allclose(weights[:3].sum(1), 1, 1e-5)
        np.testing.assert_allclose(weights[1, 0], 1 / (1 + np.exp(-1)), 1e-5)
        assert np.isnan(weights[3]).all()
    assert route(device, x[:0], np.eye(4, dtype=FLOAT32), 2)[0].shape == (0, 2)


def test_among_many_equals_the_lowest_ids_win(device):
    """With more experts than a warp has lanes, each lane meets ties of its own."""
    ids, _ = route(device, gaussian((1, 8), BFLOAT16), np.ones((70, 8), FLOAT32), 40)
    assert ids.tolist() == [list(range(40))]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"top_k": 5}, ValueError, "top_k is 5, and the router has 4 experts"),
        ({"top_k": 0}, ValueError, "top_k is 0"),
        ({"scoring": "tanh"}, ValueError, "scoring is 'tanh'"),
        ({"normalize": "no"}, TypeError, "normalize is 'no'"),
        ({"router": gaussian((16, 4))}, ValueError, r"\(2, 16\) and router \(16, 4\)"),
        ({"router": gaussian((1025, 16))}, ValueError, "at most 1024"),
        ({"router": cuqmv.quantize(gaussian((4, 16)), "int8")}, TypeError, "must be dense"),
        ({"bias": gaussian(16)}, ValueError, r"bias has shape \(16,\); it must be \(4,\)"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        cuqmv.route(gaussian((2, 16)), **{"router": gaussian((4, 16)), "top_k": 2} | changes)
