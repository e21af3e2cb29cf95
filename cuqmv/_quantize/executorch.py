"""Weights from the arrays of ExecuTorch's CUDA kernels."""

import numpy as np

from cuqmv._arrays import FLOAT16, Array, ceil_div, is_float
from cuqmv._formats.bitstream import from_stream
from cuqmv._formats.fields import TILE_K, WHOLE_ROW, Fixed, Integers, Stepped
from cuqmv._formats.format import Format
from cuqmv._interop.caller import Caller
from cuqmv._interop.memory import making_room
from cuqmv._quantize.pack import build_weight, check_array, find_group_size, finite_float32, pack
from cuqmv._runtime.device import Device
from cuqmv._weights.weight import QuantizedWeight


@making_room
def from_executorch(
    ql: Array,
    scale: Array,
    *,
    qh: Array | None = None,
    scale_step: Array | None = None,
    zero: Array | None = None,
    zero_step: Array | None = None,
) -> QuantizedWeight:
    """A weight from the arrays of ExecuTorch's CUDA kernels, on the device that holds `ql`.

    `ql` is (N, K / 2) bytes of low nibbles. `qh` adds one high bit as (N, K / 8), or two as
    (N, K / 4). `scale` and `zero` have a byte for each group, and the steps a float16 for each
    256 columns:

    - INT4 and INT5: `(q - zero * zero_step) * scale * scale_step`
    - INT6, with a signed scale and no zero: `(q - 32) * scale * scale_step`
    - INT4 with only a float scale: `(q - 8) * scale`
    """
    optional = {"qh": qh, "scale_step": scale_step, "zero": zero, "zero_step": zero_step}
    with Caller(ql, "ql") as caller:
        views = [caller.optional(array, name) for name, array in optional.items()]
        return _from_executorch(
            caller.device, caller.view(ql, "ql"), caller.view(scale, "scale"), *views
        )


def _from_executorch(
    device: Device,
    ql: Array,
    scale: Array,
    qh: Array,
    scale_step: Array,
    zero: Array,
    zero_step: Array,
) -> QuantizedWeight:
    if ql.ndim != 2 or ql.size == 0:
        raise ValueError(f"ql has shape {ql.shape}; it must be (N, K / 2), and not empty")
    n, k = len(ql), 2 * ql.shape[1]
    bits = _executorch_bits(qh, n, k)
    group_size = find_group_size((n, k), scale.shape, None)

    two_level = bits > 4 or not is_float(scale.dtype)
    kind = f"INT{bits} with {'a byte' if two_level else 'a float'} scale"
    needed = {"scale_step": two_level, "zero": two_level and bits < 6}
    needed["zero_step"] = needed["zero"]
    for (name, need), array in zip(needed.items(), (scale_step, zero, zero_step), strict=True):
        if need == (array is None):
            raise ValueError(f"{kind} {'needs' if need else 'takes no'} {name}")

    def read_bytes(array: Array, name: str, length: int) -> Array:
        check_array(array, name, (n, length), "ql")
        if array.dtype not in (np.uint8, np.int8):
            raise TypeError(f"{name} is {array.dtype}; for {kind} it must be uint8 or int8")
        return array.view(np.uint8)

    def read_steps(array: Array, name: str) -> Array:
        check_array(array, name, (n, ceil_div(k, TILE_K)), "ql")
        if array.dtype != FLOAT16:
            raise TypeError(f"{name} is {array.dtype}; it must be float16")
        finite_float32(array, name)
        return array

    with device.current():
        low = read_bytes(ql, "ql", k // 2)
        if not two_level:
            return pack(from_stream(low, 4, k), scale)
        high = None if qh is None else read_bytes(qh, "qh", k * (bits - 4) // 8)
        if group_size == WHOLE_ROW:
            raise ValueError(f"scale has shape {scale.shape}; {kind} needs groups of 16 to 256")
        groups = k // group_size
        planes = {
            "scales": read_bytes(scale, "scale", groups),
            "scales_steps": read_steps(scale_step, "scale_step"),
        }
        if bits == 6:
            format = Format("int6", 6, group_size, Stepped(Integers(8, signed=True)), Fixed(32))
        else:
            field = Stepped(Integers(8))
            format = Format(f"int{bits}", bits, group_size, field, field)
            planes["zeros"] = read_bytes(zero, "zero", groups)
            planes["zeros_steps"] = read_steps(zero_step, "zero_step")

        def codes(some: slice) -> Array:
            nibbles = from_stream(low[some], 4, k)
            return nibbles if high is None else nibbles | _executorch_high(high[some], bits, k) << 4

        return build_weight(format, (n, k), device, planes, codes)


def _executorch_bits(qh: Array | None, n: int, k: int) -> int:
    if qh is None:
        return 4
    if k % 32 or qh.shape not in ((n, k // 8), (n, k // 4)):
        raise ValueError(
            f"qh has shape {qh.shape} beside (N, K) = {(n, k)}; it must be (N, K / 8) for INT5 or "
            "(N, K / 4) for INT6, with K a multiple of 32"
        )
    return 5 if qh.shape[1] == k // 8 else 6


def _executorch_high(qh: Array, bits: int, k: int) -> Array:
    """The high bits of each 8 (INT5) or 32 (INT6) columns list the even ones, then the odd."""
    high = from_stream(qh, bits - 4, k).reshape(len(qh), -1, 2, 4 if bits == 5 else 16)
    return high.swapaxes(2, 3).reshape(len(qh), k)
