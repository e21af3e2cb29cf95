"""NumPy arrays as other libraries' arrays. A test skips if the library cannot reach the device."""

import os
from contextlib import contextmanager

import numpy as np
import pytest

from cuqmv._backends.gpu.launcher import Launcher
from cuqmv._backends.operations.base import Operation
from cuqmv._interop import dlpack as _dlpack
from cuqmv._runtime.device import CPU
from tests.support import BFLOAT16


def _require(available, reason):
    assert available or not os.environ.get("CUQMV_TEST_NEEDS_GPU"), reason
    if not available:
        pytest.skip(reason)


def torch_on(device):
    torch = pytest.importorskip("torch")
    _require(device is CPU or torch.cuda.is_available(), "this PyTorch has no CUDA")
    return torch


def to_torch(array, device):
    torch = torch_on(device)
    if array.dtype == BFLOAT16:
        return torch.tensor(array.view(np.int16), device=device.name).view(torch.bfloat16)
    return torch.tensor(array, device=device.name)


def to_jax(array, device):
    jax = pytest.importorskip("jax")
    _require(device is CPU or jax.default_backend() == "gpu", "this JAX has no CUDA")
    return jax.device_put(array, jax.devices("cpu" if device is CPU else "gpu")[0])


@contextmanager
def counting_calls():
    """Gives a list that gets the record of each call that reaches a device."""
    calls, on_cpu, on_gpu = [], Operation.run_on_cpu, Launcher.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Operation, "run_on_cpu", lambda call: calls.append(call) or on_cpu(call))
        patch.setattr(Launcher, "run", lambda p, *a: calls.append(p._operation) or on_gpu(p, *a))
        yield calls


def compile_options(device, **options):
    """On a GPU, Inductor with CUDA graphs."""
    torch_on(device).compiler.reset()
    backend = {"backend": "aot_eager"} if device is CPU else {"mode": "reduce-overhead"}
    return {"fullgraph": True, **backend, **options}


class Bare:
    """A producer of an unknown library."""

    def __init__(self, array):
        offered = _dlpack.offer(array)
        self.__dlpack__, self.__dlpack_device__ = offered.__dlpack__, offered.__dlpack_device__
