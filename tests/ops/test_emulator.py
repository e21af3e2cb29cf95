"""The emulator itself: its arithmetic, and the faults that it must report."""

import ctypes

import numpy as np
import pytest

from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._runtime.jit import Kernel, Launch
from tests.emulator import Emulator, runtime
from tests.support import BFLOAT16

KERNELS = """
struct Fault { int which; };
__global__ void faulty(Fault fault) {
  if (threadIdx.x == 0) ptx::init_barrier(0, 64);
  __syncthreads();
  if (fault.which == 1 && threadIdx.x == 40) return;
  ptx::arrive(0);
  ptx::wait_for_phase<0>(0, 0);
  if (fault.which == 2 && threadIdx.x == 40) return;
  __syncwarp();
  if (fault.which == 3) *ptx::pointer(1000) = 0;
  if (fault.which == 4) *ptx::pointer(0) = 0;
  if (fault.which == 5) ptx::arrive(8);
}
"""
FAILURES = ["deadlock", "deadlock", "past the end", "overwritten", "not initialized"]


@pytest.mark.parametrize(("which", "message"), list(enumerate(FAILURES, 1)))
def test_a_faulty_kernel_is_reported_and_the_next_one_runs(which, message):
    emulator = Emulator(lambda text: text + KERNELS)
    launch = Launch(Kernel("common/ptx.cuh", "faulty"), blocks=2, threads=64, shared_bytes=16)
    with pytest.raises(AssertionError, match=message):
        emulator.run(launch, bytes(ctypes.c_int(which)))
    emulator.run(launch, bytes(ctypes.c_int(0)))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_conversions_agree_with_numpy(dtype):
    """Every value is widened. Rounding is tried at every tie, and just to each side of it."""
    widen, narrow, is_bf16 = runtime().widen, runtime().narrow, dtype == BFLOAT16
    widen.restype, narrow.argtypes = ctypes.c_float, [ctypes.c_bool, ctypes.c_double]
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(FLOAT32)
        np.testing.assert_array_equal([widen(is_bf16, bits) for bits in range(1 << 16)], values)
        finite = values[np.isfinite(values) & ~np.signbit(values)].astype(float)
        ties = (finite + np.diff(finite, append=2 * finite[-1] - finite[-2]) / 2).astype(FLOAT32)
        tried = np.hstack([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf), -np.inf, 0])
        expected = tried.astype(FLOAT32).astype(dtype).view(np.uint16)
    np.testing.assert_array_equal([narrow(is_bf16, value) for value in tried.tolist()], expected)
