"""NVFP4's factor for a whole matrix. A weight keeps it with each tile of each row, so that its
rows can be picked and its matrices stacked like those of any other."""

import math

import numpy as np

from cuqmv._arrays import Array
from cuqmv._formats.bitstream import as_bytes, from_bytes
from cuqmv._formats.format import nvfp4
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import Device

_RANGE = 2.0**100  # Within it no scale is subnormal or infinite.


def with_factors(plain: Plain, factors: Array, power: int, device: Device) -> Plain:
    """`factors` are float32 on the host: one for each matrix, or one for all."""
    for factor in factors.ravel().tolist():
        if not (1 / _RANGE <= abs(factor) <= _RANGE or (factor == 0 and power > 0)):
            raise ValueError(f"its factor is {factor:g}; it must be from 2**-100 to 2**100 in size")
    format, rows = nvfp4(power), math.prod(plain.shape[:-1])
    plane = format.planes[-1]
    repeated = factors.ravel().repeat(rows // factors.size * plane.length(plain.shape[-1]))
    stream = device.upload(as_bytes(repeated.reshape(rows, -1)))
    return Plain(format, plain.shape, {**plain.streams, plane.name: stream})


def without_factors(plain: Plain) -> tuple[Plain, Array | None]:
    """For a weight on the host. Also gives each matrix's factor, or None if its rows differ."""
    streams = dict(plain.streams)
    factors = from_bytes(streams.pop(plain.format.planes[-1].name), np.float32)
    factors = factors.reshape(math.prod(plain.shape[:-2]), -1)
    is_even = (factors == factors[:, :1]).all()
    return Plain(nvfp4(0), plain.shape, streams), factors[:, 0] if is_even else None
