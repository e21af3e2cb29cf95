"""bitsandbytes' 4-bit checkpoints. Each weight has its settings in a tensor beside it."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers import json_text
from cuqmv._checkpoints.containers.safetensors import DTYPES
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.tools.layers import Importer, Layer
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._formats.bitstream import as_bytes
from cuqmv._formats.fields import TILE_K
from cuqmv._formats.format import BITSANDBYTES_FORMATS, GROUP_SIZES
from cuqmv._formats.plain import Plain
from cuqmv._quantize.pack import finite_float32
from cuqmv._runtime.device import CPU, Device

_STATE = "weight.quant_state.bitsandbytes__"


def _describe(layer: Layer, _: None) -> Entry:
    name = "fp4" if layer.has(f"{_STATE}fp4") else "nf4"
    text = layer.take(_STATE + name, ["U8"], [1])
    state = Settings(text.file, json_text.read_object(text.file, text.start, text.size))
    state.choice("quant_type", [name])
    shape, block = _read_shape(layer, state), state.count("blocksize")
    count, k = math.prod(shape), shape[-1]

    packed = layer.take("weight", DTYPES, (1, 2))  # bnb_4bit_quant_storage may be any type.
    if packed.size != ceil_div(count, 2):
        raise packed.error(f"has {packed.size} bytes; shape {shape} takes {ceil_div(count, 2)}")
    read_scales = _describe_scales(layer, state, ceil_div(count, block))
    table = layer.take("weight.quant_map", ["F32"], [1])
    layer.expect(table, (16,), "4 bits")
    layer.refuse_others()

    # Blocks run on from one row into the next, so a row may have only parts of some.
    format, group_size = BITSANDBYTES_FORMATS[name], math.gcd(k, block, TILE_K)
    if group_size not in GROUP_SIZES:
        problem = f"has K = {k} and blocksize {block}; both must be multiples of 16"
        return layer.unsupported(shape, name, problem)
    if not format.table or tuple(table.read(CPU).tolist()) != format.table.entries:
        return layer.unsupported(shape, name, f"has a quant_map that is not {name}'s")
    format = replace(format, group_size=group_size)

    def read(device: Device) -> Plain:
        pairs = packed.read_bytes(device).reshape(count // k, -1)  # The first is the high nibble.
        blocks = device.xp.arange(count // group_size) // (block // group_size)
        scales = finite_float32(read_scales(device), "absmax")[blocks].reshape(len(pairs), -1)
        return Plain(format, shape, {"codes": pairs << 4 | pairs >> 4, "scales": as_bytes(scales)})

    entry, bits = layer.plain_entry(shape, name, read), format.row_bits(k) / k
    return entry._replace(widened_bits=bits) if bits * count > 8 * entry.size else entry


def _read_shape(layer: Layer, state: Settings) -> Shape:
    shape = state.get("shape", list)
    if len(shape) not in (2, 3) or not all(type(n) is int and 0 < n <= 1 << 30 for n in shape):
        raise layer.error(f"has the shape {quoted(shape)}; it must be (N, K) or (E, N, K)")
    return tuple(shape)


def _describe_scales(layer: Layer, state: Settings, blocks: int) -> Callable[[Device], Array]:
    """Gives their reader. With double quantization they are codes too, with scales of their own."""
    is_double = "nested_blocksize" in state
    absmax = layer.take("weight.absmax", ["U8" if is_double else "F32"], [1])
    layer.expect(absmax, (blocks,), "its shape and blocksize")
    if not is_double:
        return absmax.read
    block, offset = state.count("nested_blocksize"), state.get("nested_offset", float)
    table, scales = (
        layer.take(f"weight.nested_{n}", ["F32"], [1]) for n in ("quant_map", "absmax")
    )
    layer.expect(table, (256,), "8-bit scales")
    layer.expect(scales, (ceil_div(blocks, block),), f"nested_blocksize {block}")

    @np.errstate(over="ignore", invalid="ignore")  # The caller refuses what is not finite.
    def read(device: Device) -> Array:
        values = table.read(device)[absmax.read(device).astype(np.int32)]
        return values * scales.read(device)[device.xp.arange(blocks) // block] + np.float32(offset)

    return read


IMPORTER = Importer("weight.absmax", lambda layer: [None], _describe)
