"""Choosing each token's experts."""

import importlib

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
@pytest.mark.parametrize("tokens", [2, 35, 70])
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
    x, router = gaussian((2, 9, 2100), dtype, scale=scale), gaussian((9, 2100), BFLOAT16, 1, 0.03)
    gain, bias = gains(2100), gaussian(9, FLOAT16)
    options = {"norm": cuqmv.RmsNorm(device.upload(gain)), "bias": device.upload(bias)}
    own_x, own_router = strided(x, "fortran", device)[0], strided(router, "misaligned", device)[0]
    found = route(device, own_x, own_router, 3, **options)
    check(found, normed(x, gain) @ router.astype(float).T + bias)
    for alone, among in zip(route(device, x[1, 2], router, 3, **options), found, strict=True):
        np.testing.assert_array_equal(alone, among[1, 2])


@pytest.mark.parametrize("tokens", [2, 67])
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


@pytest.mark.parametrize("tokens", [2, 20, 70])
def test_a_weight_routes_as_its_values_do(device, tokens):
    x, router = gaussian((tokens, 301), BFLOAT16), gaussian((37, 301), FLOAT16, 1, 0.1)
    found = cuqmv.route(device.upload(x), cuqmv.quantize(router, "float16").to(device), 4)
    check(tuple(map(to_numpy, found)), x.astype(float) @ router.astype(float).T)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_tensor_cores_keep_the_precision_of_float32(device, dtype):
    """Unnormalized sigmoids show each logit. One tf32 term would leave errors near 1e-3."""
    x, router, gain = gaussian((65, 300), dtype), gaussian((8, 300), seed=1, scale=0.02), gains(300)
    norm = cuqmv.RmsNorm(device.upload(gain))
    ids, weights = route(device, x, router, 8, scoring="sigmoid", normalize=False, norm=norm)
    logits = np.take_along_axis(normed(x, gain) @ router.astype(float).T, ids, -1)
    np.testing.assert_allclose(weights, 1 / (1 + np.exp(-logits)), 1e-5)


def test_a_token_has_the_same_bits_among_up_to_64(device):
    x, router = gaussian((64, 301), BFLOAT16), gaussian((37, 301), seed=1, scale=0.1)
    for alone, among in zip(*(route(device, some, router, 4) for some in (x[63:], x)), strict=True):
        np.testing.assert_array_equal(alone, among[63:])


@pytest.mark.parametrize("tokens", [3, 70])
def test_out_may_be_strided_or_overlap_x(device, tokens):
    x, router = gaussian((tokens, 24)), gaussian((37, 24), seed=1, scale=0.3)
    own, ids = device.upload(x.copy()), device.empty((4, tokens), np.dtype(np.int32)).T
    found = cuqmv.route(own, device.upload(router), 4, out=(ids, weights := own[::-1, :4]))
    assert found[0] is ids
    assert found[1] is weights
    check(tuple(map(to_numpy, found)), x.astype(float) @ router.T)


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize(
    ("model", "name", "scoring"),
    [
        ("deepseek_v2", "DeepseekV2", "softmax"),
        ("deepseek_v3", "DeepseekV3", "sigmoid"),
        ("glm4_moe", "Glm4Moe", "sigmoid"),
    ],
)
def test_corrections_and_groups_as_in_transformers(device, model, name, scoring, tokens):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    groups, top_groups = (1, 1) if model == "glm4_moe" else (6, 2)
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "moe_intermediate_size": 8}
    config = getattr(transformers, f"{name}Config")(
        n_routed_experts=48,
        num_experts_per_tok=5,
        n_group=groups,
        topk_group=top_groups,
        topk_method="group_limited_greedy",
        norm_topk_prob=scoring == "sigmoid",
        routed_scaling_factor=2.5,
        **sizes,
    )
    modeling = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    gate = getattr(modeling, f"{name}TopkRouter")(config).requires_grad_(False)
    x, router = gaussian((tokens, 24)), gaussian((48, 24), seed=1, scale=0.3)
    options = {"scoring": scoring, "normalize": config.norm_topk_prob, "scale": 2.5}
    gate.weight.copy_(torch.tensor(router))
    if scoring == "sigmoid":
        gate.e_score_correction_bias.copy_(torch.tensor(bias := gaussian(48, seed=2, scale=0.3)))
        options["correction_bias"] = device.upload(bias)
    found = route(device, x, router, 5, groups=groups, top_groups=top_groups, **options)
    _, weights, ids = gate(torch.tensor(x))
    by_expert = np.zeros((2, tokens, 48))
    for each, pair in zip(by_expert, (found, (ids.numpy(), weights.numpy())), strict=True):
        np.put_along_axis(each, *pair, -1)
    np.testing.assert_allclose(*by_expert, 3e-5)


def test_a_correction_may_choose_scores_that_underflow(device):
    x, bias = np.float32([[300, -300, -301, 0]]), device.upload(np.float32([0, 2, 3, 0]))
    for scoring in "softmax", "sigmoid":
        found = route(device, x, np.eye(4, dtype=FLOAT32), 2, scoring=scoring, correction_bias=bias)
        assert found[0].tolist() == [[2, 1]]
        np.testing.assert_allclose(found[1], [1 / (1 + np.exp([1, -1]))], 1e-5)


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
        ({"router": cuqmv.quantize(gaussian((4, 16)), "int8")}, TypeError, "a weight in int8"),
        ({"correction_bias": gaussian(3)}, ValueError, r"correction_bias has shape \(3,\)"),
        ({"groups": 2}, ValueError, "top_groups must say"),
        ({"groups": 2, "top_groups": 3}, ValueError, "groups is 2 and top_groups 3"),
        ({"groups": 3, "top_groups": 2}, ValueError, "the 4 experts must form equal groups"),
        ({"groups": 4, "top_groups": 1}, ValueError, "hold at least top_k, which is 2"),
        ({"scale": np.nan}, ValueError, "scale is nan"),
        ({"scale": "2"}, TypeError, "scale is '2'"),
        ({"out": gaussian((2, 2))}, TypeError, "a tuple of 2: the ids and the weights"),
        ({"out": (gaussian((2, 2)), None)}, TypeError, "out is float32; .* int32"),
        ({"bias": gaussian(16)}, ValueError, r"bias has shape \(16,\); it must be \(4,\)"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        cuqmv.route(gaussian((2, 16)), **{"router": gaussian((4, 16)), "top_k": 2} | changes)
