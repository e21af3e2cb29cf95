"""Kernels that are not cuqmv's, to stand between its calls. They take CuPy's arrays or torch's."""

import ctypes
from functools import cache
from pathlib import Path

import cupy as cp
from cuda.bindings import driver

from benchmarks.modes import LAUNCHES
from cuqmv._runtime.driver import call, configure
from cuqmv._runtime.jit import Launch


@cache
def _module():
    source = Path(__file__).with_suffix(".cu").read_text()
    return cp.RawModule(code=source, options=("-std=c++17",))


def _launch(name, blocks, threads, way, stream, arrays, *numbers):
    is_early, signal = LAUNCHES[way]
    kernel = _module().get_function(name)
    kernel.preferred_shared_memory_carveout = 100  # An SM must be idle to change it.
    config = configure(Launch(None, blocks, threads, pdl=is_early))
    config.hStream = cp.cuda.get_current_stream().ptr if stream is None else stream
    addresses = [a.data.ptr if isinstance(a, cp.ndarray) else a.data_ptr() for a in arrays]
    types = (ctypes.c_void_p,) * len(arrays) + (ctypes.c_int,) * (len(numbers) + 1)
    arguments = (*addresses, *numbers, signal), types
    call(driver.cuLaunchKernelEx, config, driver.CUfunction(kernel.kernel.ptr), arguments, 0)


def rms_norm(x, y, way="as usual", stream=None):
    tokens, k = x.shape
    assert k % 8 == 0, k
    assert k <= 16384, k
    _launch("rms_norm", tokens, 512, way, stream, (x, y), k // 8)
    return y


def attention(q, keys, values, y, way):
    """Keys are (groups, 16, 256, 8), and values (groups, 256, 128)."""
    _launch("attention", q.size // 128, 256, way, None, (q, keys, values, y))
    return y


def exact_attention(q, keys, values):
    keys = keys.astype(float).transpose(0, 1, 3, 2).reshape(-1, 128, 256)
    weights = cp.exp(q.astype(float).reshape(-1, 4, 128) @ keys / 128**0.5)
    return (weights @ values.astype(float) / weights.sum(-1, keepdims=True)).reshape(q.shape)
