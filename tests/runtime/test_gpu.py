"""What only a real GPU can show: streams, graphs, PDL and large sizes."""

import copy
import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._runtime import jit
from cuqmv._weights.handle import handle
from tests.conftest import GPUS, ROOT
from tests.support import (
    BFLOAT16,
    DTYPES,
    check,
    gaussian,
    keep_busy,
    multiply,
    pack_arguments,
    packed,
    quantized,
    strided,
)
from tests.support.streams import EACH_ALLOCATOR, new_stream, strictly_captured

SLOW_COPY = """
extern "C" __global__ void slow_copy(short* to, const short* from, int count) {
  for (long long start = clock64(); clock64() - start < 50000000;) {}
  for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}
"""


def same_bits(a, b):
    return a.get().tobytes() == b.get().tobytes()


def forget_kernels(gpu, monkeypatch):
    """Every kernel is compiled afresh, since no cache knows its text."""
    read, comment = jit.read, f"// {uuid.uuid4()}"
    monkeypatch.setattr(jit, "read", lambda header: read(header) + comment)
    monkeypatch.setattr(gpu, "_kernels", {})


@pytest.mark.parametrize("tokens", [1, 40])
def test_the_same_call_gives_the_same_bits(gpu, tokens):
    w, dense = quantized(512, 8192, "q4_k", gpu)
    x = gpu.upload(gaussian((tokens, 8192)))  # float32 shows the last bits of the sums.
    results = [cuqmv.linear(x, w) for _ in range(100)]
    check(results[0], x, dense)
    assert all(same_bits(y, results[0]) for y in results)


@pytest.mark.parametrize("layout", ["plain", "misaligned"])
def test_a_call_queues_behind_slow_work_and_does_not_wait(gpu, layout):
    w, dense = quantized(256, 512, "q4_k", gpu)
    values = gaussian((4, 512), FLOAT16)
    _, source = strided(values, layout, gpu)
    x, buffer = strided(np.zeros_like(values), layout, gpu)
    slow_copy = gpu.xp.RawKernel(SLOW_COPY, "slow_copy")
    with new_stream(gpu) as stream:
        y = cuqmv.linear(x, w)
        slow_copy((1,), (256,), (buffer, source, np.int32(source.size)))
        cuqmv.linear(x, w, out=y)
        assert not stream.done
        check(y, values, dense)


@pytest.mark.parametrize(("tokens", "calls"), [(3, 1000), (40, 300), (300, 100)])
def test_one_weight_on_several_streams(gpu, tokens, calls):
    """The streams are held back until all their work is queued, so that it really runs at once."""
    w, dense = quantized(512, 1024, "q4_k", gpu)
    inputs = [gpu.upload(gaussian((tokens, 1024), t, seed)) for seed, t in enumerate(DTYPES)]
    results = [gpu.empty((calls, tokens, 512), x.dtype) for x in inputs]
    for x in inputs:
        check(cuqmv.linear(x, w), x, dense)
    streams = [new_stream(gpu) for _ in inputs]
    for stream in streams:
        with stream:
            keep_busy(gpu)
    for i in range(calls):
        for x, y, stream in zip(inputs, results, streams, strict=True):
            with stream:
                cuqmv.linear(x, w, out=y[i])
    gpu.xp.cuda.Device().synchronize()
    for x, y in zip(inputs, results, strict=True):
        assert (y.get() == cuqmv.linear(x, w).get()).all()


def test_threads_share_a_kernel_with_different_shared_memory(gpu):
    cases = [quantized(n, k, "q5_1", gpu) for n, k in [(16, 32), (4096, 4096), (300, 800)]]
    together = threading.Barrier(len(cases))

    def work(w, dense):
        x = gpu.upload(gaussian((2, w.shape[1]), FLOAT16))
        with new_stream(gpu):
            together.wait(60)
            results = [cuqmv.linear(x, w) for _ in range(300)]
            check(results[0], x, dense)
            assert all(same_bits(y, results[0]) for y in results)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(work, *zip(*cases, strict=True)))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("tokens", [1, 40, 1500])
