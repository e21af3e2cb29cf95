"""A weight on a GPU, and the kernels that take it there and back."""

import math
import struct
from dataclasses import dataclass

import numpy as np

from cuqmv._arrays import FLOAT16, Array, DType, Shape, ceil_div, number
from cuqmv._backends.gpu.staging import merged_axes, pack_walk
from cuqmv._formats import tile_layout as _layout
from cuqmv._formats.act_order import Order
from cuqmv._formats.format import STRIP_CHANNELS, TILE_K, WHOLE_ROW, Format
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.jit import Kernel

TILE = Kernel("utility/repack.cuh", "tile")
UNTILE = Kernel("utility/repack.cuh", "untile")

_TILING_ARGUMENTS = struct.Struct("3Q3q5i4x")
_DEQUANTIZE_ARGUMENTS = struct.Struct("3Qq4i")


def dequantize_kernel(format: Format, dtype: DType) -> Kernel:
    return Kernel("utility/dequantize.cuh", f"dequantize<{format.cuda}, {number(dtype)}>")


def count_strips(shape: Shape) -> int:
    """Each expert is padded to whole strips."""
    return math.prod(shape[:-2]) * ceil_div(shape[-2], STRIP_CHANNELS)


@dataclass(frozen=True, eq=False)
class Tiled:
    format: Format
    shape: Shape
    gpu: Gpu
    tiles: Array  # uint8, with a row's worth for each strip; see kernels_cu/format/format.cuh.
    exponent: int  # Every weight is below 2 ** exponent in size.
    order: Order | None = None
    order_tables: Array = None

    @classmethod
    def from_plain(cls, plain: Plain, gpu: Gpu) -> "Tiled":
        """`plain` must be on `gpu`."""
        format, shape = plain.format, plain.shape
        tiles = gpu.lasting((count_strips(shape), _layout.strip_bytes(format, shape[-1])))
        with gpu.current():
            tables = None
            if plain.order:
                values = plain.order.tables(shape[-1])
                tables = gpu.lasting((1, len(values)))
                tables[0] = gpu.upload(values)
            tiled = cls(
                format, shape, gpu, tiles, math.frexp(plain.bound())[1], plain.order, tables
            )
        tiled._permute(TILE, plain)
        return tiled

    def to_plain(self) -> Plain:
        rows, k = math.prod(self.shape[:-1]), self.shape[-1]
        planes = self.format.planes
        streams = {p.name: self.gpu.empty((rows, p.row_bytes(k)), np.uint8) for p in planes}
        plain = Plain(self.format, self.shape, streams, self.order)
        self._permute(UNTILE, plain)
        return plain

    @property
    def nbytes(self) -> int:
        return int(self.tiles.nbytes + (self.order_tables.nbytes if self.order else 0))

    def gain(self, dtype: DType) -> float:
        """What the GEMM multiplies weights by before it rounds them, so that they fit the type."""
        if dtype == FLOAT16:
            return 2.0 ** min(15 - self.exponent, 100)
        return 2.0 ** (max(min(self.exponent, 60), -60) - self.exponent)

    def expert(self, index: int) -> "Tiled":
        strips = count_strips(self.shape[1:])
        tiles = self.tiles[index * strips : (index + 1) * strips]
        return Tiled(self.format, self.shape[1:], self.gpu, tiles, self.exponent)

    def write_dense(self, dense: Array, ids: Array | None = None) -> None:
        """All rows, or those that `ids` names, into a contiguous array."""
        gpu, (n, k), dtype = self.gpu, self.shape[-2:], dense.dtype
        rows, id_bytes = dense.size // dense.shape[-1], 0 if ids is None else ids.itemsize
        if rows:
            walk = (
                pack_walk(0, [])
                if ids is None
                else pack_walk(gpu.address(ids), merged_axes(ids.shape, ids.strides))
            )
            sources = gpu.address(self.order_tables) + self.order.sources_at if self.order else 0
            addresses = gpu.address(self.tiles), sources, gpu.address(dense)
            gpu.launch_threads(
                dequantize_kernel(self.format, dtype),
                4 * rows * ceil_div(k, TILE_K),
                walk
                + _DEQUANTIZE_ARGUMENTS.pack(*addresses, rows, n, k, dense.shape[-1], id_bytes),
            )

    def _permute(self, kernel: Kernel, plain: Plain) -> None:
        gpu, (n, k), (strips, strip_bytes) = self.gpu, self.shape[-2:], self.tiles.shape
        tables, matrix_strips = [], count_strips((n, k))
        for plane, start, stride in _layout.regions(self.format, matrix_strips):
            stream = plain.streams[plane.name]
            columns = 1 if plane.covers == WHOLE_ROW else ceil_div(k, TILE_K)
            words = _layout.plane_bytes(plane) // 4
            span = _layout.values_in_tile(plane) * plane.bits
            if kernel == TILE:
                table, threads = _layout.sources(plane), strips * columns * words
            else:
                table, threads = _layout.places(plane), stream.size
            tables.append(gpu.upload(table))
            arguments = _TILING_ARGUMENTS.pack(
                *(gpu.address(stream), gpu.address(self.tiles) + start, gpu.address(tables[-1])),
                *(
                    strips,
                    matrix_strips * strip_bytes,
                    stream.shape[1],
                    n,
                    columns,
                    stride,
                    words,
                    span,
                ),
            )
            gpu.launch_threads(kernel, threads, arguments)
        # Products fetch tiles before they wait for earlier kernels, and from any stream.
        gpu.synchronize()
