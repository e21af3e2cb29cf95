"""The operations inside torch.compile, with no graph break."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16
from cuqmv.testing import assert_snr
from tests.conftest import EMULATOR
from tests.support import BFLOAT16, gaussian, quantized
from tests.support.attention import Texts, check_heads
from tests.support.checkpoint_files import gptq, write
from tests.support.frameworks import compile_options, counting_calls, to_torch

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

from torch._dynamo.backends.common import aot_autograd  # noqa: E402

from cuqmv._torch import operands  # noqa: E402


def experts(n, k, device, seed):
    return cuqmv.quantize(gaussian((3, n, k), seed=seed, scale=0.1), "int4").to(device.name)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_every_operation(library, dynamic):
    a, b, c = (quantized(64, 64, f, library, i)[0] for i, f in enumerate(["int4", "int4", "q8_0"]))
    gate, up, down = (experts(64, 64, library, seed) for seed in range(3))
    pair, gate_up = cuqmv.fuse(a, b), cuqmv.fuse(gate, up)
    gain, bias = (to_torch(gaussian(64, seed=seed), library) for seed in (1, 2))
    biases, norm = to_torch(gaussian((3, 64)), library), cuqmv.RmsNorm(gain, eps=0.3)
    router = quantized(64, 64, "bfloat16", library)[0]

    def layer(tokens, ids, weights, out):
        x = cuqmv.take(a, tokens, dtype=torch.float16)
        q, k = cuqmv.linear(x, cuqmv.fuse(a, c), bias=(None, bias), norm=norm)
        h = cuqmv.glu(x, pair, activation="gelu", norm=cuqmv.RmsNorm(gain, eps=0.5))
        wide = cuqmv.linear(h, c, residual=q, activation="relu", out_dtype=np.float32)
        cuqmv.linear(k, b, out=out, invariant_up_to=8)
        mixed = cuqmv.moe(x, gate_up, down, ids, weights, residual=q, biases=(None, biases, None))
        routes = cuqmv.route(x, biases, 2, norm=norm, scale=2.5)
        exact = cuqmv.moe(x, gate_up, down, *routes, out_dtype=torch.float32)
        limited = cuqmv.route(x, router, 3, correction_bias=bias, groups=4, top_groups=2)
        rows = cuqmv.take(c, tokens), cuqmv.take(c, tokens, out=torch.empty_like(x))
        return wide, mixed, exact, *limited, cuqmv.gather_linear(x, gate, ids), *rows

    compiled = torch.compile(layer, **compile_options(library, dynamic=dynamic))
    for seed, count in enumerate([4, 4, 4, 5, 7] if dynamic else [4, 4, 4]):
        random = np.random.default_rng(seed)
        inputs = random.integers(0, 64, count), random.integers(0, 3, (count, 2))
        inputs = [to_torch(each, library) for each in (*inputs, gaussian((count, 2), seed=seed))]
        outs = [to_torch(np.zeros((count, 64), FLOAT16), library) for _ in range(2)]
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            found = *compiled(*inputs, outs[0]), outs[0]
        for y, expected in zip(found, (*layer(*inputs, outs[1]), outs[1]), strict=True):
            assert y.dtype == expected.dtype
            assert y.equal(expected)


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_attention_updates_its_cache(library, dynamic):
    """One graph serves two caches, and eager calls see what it wrote."""
    options = {"sequences": 2, "group": 2, "dtype": BFLOAT16, "normed": True, "sinks": True}
    pair = [Texts(library, 600, window=20, scale=0.1, **options) for _ in range(2)]
    keywords = pair[0].options(lambda array: to_torch(array, library))

    def layer(q, k, v, cache, starts):
        return cuqmv.attention(q, k, v, cache, starts, **keywords).float()

    compiled = torch.compile(layer, **compile_options(library, dynamic=dynamic))
    for step in range(4):
        for texts in pair:
            inputs, starts = texts.inputs(2, 3), np.array([3 * step, 2 * step])
            q, k, v, on_device = (to_torch(a, library) for a in (*inputs, starts))
            y = compiled(q, k, v, texts.cache, on_device).cpu().numpy().astype(BFLOAT16)
            check_heads(y, texts.expected(*inputs, starts), library)
        pair[1].calls += 7  # The two get different texts.
    pair[0].check([12, 9], 1)


@torch.no_grad()
def test_one_graph_serves_new_weights_and_does_not_copy_them(library):
    static = []

    def compiler(graph, inputs):
        fixed = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        static.append({(t.dtype, i in fixed) for i, t in enumerate(inputs)})
        return graph

    backend = aot_autograd(fw_compiler=compiler)
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: cuqmv.linear(x, w), fullgraph=True, backend=backend)
    x = to_torch(gaussian((2, 64)), library)
    for seed in range(3):
        w = quantized(8, 64, "int4", library, seed)[0]
        assert compiled(x, w).equal(cuqmv.linear(x, w))
    assert static == [{(torch.float32, False), (torch.uint8, True)}]


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_is_replayed_and_follows_the_weight(one_gpu):
    gpu = one_gpu
    x = to_torch(gaussian((2, 256), FLOAT16), gpu)
    compiled = torch.compile(lambda x, w: cuqmv.linear(-x, w), **compile_options(gpu))
    for seed in range(3):
        w = quantized(64, 256, "q4_k", gpu, seed)[0]
        for _ in range(4):
            with counting_calls() as calls:
                y = compiled(x, w).clone()
            assert y.equal(cuqmv.linear(-x, w))
        assert not calls


@torch.no_grad()
def test_other_arrays_are_a_graph_break_and_errors_are_the_operations():
    w, x = quantized(8, 64, "int4", "cpu")[0], torch.tensor(gaussian((2, 64)))
    torch.compiler.reset()
    graphs = []
    dense = torch.compile(
        lambda x: x @ torch.tensor(cuqmv.dequantize(w)).T,
        backend=lambda g, _: graphs.append(g) or g,
    )
    assert_snr(dense(x), cuqmv.linear(x, w), 100)
    assert len(graphs) == 1  # None of the library's own code.
    for call, error, message in [
        (lambda x: cuqmv.linear(x[:, :32], w), ValueError, r"x must be \(\.\.\., 64\)"),
        (lambda x: cuqmv.linear(x, w, out=x[:, :1]), ValueError, "out has shape"),
        (lambda x: cuqmv.linear(x, w, norm=3), TypeError, "must be a cuqmv.RmsNorm"),
        (lambda x: cuqmv.glu(x, w), TypeError, "glu needs fuse"),
    ]:
        with pytest.raises(error, match=message):
            torch.compile(call, backend="eager")(x)
    with torch.enable_grad(), pytest.raises(ValueError, match="requires a gradient"):
        torch.compile(lambda x: cuqmv.linear(x, w), backend="eager")(x.requires_grad_())


def test_an_operator_tells_act_orders_apart(tmp_path, monkeypatch):
    """From the GPU's side, where an operator has only addresses and a text."""
    weights, x = [], gaussian((2, 128), FLOAT16)
    for seed in 1, 2, 1:
        tensors, config, _ = gptq(desc_act=True, seed=seed)
        weights.append(cuqmv.load(write(tmp_path / str(seed), tensors, config))["a.weight"])
    weights = [w.to(EMULATOR) for w in weights]
    memory, text = operands.take_apart(weights)
    arrays = {tensor.data_ptr(): tensor.numpy() for tensor in memory}
    monkeypatch.setattr(operands, "find_gpu", lambda index: EMULATOR)
    monkeypatch.setattr(EMULATOR, "wrap", lambda at, *_, **__: arrays[at], raising=False)
    (rebuilt,) = operands._on_gpu.__wrapped__(text, 3, 0, *(t.data_ptr() for t in memory))
    for y, w in zip(cuqmv.linear(x, rebuilt), weights, strict=True):
        assert_snr(y, cuqmv.linear(x, w), 60)
