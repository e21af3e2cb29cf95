"""A whole layer of experts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._backends.gpu import mixture
from cuqmv._backends.gpu.layouts import Layout, Placement, WeightLayout
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._backends.operations.product import Mixture
from cuqmv._formats.format import GGML_FORMATS
from tests.ops.test_options import gains, normed
from tests.support import BFLOAT16, CARDS, DTYPES, gaussian, strided
from tests.support.experts import BATCHES, Layer, check_rows, force_batches


@pytest.fixture(params=BATCHES)
def batches(request, monkeypatch):
    name = "device" if "device" in request.fixturenames else "kernels"
    force_batches(request.getfixturevalue(name), monkeypatch, request.param)
    return request.param


def enough_tokens(batches):
    return {"as planned": 4, "ungrouped": 2, "the largest batches": 130}.get(batches, 30)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_float64(device, batches, dtype):
    layer = Layer(device)
    layer.check(*layer.inputs(enough_tokens(batches), dtype=dtype))


def test_few_tokens_with_other_plans(kernels, monkeypatch):
    """Down's blocks, its pieces and its split-K are all chosen by cost."""
    layer, launches, bind = Layer(kernels, k=1100, hidden=1100, n=75), set(), kernels.bind
    monkeypatch.setattr(kernels, "bind", lambda launch, a: launches.add(launch) or bind(launch, a))
    for rank in {*range(0, 40, 4), *range(0, 40, 5)}:
        override = kernels.facts.override._replace(rank=rank)
        monkeypatch.setattr(kernels, "facts", kernels.facts._replace(override=override))
        layer.check(*layer.inputs(2))
    assert {launch.cluster for launch in launches} == {1, 1 + kernels.facts.is_hopper_or_later}
    assert len({launch.threads for launch in launches}) > 2


def test_any_shape_and_routing(device, monkeypatch):
    @settings(max_examples=12 if device.name == "emulator" else 40)
    @given(
        sizes=st.tuples(st.integers(1, 9), *(st.integers(32, most) for most in (600, 300, 280))),
        tokens=st.integers(1, 24),
        choices=st.integers(1, 9),
        dropped=st.sampled_from([0, 0.3, 1]),
        batches=st.sampled_from(list(BATCHES)[:4]),
    )
    def check(sizes, tokens, choices, dropped, batches):
        force_batches(device, monkeypatch, batches)
        layer = Layer(device, *sizes)
        x, ids, weights = layer.inputs(
            {"as planned": tokens % 8 + 1, "ungrouped": 2}.get(batches, tokens), choices
        )
        ids[np.random.default_rng(1).random(ids.shape) < dropped] = -1
        layer.check(x, ids, weights)

    check()


