"""The plain layout, which importers produce and the NumPy path reads."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cuqmv._arrays import Array, Shape, named_dtype, namespace, row_slices
from cuqmv._formats.act_order import Order
from cuqmv._formats.bitstream import from_stream, in_blocks, to_stream
from cuqmv._formats.fields import NO_OFFSET, WHOLE_ROW, Floats, from_e4m3
from cuqmv._formats.format import LARGEST_E4M3, Format


@dataclass(frozen=True, eq=False)
class Plain:
    """For each plane of the format, a contiguous uint8 array that holds a stream for each row."""

    format: Format
    shape: Shape  # (N, K), or (E, N, K) with the rows of all experts one after another.
    streams: Mapping[str, Array]
    order: Order | None = None  # With an order, `shape` counts the stored columns.

    @classmethod
    def build(
        cls,
        format: Format,
        shape: Shape,
        xp: Any,
        values: Callable[[slice], Mapping[str, Array]],
        map_slices: Callable[..., Iterable[Any]] = map,
    ) -> "Plain":
        """Collect `values(rows)`, which gives each plane's values for some rows.

        `map_slices` makes those calls, and may be a thread pool's `map`.
        """
        rows, k = math.prod(shape[:-1]), shape[-1]
        streams = {p.name: xp.empty((rows, p.row_bytes(k)), np.uint8) for p in format.planes}
        slices = list(row_slices(rows, k, xp))
        for some, piece in zip(slices, map_slices(values, slices), strict=True):
            for plane in format.planes:
                streams[plane.name][some] = to_stream(piece[plane.name], plane.bits)
        return cls(format, shape, streams)

    @property
    def nbytes(self) -> int:
        return sum(stream.nbytes for stream in self.streams.values())

    def bound(self) -> float:
        """No finite weight is larger than this."""
        if self.format.is_float:
            floats, codes = Floats(named_dtype(self.format.name)), self.streams["codes"]
            slices = row_slices(len(codes), self.shape[-1], namespace(codes))
            return max(floats.bound({"codes": codes[some]}, "codes") for some in slices)
        scale, zero, offset = (f.bound(self.streams, n) for n, f in self.format.fields.items())
        if self.format.is_fp8:
            return scale * LARGEST_E4M3
        if table := self.format.table:
            return scale * max(abs(entry - zero) for entry in table.entries)
        return scale * ((1 << self.format.bits) + zero) + offset

    def converted(self, convert: Callable[[Array], Array]) -> "Plain":
        streams = {name: convert(stream) for name, stream in self.streams.items()}
        return replace(self, streams=streams)

    def expert(self, index: int) -> "Plain":
        n = self.shape[1]
        streams = {name: s[index * n : (index + 1) * n] for name, s in self.streams.items()}
        return Plain(self.format, self.shape[1:], streams)

    def select(self, indices: Array) -> "Plain":
        """Picks rows or experts along the first axis. `indices` is on the streams' device."""
        streams = {
            name: stream.reshape(self.shape[0], -1)[indices].reshape(-1, stream.shape[1])
            for name, stream in self.streams.items()
        }
        return replace(self, shape=(len(indices), *self.shape[1:]), streams=streams)

    def write_dense(self, dense: Array, ids: Array | None = None) -> None:
        """Fills a contiguous NumPy array with all rows, or with those that `ids` names."""
        k = dense.shape[-1]
        flat, chosen = dense.reshape(-1, k), None if ids is None else ids.ravel()
        for rows in row_slices(len(flat), k, np):
            flat[rows] = self.dense_rows(rows if chosen is None else chosen[rows])

    def dense_rows(self, rows: slice | Array) -> Array:
        """Dequantizes these rows to float32."""
        format, k = self.format, self.shape[-1]
        streams = {name: stream[rows] for name, stream in self.streams.items()}
        if format.is_float:
            return Floats(named_dtype(format.name)).decode(streams, "codes", 1, k)
        scales, zeros, offsets = (
            field.decode(streams, name, format.group_size, k)[..., None]
            for name, field in format.fields.items()
        )
        codes = from_stream(streams["codes"], format.bits, k)
        if format.is_fp8:
            codes = from_e4m3(codes)
        elif format.table:
            codes = np.array(format.table.entries, np.float32)[codes]
        dense = in_blocks(codes, k if format.group_size == WHOLE_ROW else format.group_size) - zeros
        dense *= scales
        if format.offsets != NO_OFFSET:
            dense += offsets
        return dense.reshape(len(codes), -1)[:, self.order.positions if self.order else slice(k)]
