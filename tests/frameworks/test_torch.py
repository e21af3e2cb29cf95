"""PyTorch's gradients, views, streams and graphs."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._interop.caller import on_host
from tests.support import BFLOAT16, check, gaussian, keep_busy, quantized
from tests.support.frameworks import to_torch, torch_on

torch = pytest.importorskip("torch")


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


def test_cupys_arrays_are_ordered_and_kept_in_a_call_on_torchs_stream(gpu):
    w = cuqmv.pack(np.full((512, 512), 8), np.ones((512, 4))).to(gpu)  # All zeros: y is the bias.
    x, cupy = to_torch(gaussian((4, 512), FLOAT16), gpu), gpu.xp
    out, bias = cupy.zeros((4, 512), FLOAT16), cupy.zeros(512, FLOAT16)
    cuqmv.linear(x, w, bias=bias), cupy.full(512, 0, FLOAT16), keep_busy(gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        ys = [cuqmv.linear(x, w, bias=cupy.full(512, i, FLOAT16)) for i in (1, 2, 3)]
        torch.cuda.synchronize()
        assert [float(y[0, 0]) for y in ys] == [1, 2, 3]
        for value in 4, 5:  # The second call is replayed.
            keep_busy(gpu)
            bias.fill(value)
            cuqmv.linear(x, w, bias=bias, out=out)
            assert (out.get() == value).all()
            torch.cuda._sleep(100_000_000)
            bias.fill(-value)
            cuqmv.linear(x, w, bias=bias, out=out)
            bias.fill(0)
            assert (out.get() == -value).all()


def test_a_call_leaves_cupys_current_stream(gpu):
    w, x = quantized(16, 64, "int4", gpu)[0], to_torch(gaussian((2, 64)), gpu)
    stream = gpu.xp.cuda.Stream(non_blocking=True).use()
    try:
        for operation in lambda: cuqmv.linear(x, w), lambda: cuqmv.quantize(x, "int4"):
            operation()
            assert gpu.xp.cuda.get_current_stream() == stream
    finally:
        gpu.xp.cuda.Stream.null.use()


@pytest.mark.filterwarnings("ignore")
def test_a_function_inside_a_compiled_one_runs_eagerly(library):
    w, dense = quantized(16, 64, "int4", library)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: cuqmv.linear(-x, w), backend="aot_eager")
    for seed in range(3):
        x = to_torch(gaussian((2, 64), FLOAT16, seed), library)
        check_tensor(compiled(x), -x, dense)


@pytest.mark.filterwarnings("ignore")
def test_compiling_changes_no_bit_of_an_operation(library):
    w = quantized(64, 64, "int4", library)[0]
    both, experts = cuqmv.fuse(w, w), cuqmv.quantize(gaussian((2, 16, 64)), "int4").to(library.name)

    def layer(ids):
        x = cuqmv.glu(cuqmv.linear(cuqmv.take(w, ids[0]), w), both)
        return cuqmv.gather_linear(x, experts, ids)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="eager")
    ids = to_torch(np.array([[0, 1], [1, 0]]), library)
    for _ in range(3):
        assert torch.equal(compiled(ids), layer(ids))


def test_devices_may_be_torchs(library):
    w = quantized(16, 64, "int4", torch_on(library).device(library.name))[0]
    assert w.device == library.name
    with pytest.raises(ValueError, match="meta"):
        w.to(torch.device("meta"))