@pytest.mark.parametrize("routing", ["all equal", "one gets most", "all dropped", "some dropped"])
def test_uneven_routing(device, batches, routing):
    layer = Layer(device)
    x, ids, weights = layer.inputs(enough_tokens(batches))
    if "dropped" in routing:
        ids[ids < (5 if "all" in routing else 3)] = -1
        weights[ids < 0] = np.nan
    else:
        ids[0 if routing == "all equal" else len(ids) // 4 :] = 3
    layer.check(x, ids.astype(np.int64), weights)


def test_512_experts_and_a_sort_by_several_blocks(device):
    layer = Layer(device, 512, 32, 16, 16)
    x, ids, weights = layer.inputs(420, 10, FLOAT16)
    # The emulator takes its time over each batch, so few of the experts get rows there.
    ids = np.where(ids < 40, -1, ids // 64 * 73 if device.name == "emulator" else ids)
    layer.check(x, ids, weights)


def test_more_choices_than_a_block_has_threads(kernels, monkeypatch):
    force_batches(kernels, monkeypatch, "batches of 32")
    layer = Layer(kernels, 2)
    layer.check(*layer.inputs(1, 131))


def test_formats_may_differ(device, batches):
    layer = Layer(device, 3, 256, 64, 40, ("q4_k", "int4", "q8_0"))
    layer.check(*layer.inputs(min(enough_tokens(batches), 30)))


def swiglu_oai(gate, up):
    gate = np.clip(gate, None, 7)
    return gate / (1 + np.exp(-1.702 * gate)) * (1 + np.clip(up, -7, 7))


def test_every_option_at_once(device, batches):
    layer, tokens = Layer(device), enough_tokens(batches)
    x, ids, weights = (a.reshape(2, -1, a.shape[1]) for a in layer.inputs(tokens))
    gain, residual = 4 * gains(layer.k), gaussian((2, tokens // 2, 150), FLOAT16, 3)
    biases = [gaussian((5, n), FLOAT32, i) for i, n in enumerate([41, 41, 150])]
    out = strided(np.zeros(residual.shape, BFLOAT16), "spread", device)[0]
    apart = [device.upload(a.swapaxes(0, 1).copy()).swapaxes(0, 1) for a in (x, ids, residual)]
    y = cuqmv.moe(
        apart[0],
        layer.gate_up,
        layer.down,
        apart[1],
        device.upload(weights.astype(FLOAT16)),
        residual=apart[2],
        out=out,
        norm=cuqmv.RmsNorm(device.upload(gain)),
        activation="swiglu_oai",
        biases=tuple(map(device.upload, biases)),
    )
    expected = layer.expected(normed(x, gain), ids, weights.astype(FLOAT16), biases, swiglu_oai)
    assert y is out
    check_rows(y, expected + residual)


def test_out_may_be_x_or_overlap_it_and_have_another_type(device):
    layer = Layer(device, n=264)
    x, ids, weights = layer.inputs(3)
    expected = layer.expected(x, ids, weights)
    own = device.upload(x.copy())
    check_rows(layer.run(own, ids, weights, residual=own, out=own), expected + x.astype(float))
    own = device.upload(np.vstack([x, x]))
    check_rows(layer.run(own[:3], ids, weights, out=own[1:4]), expected)
    check_rows(layer.run(x, ids, weights, out=device.empty(x.shape, FLOAT32)), expected, BFLOAT16)
    y = layer.run(x, ids, weights, out_dtype=FLOAT32)
    assert y.dtype == FLOAT32
    check_rows(y, expected, BFLOAT16)


def test_one_token_and_none(device):
    layer = Layer(device)
    x, ids, weights = layer.inputs(1)
    layer.check(x[0], ids[0], weights[0])
    assert layer.run(x[:0], ids[:0], weights[:0]).shape == (0, 150)


def test_shares_of_the_experts_add_up(device):
    layer = Layer(device, 6)
    x, ids, weights = layer.inputs(3, dtype=FLOAT32)
    expected, total, (gate, up), down = (
        layer.expected(x, ids, weights),
        0,
        layer.gate_up.parts,
        layer.down,
    )
    for first in 0, 3:
        layer.gate_up = cuqmv.fuse(gate[first : first + 3], up[first : first + 3])
        layer.down = down[first : first + 3]
        total += layer.run(x, np.where(ids // 3 == first // 3, ids - first, -1), weights)
    check_rows(total, expected)


def test_a_repeated_call_takes_the_down_that_it_is_given(device):
    layer = Layer(device)
    inputs = layer.inputs(2)
    layer.check(*inputs)
    layer.down, layer.dense[2] = layer.down[::-1], layer.dense[2][::-1]
    layer.check(*inputs)


def test_other_ids_out_of_range_give_their_token_nan(kernels, batches):
    layer = Layer(kernels)
    x, ids, weights = layer.inputs(5)
    ids = ids.astype(np.int64)
    ids[:4, 1] = -2, 5, 2**32, -(2**63)
    y = layer.run(x, ids, weights)
    assert np.isnan(y[:4].astype(FLOAT32)).all()
    check_rows(y[4:], layer.expected(x[4:], ids[4:], weights[4:]))


@pytest.mark.parametrize("bound", [4, 300])
def test_invariant_up_to(device, bound):
    layer = Layer(device, k=600)
    x, ids, weights = layer.inputs(min(bound, 40))
    out = device.empty((len(x), 150), FLOAT32)
    whole = layer.run(x, ids, weights, out=out, invariant_up_to=bound).copy()
    for some in slice(1, 2), slice(3, 0, -1):
        part = out[: len(x[some])]
        y = layer.run(x[some], ids[some], weights[some], out=part, invariant_up_to=bound)
        np.testing.assert_array_equal(y, whole[some])


@pytest.mark.parametrize("bound", [4, 8])
def test_few_tokens_are_invariant_whoever_shares_their_experts(kernels, bound):
    """With folds, a norm, several pieces of K, an id that repeats, and a neighbour that is NaN."""
    layer = Layer(kernels, 4, 1280, 768, 70, ("q4_k", "q4_k", "q6_k"))
    (x, ids, weights), gain = layer.inputs(bound - 1, 3), gains(layer.k)
    ids[0], x[1] = (2, 0, 2), np.nan
    norm = cuqmv.RmsNorm(kernels.upload(gain))
    options = {"norm": norm, "out_dtype": FLOAT32, "invariant_up_to": bound}
    whole = layer.run(x, ids, weights, **options)
    check_rows(whole[::2], layer.expected(normed(x, gain), ids, weights)[::2], BFLOAT16)
    for token in 0, 2:
        alone = layer.run(x[token], ids[token], weights[token], **options)
        np.testing.assert_array_equal(alone, whole[token])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_many_tokens_go_in_pieces(kernels, monkeypatch, dtype):
    monkeypatch.setattr(mixture, "_CHUNK_BYTES", 25_000)
    layer = Layer(kernels, 3, n=149)  # A shape of its own, since steps are cached.
    x, ids, weights = layer.inputs(23, dtype=dtype)
    residual = gaussian((23, 149))
    y = layer.run(
        kernels.upload(x)[::-1],
        kernels.upload(ids)[::-1],
        weights,
        residual=kernels.upload(residual),
    )
    check_rows(y, layer.expected(x[::-1], ids[::-1], weights) + residual)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("sizes", [(128, 8, 2048, 768), (8, 2, 4096, 14336)])
def test_scratch_memory_stays_under_a_gigabyte(dtype, sizes):
    (experts, choices, k, hidden), make = sizes, Layout.contiguous
    shapes = {"q4_k": (hidden, k), "q5_k": (hidden, k), "q6_k": (k, hidden)}
    weights = [WeightLayout(GGML_FORMATS[f], (experts, *s), s[1], None) for f, s in shapes.items()]
    for tokens in 3000, 7000, 100_000:
        x, ids = make((tokens, k), dtype), make((tokens, choices), np.dtype(np.int32))
        call = Mixture(
            weights=tuple(weights),
            x=x,
            results=(x,),
            ids=ids,
            activation="silu",
            expert_weights=make(ids.shape, dtype),
            gain=make((k,), dtype),
        )
        assert prepare(call, Placement(frozenset("x")), CARDS[90]).scratch_bytes < 1e9


@pytest.mark.parametrize("tokens", [1, 4, 40, 700, 2100])
def test_a_graph_follows_its_ids_and_gives_the_same_bits(gpu, tokens):
    """Layers in a row, so that each kernel starts while another runs."""
    layer = Layer(gpu, 32, 512, 256, 512, ("q4_k",) * 3)
    x = gpu.upload(layer.inputs(tokens)[0])
    router = gpu.upload(gaussian((32, 512), scale=0.05))

    def layers(wait=lambda: None):
        y = x
        for _ in range(3):
            ids, weights = cuqmv.route(y, router, 4)
            wait()
            y = cuqmv.moe(y, layer.gate_up, layer.down, ids, weights, residual=y)
            wait()
        return y

    layers()
    gpu.synchronize()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = layers()
        graph = stream.end_capture()
        for run in range(100):
            if run % 25 == 0:
                x.set(layer.inputs(tokens, seed=run + 1)[0])
                expected = layers(stream.synchronize).get()
                assert np.isfinite(expected.astype(FLOAT32)).all()
            graph.launch(stream)
            assert y.get().tobytes() == expected.tobytes()
        layer.check(to_numpy(x), *map(to_numpy, cuqmv.route(x, router, 4)))


X, IDS = gaussian((3, 264)), np.zeros((3, 2), np.int32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": IDS - 2}, IndexError, "ids holds -2; with 5 experts an id is -1 to 4"),
        ({"ids": IDS + 5}, ValueError, "ids holds 5"),
        ({"ids": IDS[:2]}, ValueError, r"x has shape \(3, 264\) and ids \(2, 2\)"),
        ({"ids": IDS[:, :0]}, ValueError, "k at least 1"),
        ({"ids": None}, TypeError, "ids is"),
        ({"weights": None}, TypeError, "weights is"),
        ({"weights": X[:, :3]}, ValueError, r"weights has shape \(3, 3\); it must be \(3, 2\)"),
        ({"weights": IDS}, TypeError, "weights is int32"),
        ({"residual": X}, ValueError, r"residual has shape \(3, 264\); it must be \(3, 150\)"),
        ({"biases": (None, None)}, ValueError, "biases has 2 entries; .* gate, up and down"),
        ({"biases": (None, None, X[0, :150])}, ValueError, r"it must be \(5, 150\)"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'; .* swiglu_oai"),
        ({"invariant_up_to": 2}, ValueError, "x has 3 rows, but invariant_up_to is 2"),
        ({"down": lambda it: it.down[:4]}, ValueError, r"it must be \(5, N, 41\)"),
        ({"down": lambda it: it.down[0]}, ValueError, r"down has shape \(150, 41\)"),
        ({"gate_up": lambda it: it.down}, TypeError, r"it must be fuse\(gate, up\)"),
        ({"gate_up": lambda it: cuqmv.fuse(it.down)}, ValueError, "it needs two"),
    ],
)
def test_bad_arguments(changes, error, message):
    layer = Layer("cpu")
    arguments = {"gate_up": layer.gate_up, "down": layer.down, "ids": IDS, "weights": X[:, :2]}
    arguments |= {
        name: value(layer) if callable(value) else value for name, value in changes.items()
    }
    with pytest.raises(error, match=message):
        cuqmv.moe(X, **arguments)


def test_fused_experts_must_be_equally_many_and_suit_only_moe():
    layer = Layer("cpu")
    with pytest.raises(ValueError, match="the same number of experts"):
        cuqmv.fuse(layer.down, layer.down[:2])
    with pytest.raises(ValueError, match=r"it must be one \(N, K\) matrix"):
        cuqmv.glu(X, layer.gate_up)
