"""Finding out whether cuqmv can use a GPU here, and timing work on it."""

import statistics
from collections.abc import Callable
from importlib import import_module

import numpy as np

import cuqmv


def current_gpu() -> str:
    """Its name, such as 'cuda:0', or a RuntimeError that says what is missing."""
    return cuqmv.pack(np.zeros((1, 1), np.uint8), np.ones((1, 1))).to("cuda").device


def time_in_graph(work: Callable[[], object], repeats: int) -> float:
    """The seconds that `work` takes in a CUDA graph that repeats it, which leaves out the host."""
    cuda = import_module("cupy").cuda
    cuda.Device().synchronize()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for _ in range(repeats):
            work()
        graph = stream.end_capture()
        marks = [cuda.Event() for _ in range(8)]
        for mark in marks:
            graph.launch(stream)
            mark.record(stream)
        stream.synchronize()
    milliseconds = statistics.median(map(cuda.get_elapsed_time, marks, marks[1:]))
    return float(milliseconds) / 1e3 / repeats
