"""FP8 layers, which several tools store alike: E4M3 codes, and a scale for each block of them.

A block may be a whole matrix, or a whole row. This is also the importer of transformers' `fp8`.
"""

import math
from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div, named_dtype
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import FLOATS, Tensor
from cuqmv._checkpoints.experts import find_stacks
from cuqmv._checkpoints.files import UnsupportedError, quoted
from cuqmv._checkpoints.tools.layers import FOR_ACTIVATIONS, SCALES, Importer, Layer
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._formats.bitstream import as_bytes
from cuqmv._formats.fields import TILE_K, WHOLE_ROW
from cuqmv._formats.format import GROUP_SIZES, MXFP8, fp8
from cuqmv._formats.fp8 import check_codes
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU, Device

Block: TypeAlias = tuple[int, int]  # Its rows and columns.
_ALL = 1 << 30
BY_TENSOR, BY_CHANNEL, MX_BLOCK = (_ALL, _ALL), (1, _ALL), (1, MXFP8.group_size)

_SCALE_NAMES = "weight_scale", "weight_scale_inv", "scale", "qscale_weight"  # All multiply.
_EXPONENTS = "U8", "F8_E8M0"  # A byte e stands for 2 ** (e - 127).
# A stack of experts is a parameter, whose other tensors add these endings to its name.
_OF_STACKS = {"_scale_inv": "weight_scale_inv", "_weight_scale": "weight_scale"}
_OF_STACKS |= {f"_{name}": name for name in FOR_ACTIVATIONS}


