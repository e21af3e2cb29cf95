"""NVFP4 and MXFP4 layers, which several tools store alike: each row is a stream of E2M1 codes."""

import math

from cuqmv._arrays import Array, Shape
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.factors import with_factors
from cuqmv._checkpoints.tools.layers import FOR_ACTIVATIONS, Layer
from cuqmv._formats.format import MXFP4, NVFP4, Format
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU, Device


def describe_mxfp4(layer: Layer, shape: Shape, codes: Tensor, scales: Tensor) -> Entry:
    _check_scales(layer, MXFP4, shape, scales)
    layer.refuse_others()
    return layer.plain_entry(shape, "mxfp4", lambda d: _read(MXFP4, shape, codes, scales, d))


def describe_nvfp4(layer: Layer, codes_name: str, factor_name: str, power: int) -> Entry:
    """The factor multiplies the scales if `power` is 1, and divides them if it is -1."""
    codes, scales = layer.take(codes_name, ["U8"]), layer.take("weight_scale", ["F8_E4M3"])
    factor, shape = layer.take(factor_name, ["F32"], (0, 1)), (codes.shape[0], 2 * codes.shape[1])
    if factor.shape:
        layer.expect(factor, (1,), "one factor for the matrix")
    _check_scales(layer, NVFP4, shape, scales)
    layer.drop(FOR_ACTIVATIONS)
    layer.refuse_others()

    def read(device: Device) -> Plain:
        plain = _read(NVFP4, shape, codes, scales, device)
        if (largest := int(plain.streams["scales"].max())) >= 0x7F:
            raise scales.error(f"holds the byte {largest:#x}; a scale is neither negative nor NaN")
        return with_factors(plain, factor.read(CPU), power, device)

    return layer.plain_entry(shape, "nvfp4", read)


def _check_scales(layer: Layer, format: Format, shape: Shape, scales: Tensor) -> None:
    groups, spare = divmod(shape[-1], format.group_size)
    if spare:
        raise layer.error(
            f"has K = {shape[-1]}; {format.name} needs a multiple of {format.group_size}"
        )
    layer.expect(scales, (*shape[:-1], groups), f"groups of {format.group_size}")
    if scales.size != math.prod(scales.shape):
        raise scales.error(f"has {scales.size} bytes; it must have one for each of {scales.shape}")


def _read(format: Format, shape: Shape, codes: Tensor, scales: Tensor, device: Device) -> Plain:
    def by_rows(tensor: Tensor) -> Array:
        return tensor.read_bytes(device).reshape(math.prod(shape[:-1]), -1)

    return Plain(format, shape, {"codes": by_rows(codes), "scales": by_rows(scales)})
