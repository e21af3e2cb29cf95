"""A weight on a GPU, and its conversion between the plain and the tiled layout."""

import math
from dataclasses import dataclass, replace

import numpy as np

from cuqmv._arrays import FLOAT16, Array, DType, Shape, ceil_div
from cuqmv._backends.gpu.arguments import RepackArguments
from cuqmv._formats import tile_layout
from cuqmv._formats.act_order import Order
from cuqmv._formats.fields import TILE_K, WHOLE_ROW
from cuqmv._formats.format import Format
from cuqmv._formats.fp8 import tiled_format
from cuqmv._formats.plain import Plain
from cuqmv._formats.tile_layout import count_strips
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.jit import Kernel, Launch

TILE = Kernel("utility/repack.cuh", "tile")
UNTILE = Kernel("utility/repack.cuh", "untile")

ORDER_AT = 16  # The order's tables start at this byte of `Tiled.tables`, after the gains.


def gain_at(dtype: DType) -> int:
    """The byte offset in `Tiled.tables` of the gain for x of this type."""
    return 0 if dtype == FLOAT16 else 4


@dataclass(frozen=True, eq=False)
class Tiled:
    """A launch takes nothing from a weight but its format, its shape and these two addresses."""

    format: Format
    shape: Shape
    gpu: Gpu
    tiles: Array  # uint8. Its shape counts the strips, but it lies as in format/format.cuh.
    tables: Array  # One row of uint8: the gains, and then the tables of an order.
    order: Order | None = None

    @classmethod
    def from_plain(cls, plain: Plain, gpu: Gpu) -> "Tiled":
        """`plain` must be on `gpu`."""
        shape, order = plain.shape, plain.order
        with gpu.current():
            format = tiled_format(plain)
            values = _gains(plain).view(np.uint8)
            values = np.concatenate([values, order.tables(shape[-1])]) if order else values
            tiles = gpu.allocate_weight(
                (count_strips(shape), tile_layout.strip_bytes(format, shape[-1]))
            )
            tables = gpu.allocate_weight((1, len(values)))
            tables[0] = gpu.upload(values)
        tiled = cls(format, shape, gpu, tiles, tables, order)
        tiled._repack(TILE, plain)
        return tiled

    def to_plain(self) -> Plain:
        rows, k = math.prod(self.shape[:-1]), self.shape[-1]
        planes = self.format.planes
        streams = {p.name: self.gpu.empty((rows, p.row_bytes(k)), np.uint8) for p in planes}
        plain = Plain(self.format.by_row, self.shape, streams, self.order)
        self._repack(UNTILE, plain)
        return plain

    @property
    def k(self) -> int:
        return self.order.k if self.order else self.shape[-1]

    @property
    def nbytes(self) -> int:
        return int(self.tiles.nbytes + self.tables.nbytes - ORDER_AT)

    def expert(self, index: int) -> "Tiled":
        strips = count_strips(self.shape[1:])
        tiles = self.tiles[index * strips : (index + 1) * strips]
        return replace(self, shape=self.shape[1:], tiles=tiles)

    def _repack(self, kernel: Kernel, plain: Plain) -> None:
        gpu, (n, k), (strips, strip_bytes) = self.gpu, self.shape[-2:], self.tiles.shape
        tables, matrix_strips = [], count_strips((n, k))
        for plane, start, stride in tile_layout.regions(self.format, matrix_strips):
            stream = plain.streams[plane.name]
            k_tiles = 1 if plane.covers == WHOLE_ROW else ceil_div(k, TILE_K)
            words = tile_layout.plane_bytes(plane) // 4
            if kernel == TILE:
                table, threads = tile_layout.sources(plane), strips * k_tiles * words
            else:
                table, threads = tile_layout.positions(plane), stream.size
            tables.append(gpu.upload(table))
            arguments = RepackArguments(
                plain=gpu.address(stream),
                tiled=gpu.address(self.tiles) + start,
                table=gpu.address(tables[-1]),
                strips=strips,
                matrix_bytes=matrix_strips * strip_bytes,
                row_bytes=stream.shape[1],
                channels=n,
                k_tiles=k_tiles,
                tile_stride=stride,
                tile_words=words,
                span=tile_layout.values_in_tile(plane) * plane.bits,
            )
            gpu.launch(Launch.of_threads(kernel, threads), arguments)
        # The tiles must be complete now: products read them before their PDL wait, and on any
        # stream.
        gpu.synchronize()


def _gains(plain: Plain) -> Array:
    """What the GEMM multiplies weights by before it rounds them, so that they fit x's type."""
    if plain.format.name == "float16":  # Its weights fit either type as they are.
        return np.array([1, 1, 0, 0], np.float32)
    exponent = math.frexp(plain.bound())[1]  # Every weight is below 2 ** exponent in size.
    for_float16 = min(15 - exponent, 100)
    for_others = 0 if plain.format.is_float else max(min(exponent, 60), -60) - exponent
    return np.array([2.0**for_float16, 2.0**for_others, 0, 0], np.float32)
