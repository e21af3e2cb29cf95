"""A GPU's memory and contexts, and devices that offer less than an H100."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._interop.caller import on_host
from cuqmv._weights.handle import handle
from tests.conftest import GPUS
from tests.support import BFLOAT16, check, gaussian, keep_busy, quantized
from tests.support.frameworks import Bare, to_torch, torch_on
from tests.support.models import check_logits, reference_logits, write_model
from tests.support.streams import EACH_ALLOCATOR, new_stream, strictly_captured

pytest.importorskip("cupy")
driver = pytest.importorskip("cuda.bindings.driver")

from cuqmv._runtime import cuda  # noqa: E402
from cuqmv._runtime.driver import call  # noqa: E402

ONCE = pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
REFUSED = driver.CUresult.CUDA_ERROR_NOT_SUPPORTED


@pytest.mark.parametrize("n", EACH_ALLOCATOR)
def test_a_weight_may_go_while_its_work_waits(gpu, n):
    w, dense = quantized(n, 1024, "q4_k", gpu)
    x, size = gpu.upload(gaussian((2, 1024), FLOAT16)), w.nbytes
    gpu.xp.full(1, 0xFF, np.uint8), cuqmv.linear(x, w)
    with new_stream(gpu) as stream:
        keep_busy(gpu)
        y = cuqmv.linear(x, w)
    del w
    assert stream.done
    _dirt = [gpu.xp.full(size, 0xFF, np.uint8) for _ in range(4)]
    quantized(n, 1024, "q4_k", gpu, seed=2)
    check(y, x, dense)


@pytest.mark.parametrize("size", [30_000, 750_000, 1_100_000, 2_359_296, 9_437_184, 33_030_144])
def test_weights_fill_their_pages(gpu, size):
    """Pages are counted by address, since other processes change how much memory is free."""
    page, kept = (
        2 << 20,
        [gpu.allocate_weight((1, size)) for _ in range((500 << 20) // max(size, 1 << 18))],
    )
    starts = map(gpu.address, kept)
    pages = {i for start in starts for i in range(start // page, (start + size - 1) // page + 1)}
    assert (len(pages) - 4) * page <= 1.03 * size * len(kept)


def test_running_out_of_memory_leaves_the_process_usable(gpu):
    w, dense = quantized(1 << 16, 32, "int4", gpu)
    x = gpu.upload(gaussian((1, 32), FLOAT16))
    wide, _ = quantized(1, 1 << 16, "int4", gpu)
    repeated = gpu.xp.broadcast_to(x[0, :1], (1 << 24, 1 << 16))
    for too_large in (
        lambda: cuqmv.linear(repeated[:, :32], w),  # Its result
        lambda: cuqmv.linear(repeated, wide),  # Its scratch memory
        lambda: gpu.allocate_weight((1 << 20, 1 << 21)),
    ):
        with pytest.raises(MemoryError):
            too_large()
        check(cuqmv.linear(x, w), x, dense)


@ONCE
@pytest.mark.parametrize("hoarder", ["cupy", "torch"])
@pytest.mark.parametrize("need", ["weight", "result", "repeated result", "scratch"])
def test_idle_caches_are_emptied_before_a_memory_error(gpu, monkeypatch, hoarder, need):
    """Other tests share the GPU, so it is only said to be full while that cache holds anything."""
    torch, cupy = torch_on(gpu), gpu.xp
    pool, (w, dense) = cupy.get_default_memory_pool(), quantized(64, 256, "q4_k", gpu)
    x = gpu.upload(gaussian((3, 256), FLOAT32 if need == "scratch" else FLOAT16))
    out = gpu.empty((3, 64), x.dtype) if need == "scratch" else None
    if need == "repeated result":
        cuqmv.linear(x, w)
    idle = pool.free_bytes if hoarder == "cupy" else torch.cuda.memory_reserved
    size = idle() + (256 << 20)
    cupy.empty(size, "u1") if hoarder == "cupy" else torch.empty(size // 4, device="cuda")
    full, refusals = idle() - (128 << 20), []

    def unless_full(allocate):
        def attempt(*arguments):
            if idle() > full:
                refusals.append(arguments)
                raise MemoryError
            return allocate(*arguments)

        return attempt

    if need == "weight":
        monkeypatch.setattr(gpu._weights, "allocate", unless_full(gpu._weights.allocate))
        w = w.to("cpu").to(gpu)
    with cupy.cuda.using_allocator(unless_full(pool.malloc)):
        y = cuqmv.linear(x, w, out=out)
    assert refusals
    check(y, x, dense)


@ONCE
def test_an_array_is_held_only_until_its_work_is_done(gpu):
    (w, _), memory = quantized(64, 256, "q4_k", gpu), gpu.upload(gaussian((2, 256), FLOAT16))
    owner = Bare(memory)
    x, watched = gpu.wrap(memory.data.ptr, (2, 256), FLOAT16, (512, 2), owner), weakref.ref(owner)
    cuqmv.linear(memory, w)
    keep_busy(gpu)
    cuqmv.linear(Bare(x), w)
    del x, owner
    is_held = watched() is not None
    assert is_held or gpu.xp.cuda.get_current_stream().done
    gpu.synchronize()
    deadline = time.monotonic() + 10
    while watched() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert watched() is None


def run_everything(gpu):
    """A pooled weight, the matvec, the GEMM and scratch memory."""
    w, dense = quantized(512, 1024, "q4_k", gpu)
    for tokens, dtype in (2, FLOAT16), (40, FLOAT16), (2, FLOAT32):
        x = gpu.upload(gaussian((tokens, 1024), dtype))
        check(cuqmv.linear(x, w), x, dense)
    return w, x


@contextmanager
def reopened(gpu, monkeypatch):
    """The same GPU, asked afresh what it offers."""
    with monkeypatch.context() as patch:
        patch.setitem(cuda.OPEN, gpu.index, cuda.CudaGpu(gpu.index))
        yield cuda.OPEN[gpu.index]


@ONCE
def test_a_device_with_no_memory_pools(gpu, monkeypatch):
    monkeypatch.setattr(driver, "cuMemPoolCreate", lambda _: (REFUSED, None))
    with reopened(gpu, monkeypatch) as bare:
        w, x = run_everything(bare)
        y = cuqmv.linear(x, w)
        with strictly_captured(bare):
            cuqmv.linear(x, w, out=y)


def wait_until_freed(reference):
    deadline = time.monotonic() + 30
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert reference() is None


@ONCE
def test_a_graphs_scratch_lives_as_long_as_the_graph(gpu):
    (w, dense), kept = quantized(64, 256, "q4_k", gpu), gpu._graph_memory._graphs
    xs = [gpu.upload(gaussian((3, 256), seed=seed)) for seed in range(2)]
    ys = [cuqmv.linear(x, w) for x in xs]
    gpu.synchronize()
    with gpu.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for x, y in zip(xs, ys, strict=True):
            cuqmv.linear(x, w, out=y)
        graph, own = stream.end_capture(), weakref.ref(kept[max(kept)])
        gpu.free_idle_memory()
        assert len(own().scratch) == 1
        ys[1].fill(0)
        graph.launch(stream)
        check(ys[1], xs[1], dense)
    del graph
    wait_until_freed(own)


@ONCE
@pytest.mark.parametrize("replays", [False, True])
def test_a_graph_keeps_its_results_and_weights(gpu, replays):
    a, b = (quantized(256, 256, "q4_k", gpu, seed)[0] for seed in (0, 1))
    x, tiles = gpu.upload(gaussian((3, 256), BFLOAT16)), weakref.ref(handle(a).stored.tiles)
    right = cuqmv.linear(cuqmv.linear(x, a), b).get()
    if not replays:
        handle(a).replays.clear()
    with new_stream(gpu) as stream:
        stream.begin_capture()
        y = cuqmv.linear(cuqmv.linear(x, a), b)
        graph = stream.end_capture()
        del a, b
        others = [gpu.xp.zeros(y.nbytes, np.uint8) for _ in range(8)]
        graph.launch(stream)
        assert y.get().tobytes() == right.tobytes()
        assert not any(other.get().any() for other in others)
    assert tiles() is not None
    del graph
    wait_until_freed(tiles)


@ONCE
def test_a_driver_of_cuda_12_0(gpu, monkeypatch, tmp_path):
    """Its graphs have no programmatic edges, and it lacks the functions that know of them."""

    def missing(*_):
        raise RuntimeError("the driver has no such function")

    for name in (
        "cuStreamGetCaptureInfo_v3",
        "cuStreamUpdateCaptureDependencies_v2",
        "cuGraphAddDependencies_v2",
    ):
        monkeypatch.setattr(driver, name, missing, raising=False)
    monkeypatch.setattr("cuqmv._runtime.graphs._has_edges", lambda: False)
    (w, dense), x = quantized(64, 256, "q4_k", gpu), gpu.upload(gaussian((3, 256)))
    with strictly_captured(gpu):
        y = cuqmv.linear(x, w)
    check(y, x, dense)
    check_logits(cuqmv.models.load(write_model(tmp_path), device=gpu), reference_logits(tmp_path))


@ONCE
def test_a_pool_that_is_full(gpu, monkeypatch):
    full = driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    monkeypatch.setattr(driver, "cuMemAllocFromPoolAsync", lambda *_: (full, None))
    run_everything(gpu)


@ONCE
def test_a_device_that_refuses_clusters(gpu, monkeypatch):
    monkeypatch.setattr(driver, "cuOccupancyMaxActiveClusters", lambda *_: (REFUSED, None))
    with reopened(gpu, monkeypatch) as bare:
        assert not any(bare.facts.clusters)
        run_everything(bare)


@ONCE
def test_a_driver_whose_free_does_not_wait(gpu, monkeypatch):
    assert gpu._weights._free_waits
    gc.collect()
    freed = []
    monkeypatch.setattr(driver, "cuMemFree", lambda block: (freed.append(block), (0,))[1])
    monkeypatch.setattr(cuda, "_PROBE_CYCLES", 1_000_000_000)  # Other tests share the GPU.
    with reopened(gpu, monkeypatch) as hasty:
        w, x = run_everything(hasty)
        with new_stream(hasty) as stream:
            keep_busy(hasty)
            cuqmv.linear(x, w)
        freed.clear()
        del w
        assert not freed
        hasty.free_idle_memory()
        assert (bool(freed), stream.done) == (True, True)


@ONCE
def test_dropping_a_weight_leaves_another_threads_capture_alone(gpu):
    (w, dense), x = quantized(64, 256, "q4_k", gpu), gpu.upload(gaussian((2, 256), FLOAT16))
    y, dropped = cuqmv.linear(x, w), [quantized(n, 1024, "q4_k", gpu) for n in EACH_ALLOCATOR]
    y.fill(0)
    with strictly_captured(gpu), ThreadPoolExecutor(1) as pool:
        cuqmv.linear(x, w, out=y)
        pool.submit(dropped.clear).result()
    check(y, x, dense)


@ONCE
def test_a_call_leaves_the_callers_context(gpu):
    (w, dense), values = quantized(64, 256, "q4_k", gpu), gaussian((2, 256))
    inputs = gpu.upload(values), to_torch(values, gpu)

    def work():
        parameters = [None] if driver.CUDA_VERSION >= 13000 else []
        own = call(driver.cuCtxCreate, *parameters, 0, gpu.index)
        try:
            results = [cuqmv.linear(x, w) for x in inputs * 2]
            results.append(cuqmv.linear(inputs[0], w.to("cpu").to("cuda").shard(0, 0, 1)))
            assert int(call(driver.cuCtxGetCurrent)) == int(own)
            return results
        finally:
            call(driver.cuCtxDestroy, own)

    with ThreadPoolExecutor(1) as pool:
        for y in pool.submit(work).result():
            check(on_host(y, "y"), values, dense)


@ONCE
def test_the_facts_come_from_the_device(gpu):
    assert 100 < gpu.facts.peak_bytes_per_ns < 20_000
    assert cuqmv.quantize(gaussian((1, 32)), "q4_0").to(gpu.xp.cuda.Device(0)).device == "cuda:0"
