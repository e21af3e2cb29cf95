"""Timing by graph replay, and the memory bandwidth that sets the floor."""

import statistics
import time
from contextlib import contextmanager

import cupy as cp

from benchmarks.modes import MODES
from cuqmv._runtime.lookup import find_gpu

ROTATED_BYTES = 400e6  # Eight times the H100's L2.
REPLAYS = 11
ENOUGH_MILLISECONDS = 30

READ_KERNEL = """
extern "C" __global__ void read(const uint4* data, unsigned* sink) {
  unsigned seen = 0;
  for (int i = 0; i < 8; ++i) {
    const uint4 v = __ldcs(data + (blockIdx.x * 8ll + i) * blockDim.x + threadIdx.x);
    seen ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (seen == 0x12345678) *sink = seen;
}
"""


def count_copies(nbytes: int) -> int:
    return max(8, int(ROTATED_BYTES // nbytes) + 1)


def rest(tokens: int) -> None:
    """Large products throttle the card, and would slow whatever is timed next."""
    if tokens >= 1024:
        time.sleep(0.4)


def time_replays(replay, stream) -> float:
    """The median microseconds of `replay`, each time queued behind an untimed one."""
    times = []
    for _ in range(REPLAYS):
        start, stop = cp.cuda.Event(), cp.cuda.Event()
        replay()
        start.record(stream)
        replay()
        stop.record(stream)
        stop.synchronize()
        times.append(cp.cuda.get_elapsed_time(start, stop))
        if len(times) >= 3 and sum(times) > ENOUGH_MILLISECONDS:
            break
    return 1e3 * statistics.median(times)


def time_calls(call, operands, before_replay=lambda: None) -> float:
    """Microseconds for each call, in a graph that makes one for each operand."""
    call(operands[0])  # Compiles.
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for operand in operands:
            call(operand)
        graph = stream.end_capture()
        before_replay()
        return time_replays(lambda: graph.launch(stream), stream) / len(operands)


def read_bandwidth() -> float:
    """Bytes per microsecond."""
    data, sink = cp.random.randint(0, 2**32, 1 << 30, dtype=cp.uint32), cp.empty(1, cp.uint32)
    kernel, threads = cp.RawKernel(READ_KERNEL, "read"), 256
    blocks = data.nbytes // (16 * 8 * threads)
    return data.nbytes / time_calls(lambda d: kernel((blocks,), (threads,), (d, sink)), [data])


@contextmanager
def pretending(**changes):
    """Plan with other facts."""
    gpu = find_gpu()
    facts = gpu.facts
    gpu.facts = facts._replace(**changes)
    try:
        yield
    finally:
        gpu.facts = facts


def in_mode(name):
    return pretending(**MODES[name])
