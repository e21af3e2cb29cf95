"""Look-ups by id: experts, and rows of an embedding table."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._backends.operations.product import Product
from cuqmv._formats.format import FORMATS
from cuqmv._interop.caller import Caller
from cuqmv._ops.running import run_views
from cuqmv._weights.handle import handle
from cuqmv.testing import assert_snr
from tests.support import BFLOAT16, DTYPES, check, each_plan, gaussian, quantized, strided
from tests.support.experts import BATCHES, force_batches

OUT_OF_RANGE = [-1, 37, 2**32, -(2**63)]


def make_experts(device, k=264, count=37):
    w = cuqmv.quantize(gaussian((count, 21, k), scale=0.05), "int4")
    return w.to(device), cuqmv.dequantize(w)


def check_routed(y, x, dense, ids):
    y, x = to_numpy(y), np.broadcast_to(x[:, None] if x.ndim == 2 else x, (*ids.shape, x.shape[-1]))
    assert y.shape == (*ids.shape, dense.shape[1])
    for expert in np.unique(ids):
        chosen = ids == expert
        if 0 <= expert < len(dense):
            check(y[chosen], x[chosen], dense[expert])
        else:
            assert np.isnan(y[chosen].astype(FLOAT32)).all()


@pytest.fixture(params=list(BATCHES)[1:4])
def grouping(request, monkeypatch):
    name = "device" if "device" in request.fixturenames else "kernels"
    force_batches(request.getfixturevalue(name), monkeypatch, request.param)
    return request.param


@pytest.mark.take_turns(among=3)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize("routing", ["random", "repeated", "all equal"])
def test_gather_linear(device, grouping, dtype, own_rows, routing):
    w, dense = make_experts(device)
    most = {"random": 37, "repeated": 3, "all equal": 1}[routing]
    ids = 36 - np.random.default_rng(0).integers(
        0, most, (3, 25), np.int32 if own_rows else np.int64
    )
    x = gaussian((25, 3, 264) if own_rows else (25, 264), dtype)
    check_routed(cuqmv.gather_linear(device.upload(x), w, device.upload(ids).T), x, dense, ids.T)


def test_gather_linear_with_every_plan(kernels, grouping):
    w, dense = make_experts(kernels, 1030, 3)
    ids = np.random.default_rng(0).integers(0, 4, (2 if grouping == "ungrouped" else 20, 2))
    x = gaussian((len(ids), 1030), BFLOAT16)
    for plan in each_plan(w, x, ids=ids):
        assert ("Gemm" in plan.launch.kernel.name) == (grouping == "batches of 32")
        check_routed(cuqmv.gather_linear(kernels.upload(x), w, kernels.upload(ids)), x, dense, ids)


@pytest.mark.parametrize("store", ["gated", "gated apart", "with addends"])
def test_routing_and_store_are_independent(device, grouping, store):
    """No public function makes these calls, but each layer below can."""
    gate, gate_dense = make_experts(device, count=3)
    up = cuqmv.quantize(gaussian(gate.shape, seed=5), "int5" if "apart" in store else "int4")
    ids, x = np.random.default_rng(0).integers(0, 3, (20, 2)), gaussian((20, 264), FLOAT16)
    bias, residual, y = gaussian(21), gaussian((20, 2, 21)), device.empty((20, 2, 21), FLOAT16)
    sums, ups = (
        np.einsum("tk,tjnk->tjn", x.astype(float), d[ids])
        for d in (gate_dense, cuqmv.dequantize(up))
    )
    call = Product(
        weights=(handle(gate).stored,),
        x=x,
        results=(y,),
        biases=(bias,),
        residual=residual,
        ids=ids,
    )
    expected = sums + bias + residual
    if "gated" in store:
        call = Product(
            weights=(handle(gate).stored, handle(up.to(device)).stored),
            x=x,
            results=(y,),
            ids=ids,
            activation="relu",
            is_gated=True,
        )
        expected = np.maximum(sums, 0) * ups
    with Caller(y, "y", device) as caller:
        run_views(call.with_inputs(lambda array, _: device.upload(array)), caller)
    assert_snr(y, expected, 60)


def test_blocks_beyond_the_last_token_write_nothing(kernels):
    """Three tokens leave SMs over. Every array goes on past its end, so a stray write shows."""
    w, dense = make_experts(kernels)
    ids, x = np.arange(200).reshape(-1, 1) % 37, gaussian((200, 264))
    out = kernels.upload(np.zeros((200, 1, 21), x.dtype))
    spare = 0
    for plan in each_plan(w, x[:3], ids=ids[:3]):
        cuqmv.gather_linear(kernels.upload(x)[:3], w, kernels.upload(ids)[:3], out=out[:3])
        check_routed(out[:3], x[:3], dense, ids[:3])
        assert not to_numpy(out)[3:].any()
        spare += plan.launch.blocks - plan.blocks
    assert (spare > 0) == kernels.facts.uses_pdl


def test_many_tokens_are_grouped_and_give_the_same_bits(kernels):
    w, dense = make_experts(kernels, 64)
    ids, x = np.random.default_rng(0).integers(0, 37, (600, 2)), gaussian((600, 64))
    out = kernels.empty((2, 600, 21), FLOAT32).swapaxes(0, 1)
    assert cuqmv.gather_linear(kernels.upload(x), w, kernels.upload(ids), out=out) is out
    check_routed(out, x, dense, ids)
    reversed = cuqmv.gather_linear(kernels.upload(x)[::-1], w, kernels.upload(ids)[::-1])
    np.testing.assert_array_equal(to_numpy(reversed)[::-1], to_numpy(out))


@pytest.mark.parametrize("shape", [(0, 2), (3, 0)])
def test_no_ids(device, shape):
    w, _ = make_experts(device)
    x, ids = device.upload(gaussian((shape[0], 264))), device.upload(np.zeros(shape, np.int32))
    assert cuqmv.gather_linear(x, w, ids).shape == (*shape, 21)
    assert cuqmv.take(w[0], ids).shape == (*shape, 264)


def test_ids_out_of_range_give_nan_on_a_gpu(kernels, grouping):
    w, dense = make_experts(kernels)
    ids, x = np.array([[*OUT_OF_RANGE, 0, 20]] * 4), gaussian((4, 264), FLOAT16)
    check_routed(cuqmv.gather_linear(kernels.upload(x), w, kernels.upload(ids)), x, dense, ids)
    rows = to_numpy(cuqmv.take(w[5], kernels.upload(ids[0])))
    assert np.isnan(rows[:4]).all()
    np.testing.assert_array_equal(rows[4:], dense[5, [0, 20]])


@pytest.mark.parametrize("id", OUT_OF_RANGE)
def test_ids_out_of_range_raise_on_the_cpu(id):
    w, _ = make_experts("cpu")
    with pytest.raises(ValueError, match=f"ids holds {id}; with 37 experts"):
        cuqmv.gather_linear(gaussian((1, 264)), w, np.array([[0, id]]))
    with pytest.raises(IndexError, match=f"ids holds {id}; with 21 rows"):
        cuqmv.take(w[0], np.array([id]))


@pytest.mark.parametrize("format", FORMATS)
def test_take(device, format):
    w, dense = quantized(43, 512 if format.endswith(("_k", "_xs")) else 288, format, device)
    ids = np.random.default_rng(0).integers(0, 43, (4, 5, 3), np.int32)
    rows = cuqmv.take(w, device.upload(ids)[::-1, ::2].T, dtype=BFLOAT16)
    np.testing.assert_array_equal(to_numpy(rows), dense[ids[::-1, ::2].T].astype(BFLOAT16))
    np.testing.assert_array_equal(to_numpy(cuqmv.take(w, device.upload(np.array(42)))), dense[42])


@pytest.mark.parametrize("layout", ["contiguous", "fortran", "over the ids"])
def test_take_into_out(device, layout):
    w, dense = quantized(43, 64, "int4", device)
    ids, out = np.int32([[7, 42, 0], [1, 1, 30]]), device.upload(np.zeros((2, 3, 64), FLOAT16))
    own = device.upload(ids)
    if layout == "fortran":
        out = strided(np.zeros(out.shape, FLOAT16), layout, device)[0]
    elif layout == "over the ids":
        (own := out.view(np.int32)[0, 0, :6].reshape(2, 3))[...] = device.upload(ids)
    assert cuqmv.take(w, own, out=out) is out
    np.testing.assert_array_equal(to_numpy(out), dense[ids].astype(FLOAT16))
    with pytest.raises(TypeError, match="out is float16; it must have the result's dtype, float32"):
        cuqmv.take(w, device.upload(ids), dtype=FLOAT32, out=out)


@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_a_whole_layer_replays_from_a_graph(gpu, tokens):
    table, gate, up, v = (
        quantized(256, 256, f, gpu, i)[0] for i, f in enumerate(["q4_k"] * 3 + ["q6_k"])
    )
    experts, _ = make_experts(gpu, 256)
    ids = gpu.upload(np.zeros((tokens, 2), np.int32))

    def layer():
        x = cuqmv.take(table, ids[:, 0], dtype=FLOAT16)
        a, b = cuqmv.linear(x, cuqmv.fuse(gate, v))
        h, mixed = cuqmv.glu(a, cuqmv.fuse(gate, up)), cuqmv.glu(b, cuqmv.fuse(gate, v))
        cuqmv.linear(h, v, residual=mixed, out=mixed)
        return x, a, b, h, mixed, cuqmv.gather_linear(mixed, experts, ids)

    layer()
    gpu.synchronize()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        captured = layer()
        graph = stream.end_capture()
        ids.set(np.random.default_rng(0).integers(1, 37, ids.shape, np.int32))
        graph.launch(stream)
        for replayed, eager in zip(captured, layer(), strict=True):
            np.testing.assert_array_equal(replayed.get(), eager.get())
            assert np.isfinite(replayed.get()).all()