def importer(settings: Settings, names: Collection[str]) -> Importer:
    """Files from vLLM's tools have the same `quant_method`, no block size and scales by tensor."""
    block = block_in(settings, "weight_block_size", (128, 128))

    def describe(layer: Layer, _: None) -> Entry:
        # With scales by tensor, a stack's gate and up have one each.
        shape = layer.tensors["weight"].shape if layer.has("weight") else ()
        halves = [(max(shape[1] // 2, 1), k) for k in (_ALL, block[1]) if len(shape) == 3]
        return describe_fp8(layer, [block, BY_TENSOR, BY_CHANNEL, MX_BLOCK, *halves])

    return Importer("weight_scale_inv", lambda layer: [None], describe, reads_fp8=True)


def block_in(settings: Settings, key: str, default: Block) -> Block:
    match settings.get(key, list, list(default)):
        case [int(rows), int(columns)] if 0 < rows <= _ALL and 0 < columns <= _ALL:
            return rows, columns
        case other:
            raise settings.file.error(f"{key} is {quoted(other)}; it must be two positive integers")


def stacks_as_layers(tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, str]]:
    """The layer and the suffix of each tensor that belongs to a stack of FP8 experts."""
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    is_transposed, found = find_stacks(shapes), {}
    for name, tensor in tensors.items():
        if tensor.is_fp8 and len(tensor.shape) == 3 and name.endswith("_proj"):
            found[name] = name, "weight.T" if is_transposed.get(name) else "weight"
            found |= {name + ending: (name, suffix) for ending, suffix in _OF_STACKS.items()}
    return found


def describe_fp8(layer: Layer, blocks: Collection[Block]) -> Entry:
    """With the first of these blocks that fits the shape of the scales."""
    is_transposed = layer.has("weight.T")
    codes = _take_codes(layer, "weight.T" if is_transposed else "weight")
    name = next(filter(layer.has, _SCALE_NAMES), _SCALE_NAMES[0])
    scales = layer.take(name, (*SCALES, *_EXPONENTS), range(7))
    if layer.has("weight_zero_point"):
        zeros = layer.left.pop("weight_zero_point")
        if (zeros.read_bytes(CPU) & 0x7F).any():
            raise zeros.error("is not 0; FP8 weights have no zero point")
    layer.drop(FOR_ACTIVATIONS)
    layer.refuse_others()
    return fp8_entry(layer, codes, codes.shape, scales, blocks, is_transposed)


def fp8_entry(
    layer: Layer,
    codes: Tensor,
    stored: Shape,
    scales: Tensor,
    blocks: Collection[Block],
    is_transposed: bool = False,
) -> Entry:
    """`stored` is the shape of the codes as they lie in the file."""

    def turned(pair: Shape) -> Block:
        return (pair[-1], pair[-2]) if is_transposed else (pair[-2], pair[-1])

    n, k = turned(stored)
    shape = (*stored[:-2], n, k)
    block, grid = _find_block(stored, scales, [turned(block) for block in blocks])
    rows, columns = turned(block)
    is_exponent = scales.type in _EXPONENTS
    if is_exponent and scales.size != math.prod(scales.shape):
        raise scales.error(f"has {scales.size} bytes; it must have one for each of {scales.shape}")
    if columns not in GROUP_SIZES and columns < k and columns % TILE_K:
        rule = "16, 32, 64, 128, multiples of 256 and whole rows are supported"
        return layer.unsupported(shape, "fp8", f"has blocks of {columns} columns; {rule}")
    group_size = columns if columns in GROUP_SIZES else WHOLE_ROW if columns >= k else TILE_K
    is_mx = is_exponent and (rows, columns) == MX_BLOCK
    format = MXFP8 if is_mx else fp8(group_size, named_dtype(FLOATS.get(scales.type, "bfloat16")))

    def by_channel(array: Array) -> Array:
        return array.swapaxes(-1, -2) if is_transposed else array

    def read(device: Device) -> Plain:
        values = _read_exponents(scales, is_mx) if is_exponent else scales.read(CPU)
        values = by_channel(
            np.broadcast_to(values.reshape(-1, *grid), (math.prod(shape[:-2]), *grid))
        )
        starts = np.arange(0, k, k if group_size == WHOLE_ROW else group_size)
        values = values[:, :, starts // columns][:, np.arange(n) // rows]
        streams = {
            "codes": as_bytes(by_channel(codes.read_bytes(device).reshape(stored)).reshape(-1, k)),
            "scales": device.upload(as_bytes(values.reshape(-1, len(starts)))),
        }
        return check_codes(Plain(format, shape, streams))

    return layer.plain_entry(shape, format.name, read)


def _take_codes(layer: Layer, suffix: str) -> Tensor:
    if (codes := layer.left.get(suffix)) and codes.is_fp8 and codes.type != "F8_E4M3":
        error = codes.error(
            f"is {quoted(codes.type)}; of the 8-bit floats, only F8_E4M3 is supported"
        )
        raise UnsupportedError(*error.args)
    codes = layer.take(suffix, ["F8_E4M3"], (2, 3))
    if codes.size != math.prod(codes.shape):
        raise codes.error(f"has {codes.size} bytes; it must have one for each of {codes.shape}")
    return codes


def _find_block(stored: Shape, scales: Tensor, blocks: list[Block]) -> tuple[Block, Shape]:
    """The block, and how many of them a matrix has along each axis.

    Tools differ in the axes of length 1 that they keep, and a stack may have a single scale.
    """

    def squeezed(shape: Shape) -> list[int]:
        return [size for size in shape if size != 1]

    grids = {block: tuple(map(ceil_div, stored[-2:], block)) for block in blocks}
    for block, grid in grids.items():
        is_single = block == BY_TENSOR and not squeezed(scales.shape)
        whole = (*stored[:-2], *grid)
        is_alike = len(scales.shape) != len(whole) and squeezed(scales.shape) == squeezed(whole)
        if is_single or is_alike or scales.shape == whole:
            return block, grid
    rows, columns = map(min, blocks[0], stored[-2:])
    raise scales.error(
        f"has shape {scales.shape}, but with a weight of shape {stored} in blocks of {rows} x "
        f"{columns} it must be {(*stored[:-2], *grids[blocks[0]])}"
    )


def _read_exponents(scales: Tensor, is_mx: bool) -> Array:
    """As the field E8M0 counts them, which is from 128, or else as bfloat16."""
    exponents = scales.read_bytes(CPU)
    if exponents.max() == 0xFF:
        raise scales.error("holds the byte 0xff, which is E8M0's NaN; a scale must be finite")
    if is_mx:
        return exponents + 1
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 127).astype(named_dtype("bfloat16"))
