"""TMA must not refill a pipeline stage under a consumer's last loads.

Neither the emulator nor racecheck sees that race, and a card loses it once in thousands of calls.
With shared memory jammed, it loses it in every call.
"""

import pytest

from cuqmv._runtime import jit
from cuqmv._runtime.imitation import imitate
from tests.conftest import GPUS
from tests.support import BFLOAT16, gaussian, multiply, quantized

RELEASE = "ptx::arrive(empty());"
# All lanes of each of these loads hit one bank.
JAM = (
    32
    * """asm volatile("{ .reg .b32 t; ld.volatile.shared.b32 t, [%0]; }"
                           :: "r"(ptx::shared_start() + threadIdx.x % 32 * 128));"""
)


@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
def test_slow_loads_change_no_bit(gpu, monkeypatch):
    if not gpu.facts.is_hopper_or_later:
        pytest.skip("this card has no TMA")
    read, facts = jit.read, imitate(gpu.facts, "sm_120")
    assert RELEASE in read("gemm/gemm.cuh")
    monkeypatch.setattr(jit, "read", lambda header: read(header).replace(RELEASE, RELEASE + JAM))
    # Kernels are kept by their capability, so no other test gets these.
    monkeypatch.setattr(gpu, "facts", facts._replace(capability=121))
    w = quantized(250, 2304, "q5_0", gpu)[0][list(range(250)) * 32]
    x = gaussian((1000, 2304), BFLOAT16)
    assert len({multiply(x, w).tobytes() for _ in range(10)}) == 1
