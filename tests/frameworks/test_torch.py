"""PyTorch's gradients, views, streams and graphs, and the modules of cuqmv.torch."""

import copy
import gc
import weakref

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._interop.caller import on_host
from cuqmv.testing import assert_snr
from tests.support import BFLOAT16, check, gaussian, quantized
from tests.support.frameworks import to_torch, torch_on

torch = pytest.importorskip("torch")
nn = torch.nn

from cuqmv.torch import Linear, quantize_  # noqa: E402


def check_tensor(y, x, dense):
    check(on_host(y, "y"), on_host(x, "x"), dense)


def test_gradients_are_refused_only_while_they_are_on(library):
    w, dense = quantized(16, 64, "int4", library)
    x = to_torch(gaussian((2, 64), FLOAT16), library).requires_grad_()
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            check_tensor(cuqmv.linear(x, w), x, dense)
        with pytest.raises(ValueError, match=r"x requires a gradient.*no_grad"):
            cuqmv.linear(x, w)
    with pytest.raises(ValueError, match="bias requires a gradient"):
        cuqmv.linear(x.detach(), w, bias=x[0, :16])


VIEWS = {
    "every other": lambda t: t[::2, :64],
    "padded": lambda t: t[:5, :64],
    "misaligned": lambda t: t[:5, 1:65],
    "transposed": lambda t: t.T[:20, :64],
    "expanded": lambda t: t[:1, :64].expand(20, 64),
    "negated": lambda t: torch._neg_view(t[:5, :64]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strides(library, view):
    w, dense = quantized(24, 64, "int4", library)
    buffer = to_torch(gaussian((72, 72), BFLOAT16), library)
    cuqmv.linear(buffer[:5, :64], w)  # What this leaves to replay must not fit the others.
    x = VIEWS[view](buffer)
    out = torch.full((len(x), 48), torch.nan, dtype=x.dtype, device=x.device)
    for _ in range(2):
        check_tensor(cuqmv.linear(x, w), x.resolve_neg(), dense)
        cuqmv.linear(x, w, out=out[:, ::2])
    check_tensor(out[:, ::2], x.resolve_neg(), dense)
    assert out[:, 1::2].isnan().all()


def test_odd_tensors_get_clear_errors():
    w, _ = quantized(16, 64, "int4", "cpu")
    x = torch.ones(2, 64)
    with pytest.raises(ValueError, match="x is on meta"):
        cuqmv.linear(x.to("meta"), w)
    with pytest.raises(TypeError, match="sparse_coo"):
        cuqmv.linear(x.to_sparse(), w)
    with pytest.raises(TypeError, match="x cannot be read"):
        cuqmv.linear(x.to(torch.float8_e4m3fn), w)
    with pytest.raises(TypeError, match="cannot be written"):
        cuqmv.linear(x, w, out=torch._neg_view(torch.ones(2, 16)))
    assert cuqmv.take(w, torch.tensor([1]), dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_work_and_memory_are_torchs(gpu, dtype):
    w, dense = quantized(256, 512, "q4_k", gpu)
    values = to_torch(gaussian((4, 512), dtype), gpu)
    x, stream = torch.zeros_like(values), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        cuqmv.linear(x, w)
        x.copy_(-values)
        torch.cuda._sleep(200_000_000)
        x.copy_(values)
        before = torch.cuda.memory_allocated()
        y = cuqmv.linear(x, w)
        assert torch.cuda.memory_allocated() == before + y.nbytes
        assert not stream.query()
        check_tensor(y, values, dense)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("tokens", [1, 40, 1500])
def test_graphs(gpu, dtype, tokens):
    w, dense = quantized(512, 512, "q4_k", gpu)
    x, graph = to_torch(gaussian((tokens, 512), dtype), gpu), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # JAX may be loaded.
        first = cuqmv.linear(x, w)
        second = cuqmv.linear(first, w)
    cuqmv.linear(to_torch(gaussian((4096, 512), dtype), gpu), w)
    for seed in 1, 2:
        x.copy_(to_torch(gaussian(x.shape, dtype, seed), gpu))
        graph.replay()
        check_tensor(first, x, dense)
        check_tensor(second, first, dense)


def test_a_chain_of_eager_calls_and_torchs_kernels(gpu):
    codes = 8 + np.roll(np.eye(1024, dtype=np.uint8), 1, axis=0)
    w = cuqmv.pack(codes, np.ones((1024, 8))).to(gpu)
    x = start = to_torch(np.random.default_rng(0).integers(-99, 99, (2, 1024)).astype(FLOAT16), gpu)
    for _ in range(100):
        x = cuqmv.linear(cuqmv.linear(x, w), w) + 1
    assert x.equal(start.roll(200, 1) + 100)


def small_model(device):
    torch_on(device).manual_seed(0)
    shared = nn.Linear(64, 64, bias=False)
    layers = nn.Linear(32, 64), nn.GELU(), shared, nn.Sequential(shared, nn.Linear(64, 5))
    return nn.Sequential(*layers).to(device.name)


@torch.no_grad()
def test_quantize_swaps_every_linear_layer(library):
    model = small_model(library)
    x, reference = to_torch(gaussian((9, 32)), library), copy.deepcopy(model)
    assert quantize_(model, "q4_0", skip=["3.1"]) is model
    assert [type(model[0]), type(model[3][1])] == [Linear, nn.Linear]
    assert model[2] is model[3][0]
    for i in 0, 2:
        reference[i].weight.copy_(torch.from_dlpack(cuqmv.dequantize(model[i].weight)))
    assert_snr(model(x), reference(x), 80)


def test_a_layer_that_does_not_fit_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(256, 40), nn.Linear(40, 8))
    with pytest.raises(ValueError, match="layer '1': K is 40"):
        quantize_(model, "q4_k")
    with pytest.raises(ValueError, match="skip names 'head'"):
        quantize_(model, "int4", skip=["head"])
    assert [type(layer) for layer in model] == [nn.Linear] * 2


@torch.no_grad()
def test_torchs_own_encoder():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    x = torch.tensor(gaussian((2, 5, 32)))
    expected = model(x)
    assert_snr(quantize_(model, "int8")(x), expected, 40)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.filterwarnings("ignore")
def test_compile(library, mode):
    model = quantize_(small_model(library), "int4")
    options = {"backend": "aot_eager"} if library.name == "cpu" else {"mode": mode}
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, **options)
    for seed, tokens in enumerate([3, 3, 3, 40]):
        x = to_torch(gaussian((tokens, 32), seed=seed), library)
        assert_snr(compiled(x), model(x), 80)
    with pytest.raises(Exception, match="requires a gradient"):
        compiled(x.requires_grad_())


def test_one_compiled_graph_serves_all_layers_of_a_shape():
    graphs, x = [], torch.tensor(gaussian((2, 64)))
    torch.compiler.reset()
    call = torch.compile(lambda m: m(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for seed in range(3):
        w, dense = quantized(8, 64, "int4", "cpu", seed)
        check_tensor(call(copy.deepcopy(Linear(w))), x, dense)
    assert len(graphs) == 1


def test_modules_move_reload_and_let_go(library):
    (w, dense), (other, _) = (quantized(8, 64, "int4", "cpu", seed) for seed in (1, 2))
    bias, x = gaussian(8, BFLOAT16), gaussian((2, 64), FLOAT16)
    module = Linear(other, np.zeros(8, FLOAT32)).to(library.name).half()
    module.load_state_dict(Linear(w, bias).state_dict())
    assert module.weight.device == library.name
    check(on_host(module(to_torch(x, library)), "y"), x, dense, bias)
    with pytest.raises(RuntimeError, match="must be a QuantizedWeight of shape"):
        module.load_state_dict(nn.Linear(64, 8).state_dict())

    watched = weakref.ref(module.weight)
    del module, w
    gc.collect()
    assert watched() is None
