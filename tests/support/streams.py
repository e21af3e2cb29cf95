"""Streams and captures, for tests on a real GPU."""

import gc
from contextlib import contextmanager

EACH_ALLOCATOR = 48, 512  # Rows of q4_k with K = 1024: see cuqmv/_runtime/allocator.py.


def new_stream(gpu):
    gpu.synchronize()
    return gpu.xp.cuda.Stream(non_blocking=True)


@contextmanager
def strictly_captured(gpu):
    """The block's work goes into a graph, which then runs.

    This thread is refused all that the global mode would refuse it. JAX's threads are left alone.
    """
    gc.collect()  # Another library's garbage can spoil a capture as it is freed.
    with new_stream(gpu) as stream:
        stream.begin_capture(gpu.xp.cuda.runtime.streamCaptureModeThreadLocal)
        try:
            yield
        finally:
            graph = stream.end_capture()  # One that is left open would fail all later tests.
        graph.launch(stream)
        stream.synchronize()
