"""Making a matrix one more of a layer's experts, without requantizing or repacking."""

from dataclasses import replace
from typing import Any

import numpy as np

from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._interop.memory import making_room
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, wrap


def as_expert(w: QuantizedWeight) -> QuantizedWeight:
    """A matrix as a (1, N, K) weight, which shares its memory."""
    if (stored := handle(w).stored).order:
        raise ValueError("it has an act-order, which experts cannot have")
    return wrap(replace(stored, shape=(1, *w.shape)), handle(w).device)


def can_append(experts: QuantizedWeight, more: QuantizedWeight) -> bool:
    formats = handle(experts).stored.format, handle(more).stored.format
    return experts.shape[1:] == more.shape[1:] and formats[0] == formats[1]


@making_room
def append_expert(experts: QuantizedWeight, more: QuantizedWeight) -> QuantizedWeight:
    """An exact copy of both, of which `can_append` must hold."""
    first: Any = handle(experts).stored
    last: Any = handle(more).stored
    if isinstance(first, Tiled):
        arrays = _join_tiles(first, last)
    else:
        streams = {name: np.vstack([s, last.streams[name]]) for name, s in first.streams.items()}
        arrays = {"streams": streams}
    shape = experts.shape[0] + more.shape[0], *experts.shape[1:]
    return wrap(replace(first, shape=shape, **arrays), handle(experts).device)


def _join_tiles(first: Tiled, last: Tiled) -> dict[str, Any]:
    """Each expert has strips of its own."""
    gpu, (strips, strip_bytes) = first.gpu, first.tiles.shape
    with gpu.current():
        tiles = gpu.allocate_weight((strips + len(last.tiles), strip_bytes))
        tiles[:strips], tiles[strips:] = first.tiles, last.tiles
        # A gain falls as the bound on the weights grows, so the smaller one serves both.
        gains = np.minimum(*(gpu.download(w.tables).view(np.float32) for w in (first, last)))
        tables = gpu.allocate_weight(first.tables.shape)
        tables[...] = gpu.upload(gains.view(np.uint8))
    gpu.synchronize()  # Products read a weight before their PDL wait, and on any stream.
    return {"tiles": tiles, "tables": tables}