def test_a_graph_survives_other_work_and_sees_new_x(gpu, dtype, tokens):
    w, dense = quantized(1024, 512, "q4_k", gpu)
    x, y = gpu.upload(gaussian((tokens, 512), dtype)), gpu.empty((tokens, 1024), dtype)
    with new_stream(gpu) as stream:
        stream.begin_capture()
        cuqmv.linear(x, w, out=y)
        graph = stream.end_capture()
        cuqmv.linear(gpu.upload(gaussian((4096, 512), dtype)), w)
        bystanders = [gpu.xp.full(1 << size, 7, np.uint8) for size in range(8, 24)]
        for seed in 1, 2:
            values = gaussian(x.shape, dtype, seed)
            x.set(values)
            graph.launch(stream)
            check(y, values, dense)
        assert all((array.get() == 7).all() for array in bystanders)


@pytest.mark.parametrize("pdl", [True, False])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, FLOAT16), (5, FLOAT32), (40, FLOAT16)], ids=str)
def test_a_chain_of_dependent_calls(gpu, monkeypatch, pdl, tokens, dtype):
    """Each call rotates x by one column, so a call that reads or writes early leaves a trace."""
    monkeypatch.setattr(gpu, "facts", gpu.facts._replace(pdl=pdl))
    codes = 8 + np.roll(np.eye(1024, dtype=np.uint8), 1, axis=0)
    w = cuqmv.pack(codes, np.ones((1024, 8))).to(gpu)
    values = np.random.default_rng(0).integers(-100, 100, (tokens, 1024)).astype(dtype)
    buffers = [gpu.upload(values), gpu.empty(values.shape, dtype)]
    with new_stream(gpu) as stream:
        stream.begin_capture()
        for i in range(200):
            cuqmv.linear(buffers[i % 2], w, out=buffers[1 - i % 2])
        stream.end_capture().launch(stream)
        np.testing.assert_array_equal(buffers[0].get(), np.roll(values, 200, axis=1))


def test_first_calls_that_race_to_compile(gpu, monkeypatch):
    w, dense = quantized(64, 256, "q5_0", gpu)
    x, together = gpu.upload(gaussian((2, 256), FLOAT16)), threading.Barrier(8)
    forget_kernels(gpu, monkeypatch)

    def work(_):
        with gpu.xp.cuda.Stream():
            together.wait(60)
            check(cuqmv.linear(x, w), x, dense)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("tokens", [3, 50])
def test_a_capture_may_compile_and_drop_a_weight(gpu, monkeypatch, tokens):
    w, dense = quantized(64, 256, "int6", gpu)
    dropped = [quantized(n, 1024, "q4_k", gpu) for n in EACH_ALLOCATOR]
    x, y = gpu.upload(gaussian((tokens, 256))), gpu.empty((tokens, 64), FLOAT32)
    forget_kernels(gpu, monkeypatch)
    with strictly_captured(gpu):
        cuqmv.linear(x, w, out=y)
        del dropped
    check(y, x, dense)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("tokens", [3, 50])
def test_a_call_on_another_stream_leaves_a_capture_alone(gpu, dtype, tokens):
    w, dense = quantized(64, 256, "int6", gpu)
    x, other = gpu.upload(gaussian((tokens, 256), dtype)), new_stream(gpu)
    captured, eager = (gpu.empty((tokens, 64), dtype) for _ in range(2))
    with strictly_captured(gpu):
        cuqmv.linear(x, w, out=captured)
        with other:
            cuqmv.linear(x, w, out=eager)
    other.synchronize()
    check(captured, x, dense)
    check(eager, x, dense)


SECOND_PROCESS = """
import sys, cupy, numpy, cuqmv
create, sources = cupy.cuda.nvrtc.createProgram, []
cupy.cuda.nvrtc.createProgram = lambda text, *rest: sources.append(text) or create(text, *rest)
w = cuqmv.pack(numpy.full((32, 256), 9), numpy.ones((32, 2))).to("cuda")
for tokens in 2, 40:
    print(cuqmv.linear(cupy.asarray(numpy.ones((tokens, 256), "f2")), w).get().mean())
print(sum("__global__" in text for text in sources))
"""


