"""Products between other libraries' kernels, however those are launched."""

from contextlib import contextmanager

import numpy as np
import pytest

import cuqmv
from benchmarks.modes import LAUNCHES
from tests.conftest import GPUS
from tests.support import BFLOAT16, keep_busy
from tests.support.frameworks import torch_on
from tests.support.streams import new_stream, strictly_captured

K, LINKS = 2048, 100


@contextmanager
def queued(gpu):
    """The block's work is held back, so that its kernels follow one another closely."""
    with new_stream(gpu) as stream:
        keep_busy(gpu)
        yield
        stream.synchronize()


def rotation(gpu):
    """It moves x on by one column, and doubles it."""
    codes = 8 + 2 * np.roll(np.eye(K, dtype=np.uint8), 1, axis=0)
    return cuqmv.pack(codes, np.ones((K, K // 128))).to(gpu)


def signs(tokens):
    """A norm brings any multiple of these back to exactly them."""
    return np.random.default_rng(0).choice([-1, 1], (tokens, K)).astype(BFLOAT16)


@pytest.mark.parametrize("running", [strictly_captured, queued])
@pytest.mark.parametrize("tokens", [1, 8, 40])
@pytest.mark.parametrize("way", LAUNCHES)
def test_a_chain_with_foreign_norms(gpu, way, tokens, running):
    """Both buffers are written again at once, so whatever reads or writes early leaves a trace."""
    from benchmarks.foreign import rms_norm

    if LAUNCHES[way][0] and int(gpu.xp.cuda.Device().compute_capability) < 90:
        pytest.skip("this card has no PDL")
    w, norm = rotation(gpu), cuqmv.RmsNorm(gpu.upload(np.ones(K, BFLOAT16)))
    a, b = gpu.upload(signs(tokens)), gpu.empty((tokens, K), BFLOAT16)

    def link():
        cuqmv.linear(a, w, out=b)
        rms_norm(b, a, way)
        cuqmv.linear(a, w, out=b)
        cuqmv.linear(b, w, norm=norm, out=a)
        rms_norm(a, b, way)
        rms_norm(b, a, way)

    link()
    with running(gpu):
        for _ in range(LINKS - 1):
            link()
    np.testing.assert_array_equal(a.get(), np.roll(signs(tokens), 3 * LINKS, axis=1))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_chain_in_a_torch_graph_with_copies_and_a_fork(gpu, tokens):
    torch, w = torch_on(gpu), rotation(gpu)
    start = torch.tensor(signs(tokens).astype("f4"), device="cuda").bfloat16()
    cuqmv.linear(start, w)
    x, graph, side = start, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(LINKS):
            x = cuqmv.linear(cuqmv.linear(x, w) / 4, w).clone()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                other = cuqmv.linear(x, w)
            x = cuqmv.linear(x, w)
            torch.cuda.current_stream().wait_stream(side)
            x = cuqmv.linear(x, w, residual=other.roll(1, 1) * 2) / 8
    graph.replay()
    assert x.equal(start.roll(4 * LINKS, 1))


@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
@pytest.mark.parametrize("way", LAUNCHES)
def test_after_a_foreign_kernel_a_matvec_cannot_pile_up(gpu, way):
    from cuda.bindings import driver

    from benchmarks.foreign import rms_norm
    from cuqmv._runtime.driver import attribute, call

    if not gpu.facts.uses_pdl:
        pytest.skip("this card has no PDL")
    w, a, b = rotation(gpu), gpu.upload(signs(1)), gpu.upload(signs(1))
    rms_norm(cuqmv.linear(a, w, out=b), a)
    with new_stream(gpu) as stream:
        stream.begin_capture()
        rms_norm(b, a, way)
        shared = []
        for x, y in (a, b), (b, a):
            cuqmv.linear(x, w, out=y)
            (node,) = driver.cuStreamGetCaptureInfo(stream.ptr)[4]
            shared.append(call(driver.cuGraphKernelNodeGetParams, node).sharedMemBytes)
        stream.end_capture()
    reserved = attribute(gpu.index, "RESERVED_SHARED_MEMORY_PER_BLOCK")
    of_an_sm = attribute(gpu.index, "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR")
    # What an imitated card lacks.
    of_an_sm -= attribute(gpu.index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - gpu.facts.shared_bytes
    first, second = (size + reserved for size in shared)
    assert first + second <= of_an_sm < 2 * first
