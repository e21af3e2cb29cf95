"""Cutting a weight along one axis, without requantizing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div
from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._formats.act_order import Order
from cuqmv._formats.bitstream import from_bytes, from_stream
from cuqmv._formats.fields import WHOLE_ROW
from cuqmv._formats.format import GROUP_SIZES, Format, block_size
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import Device


def find_piece(
    shape: Shape, stored: Plain | Tiled, axis: int, rank: int, world_size: int
) -> tuple[int, slice]:
    """The axis counted from 0, and the rank's share of it."""
    for name, value in {"axis": axis, "rank": rank, "world_size": world_size}.items():
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise TypeError(f"{name} is {value!r}; it must be an integer")
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis is {axis}; a weight of shape {shape} has 0 to {len(shape) - 1}")
    if not 0 <= rank < world_size:
        raise ValueError(
            f"rank is {rank} and world_size {world_size}; rank must be 0 or more, and below it"
        )
    axis, length, block = int(axis) % len(shape), shape[axis], 1
    if axis == len(shape) - 1 and not stored.order:
        block = block_size(stored.format)
    elif axis == len(shape) - 1 and not stored.format.name.startswith("int"):
        raise ValueError(f"a {stored.format.name} weight with act-order cannot be cut along K")

    def works(count: int) -> bool:
        return count == 1 or length % (count * block) == 0

    if not works(world_size):
        rule = f"whole groups of {block} columns" if block > 1 else "equal shards"
        sizes = [str(count) for count in range(1, 1025) if works(count)]
        raise ValueError(
            f"world_size is {world_size}, which does not cut {'ENK'[axis - len(shape)]} = {length} "
            f"into {rule}; these sizes do: {', '.join(sizes[:16] + ['...'] * (len(sizes) > 16))}"
        )
    share = length // int(world_size)
    return axis, slice(int(rank) * share, (int(rank) + 1) * share)


def cut(plain: Plain, axis: int, piece: slice, device: Device) -> Plain:
    shape, size = plain.shape, piece.stop - piece.start
    if axis < len(shape) - 1:
        index = (slice(None),) * axis + (piece,)
        streams = {
            name: stream.reshape(*shape[:-1], -1)[index].copy().reshape(-1, stream.shape[1])
            for name, stream in plain.streams.items()
        }
        return replace(plain, shape=(*shape[:axis], size, *shape[axis + 1 :]), streams=streams)
    if plain.order:
        return _regroup(plain, plain.order.positions[piece].astype(np.int64), device)
    chosen = {
        p.name: slice(p.length(size))
        if p.covers == WHOLE_ROW or p.is_repeated
        else slice(piece.start // p.covers, p.length(piece.stop))
        for p in plain.format.planes
    }
    return _select(plain, plain.format, size, chosen, device)


def _regroup(plain: Plain, columns: Array, device: Device) -> Plain:
    """These stored columns have a few of every group. What each group keeps is padded to whole,
    smaller groups, which repeat its scale."""
    format, groups = plain.format, columns // plain.format.group_size
    counts: Any = np.bincount(groups)
    field_bits = sum(plane.bits for plane in format.planes[1:])
    size = min(
        (size for size in GROUP_SIZES if 0 < size <= format.group_size),
        key=lambda size: int(np.sum(ceil_div(counts, size))) * (size * format.bits + field_bits),
    )
    pieces: Any = ceil_div(counts, size)
    padding_before = np.cumsum(size * pieces - counts) - (size * pieces - counts)
    positions = np.argsort(np.argsort(columns)) + padding_before[groups]
    sources = np.zeros(size * pieces.sum(), np.int64)
    sources[positions] = columns

    old_groups = device.upload(np.arange(len(counts)).repeat(pieces))
    chosen = {plane.name: old_groups for plane in format.planes} | {"codes": device.upload(sources)}
    name = f"int{format.bits}"
    regrouped = _select(
        plain, replace(format, name=name, group_size=size), len(sources), chosen, device
    )
    return replace(regrouped, order=Order.of(positions))


def _select(
    plain: Plain, format: Format, k: int, chosen: Mapping[str, Array], device: Device
) -> Plain:
    """`chosen` indexes each plane's values in a row."""

    def values(rows: slice) -> dict[str, Array]:
        found = {}
        for plane in plain.format.planes:
            stream, count = plain.streams[plane.name][rows], plane.length(plain.shape[-1])
            if plane.bits > 8:
                found[plane.name] = from_bytes(stream, f"u{plane.bits // 8}")[:, chosen[plane.name]]
            else:
                found[plane.name] = from_stream(stream, plane.bits, count)[:, chosen[plane.name]]
        return found

    return Plain.build(format, (*plain.shape[:-1], k), device.xp, values)