@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
def test_a_second_process_compiles_nothing(gpu, tmp_path):
    environment, command = (
        os.environ | {"CUPY_CACHE_DIR": str(tmp_path)},
        [sys.executable, "-c", SECOND_PROCESS],
    )
    first, second = (
        subprocess.check_output(command, env=environment, cwd=ROOT, text=True).split() for _ in "ab"
    )
    assert first[:2] == second[:2] == ["256.0", "256.0"]
    assert int(first[2]) >= 3 > int(second[2]) == 0


def test_x_on_another_gpu(gpu, monkeypatch):
    w, _ = quantized(16, 64, "int4", gpu)
    x, other = gpu.upload(gaussian((1, 64))), copy.copy(gpu)
    other.index, other.name = 1, "cuda:1"  # So that one GPU is enough.
    monkeypatch.setattr(handle(w), "device", other)
    with pytest.raises(ValueError, match=r"x is on cuda:0 but the weight is on cuda:1.*w\.to"):
        cuqmv.linear(x, w)


def test_multiplying_straight_after_packing(gpu):
    x = gpu.upload(gaussian((1, 2048), FLOAT16))
    for seed in range(5):
        w = cuqmv.quantize(gpu.upload(gaussian((2048, 2048), seed=seed)), "q4_0")
        check(cuqmv.linear(x, w), x, cuqmv.dequantize(w).get())


def test_a_pool_full_of_nans(gpu):
    dirt = [gpu.xp.full(1 << size, 0xFF, np.uint8) for size in range(9, 22) for _ in range(4)]
    del dirt
    w, dense = packed(gpu, **pack_arguments(19, 70, 4, 64, "offset"))
    x = gaussian((3, 70), FLOAT16)
    check(cuqmv.linear(gpu.upload(x), w), x, dense)


@pytest.mark.parametrize(("tokens", "n"), [(2, 248320), (65536, 24), (70000, 300)])
def test_sizes_beyond_a_grid_axis(gpu, tokens, n):
    w, dense = quantized(n, 64, "int4", gpu)
    x = gaussian((tokens, 64), FLOAT16)
    check(multiply(x, w), x, dense)


@pytest.mark.parametrize("tokens", [3, 20])
def test_offsets_above_two_to_the_31_in_x_and_y(gpu, tokens):
    w, dense = quantized(40, 256, "int4", gpu)
    stride = (2**31 // (tokens - 2) // 8 + 1) * 8
    x, y = (gpu.empty((tokens, stride), FLOAT16)[:, :length] for length in (256, 40))
    x[...] = gpu.upload(gaussian((tokens, 256), FLOAT16))
    check(cuqmv.linear(x, w, out=y), x, dense)


def test_a_weight_of_more_than_two_to_the_31_bytes(gpu):
    arguments = pack_arguments(1001, 16384, 8, 128, "symmetric")
    _, dense = packed("cpu", **arguments)
    codes, scales = (gpu.xp.tile(gpu.upload(arguments[a]), (133, 1)) for a in ("codes", "scales"))
    w = cuqmv.pack(codes, scales, bits=8)
    assert w.shape[0] * w.shape[1] > 2**31
    last = cuqmv.dequantize(w, dtype=FLOAT16)[-1001:].get()
    np.testing.assert_array_equal(last, dense.astype(FLOAT16))
    for tokens in 2, 20:
        x = gaussian((tokens, 16384), FLOAT16)
        check(multiply(x, w)[:, -1001:], x, dense)


def test_mixing_devices_names_the_mend(gpu):
    w, _ = quantized(16, 64, "int4", gpu)
    x = gaussian((1, 64))
    with pytest.raises(ValueError, match=r"x is on cpu but the weight is on cuda:0.*cupy.asarray"):
        cuqmv.linear(x, w)
    with pytest.raises(ValueError, match=r"x is on cuda:0 .* w\.to\('cuda:0'\)"):
        cuqmv.linear(gpu.upload(x), w.to("cpu"))
    with pytest.raises(ValueError, match="'cuda:99'"):
        w.to("cuda:99")
