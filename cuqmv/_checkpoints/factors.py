"""A factor for a whole matrix, as NVFP4 and a GGUF's FP8 have. A weight keeps it with each row, so
that its rows can be picked and its matrices stacked like those of any other."""

import math

from cuqmv._arrays import FLOAT32, Array
from cuqmv._formats.bitstream import as_bytes
from cuqmv._formats.fields import WHOLE_ROW, Floats
from cuqmv._formats.format import fp8, nvfp4
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import Device

_RANGE = 2.0**100  # Within it no scale is subnormal or infinite.
FP8_BY_TENSOR = fp8(WHOLE_ROW, FLOAT32)


def with_factors(plain: Plain, factors: Array, power: int, device: Device) -> Plain:
    """`factors` are float32 on the host: one for each matrix, or one for all."""
    for factor in factors.ravel().tolist():
        if not (1 / _RANGE <= abs(factor) <= _RANGE or (factor == 0 and power > 0)):
            raise ValueError(f"its factor is {factor:g}; it must be from 2**-100 to 2**100 in size")
    format = FP8_BY_TENSOR if plain.format.is_fp8 else nvfp4(power)
    plane, rows = format.planes[-1], math.prod(plain.shape[:-1])
    repeated = factors.ravel().repeat(rows // factors.size * plane.length(plain.shape[-1]))
    stream = device.upload(as_bytes(repeated.reshape(rows, -1)))
    return Plain(format, plain.shape, {**plain.streams, plane.name: stream})


def find_factors(plain: Plain) -> Array | None:
    """For a weight on the host: each matrix's factor, or None if that varies within a matrix."""
    format = plain.format
    field = format.scales if isinstance(format.scales, Floats) else Floats(FLOAT32)
    factors = field.decode(plain.streams, format.planes[-1].name, 1, plain.shape[-1])
    factors = factors.reshape(math.prod(plain.shape[:-2]), -1)
    return factors[:, 0] if (factors == factors[:, :1]).all() else None
