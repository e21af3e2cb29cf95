"""`cuqmv demo`. NumPy makes the inputs and the reference, so it needs no cuRAND or cuBLAS."""

import math
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import cuqmv
from cuqmv import QuantizedWeight
from cuqmv._cli import terminal
from cuqmv._cli.gpu import current_gpu, time_in_graph

_TOKENS = (1, 2, 3, 4)
_CHECKED_CHANNELS = 2048
_GRAPH_CALLS = 50


def run(file: str | None = None) -> None:
    console = terminal.console()
    try:
        device, cuda = current_gpu(), import_module("cupy").cuda
        card = cuda.runtime.getDeviceProperties(cuda.Device().id)["name"]
        where = f"Running on {device}, {card.decode()}."
        method = "Times are from a CUDA graph that repeats the call, so small weights stay in L2."
    except RuntimeError as error:
        device, where = "cpu", f"No GPU, so this runs the NumPy path: {error}."
        method = "The NumPy path is for checking results, and is not fast."
    weights = _random_weights() if file is None else _file_weights(file, console)

    numbers = (Column(title, justify="right", no_wrap=True) for title in ("M", "SNR dB", "time us"))
    table = Table(Column("weight", overflow="fold"), "format", "N x K", *numbers, box=box.SIMPLE)
    for name, w in weights:
        if not table.rows:
            console.print(where)
        labels = name, w.format, f"{w.shape[0]} x {w.shape[1]}"
        for tokens, snr, seconds in _measure(w, device):
            table.add_row(*labels, str(tokens), f"{snr:.1f}", f"{1e6 * seconds:.1f}")
            labels = "", "", ""
    console.print(table)
    console.print(f"x is bfloat16, and the SNR is against a float64 product. {method}")


def _random_weights() -> Iterator[tuple[str, QuantizedWeight]]:
    dense = np.random.default_rng(0).standard_normal((2048, 4096), np.float32) * 0.02
    for format in "q4_k", "q5_k", "q6_k", "int4":
        yield "random", cuqmv.quantize(dense, format)


def _file_weights(file: str, console: Console) -> Iterator[tuple[str, QuantizedWeight]]:
    """The largest weight of each format."""
    checkpoint = cuqmv.load(file, device="cpu")
    entries = checkpoint.tensors
    by_size = sorted(entries, key=lambda name: math.prod(entries[name].shape[-2:]))
    largest = {entries[name].format: name for name in by_size if entries[name].quantized}
    if not largest:
        types = ", ".join(sorted({entry.format for entry in entries.values()})) or "none"
        raise ValueError(f"{file!r} has no weight in a supported format; its types are: {types}")
    for _, name in sorted(largest.items()):
        w = checkpoint[name]
        label = terminal.plain(name, console)
        yield (f"{label}[0]", w[0]) if len(w.shape) == 3 else (label, w)


def _measure(w: QuantizedWeight, device: str) -> Iterator[tuple[int, float, float]]:
    """`w` is on the CPU."""
    import ml_dtypes  # It takes long to import, and the other commands may not need it.

    checked = np.arange(0, w.shape[0], max(w.shape[0] // _CHECKED_CHANNELS, 1) | 1)
    dense, w = cuqmv.take(w, checked).astype(np.float64), w.to(device)
    for tokens in _TOKENS:
        x = (
            np.random.default_rng(tokens)
            .standard_normal((tokens, w.shape[1]))
            .astype(ml_dtypes.bfloat16)
        )
        on_device = x if device == "cpu" else import_module("cupy").asarray(x)
        start = time.perf_counter()
        y: Any = cuqmv.linear(on_device, w)
        seconds = time.perf_counter() - start
        if device != "cpu":
            seconds = time_in_graph(partial(cuqmv.linear, on_device, w, out=y), _GRAPH_CALLS)
            y = y.get()
        yield tokens, cuqmv.testing.snr_db(y[:, checked], x.astype(np.float64) @ dense.T), seconds
