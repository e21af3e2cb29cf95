"""HQQ checkpoints. Their settings are tensors beside the weights."""

import math

from cuqmv._arrays import Array, namespace
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.tools.layers import SCALES, Importer, Layer, Parts
from cuqmv._formats.fields import WHOLE_ROW
from cuqmv._runtime.device import Device

_FLAGS = "quant_scale", "quant_zero", "view_as_float"  # Each changes the layout.
_OTHERS = "channel_wise compute_dtype encoded_state_dict offload_meta optimize round_zero"
_OTHERS += " stores_quant_config unpack_view_dtype"


def _describe(layer: Layer, _: None) -> Entry:
    (n, k), (bits,), (axis,) = (
        layer.integers(*s) for s in [("shape", 2), ("nbits", 1), ("axis", 1)]
    )
    (size,) = layer.integers("group_size", 1) if layer.has("group_size") else (k,)
    packing = layer.take("packing", ["U8"], [1])
    name = packing.file.read(packing.start, min(packing.size, 64)).tobytes().decode("latin-1")
    problems = [flag for flag in _FLAGS if layer.has(flag) and layer.integers(flag, 1) != [0]]
    if axis != 1:
        problems.append(f"axis {axis}")
    if (bits, name) != (4, "4bit_u8"):
        problems.append(f"nbits {bits} in packing {quoted(name)}")
    layer.drop(_OTHERS.split())
    if problems:
        layer.drop(["W_q", "scale", "zero"])
        rule = "only axis 1 with nbits 4 in '4bit_u8', and float scales, is supported"
        return layer.unsupported((n, k), f"int{bits}", f"has {problems[0]}; {rule}")

    packed = layer.take("W_q", ["U8"])
    scales, zeros = layer.take("scale", SCALES), layer.take("zero", SCALES)
    said = f"shape {(n, k)} and group_size {size}"
    if min(n, k, size) < 1 or n * k % (2 * size):
        raise layer.error(f"has {said}; the weights must fill an even number of groups")
    layer.expect(packed, (n * k // size // 2, size), said)
    for tensor in scales, zeros:
        layer.expect(tensor, (n * k // size, 1), said)
    # Groups run on from one row into the next, so a row may have only parts of some.
    piece = math.gcd(k, size)

    def by_rows(tensor: Tensor, device: Device) -> Array:
        return tensor.read(device).repeat(size // piece).reshape(n, -1)

    def read_parts(device: Device) -> Parts:
        data = packed.read(device).ravel()

        def codes(rows: slice) -> Array:
            """The first half of the weights is in the high nibbles, and the second in the low."""
            start, stop = rows.start * k, rows.stop * k
            second = data[max(start - len(data), 0) : max(stop - len(data), 0)]
            return namespace(data).concatenate([data[start:stop] >> 4, second & 15]).reshape(-1, k)

        return Parts(codes, by_rows(scales, device), by_rows(zeros, device))

    return layer.entry((n, k), 4, WHOLE_ROW if piece == k else piece, read_parts)


IMPORTER = Importer("W_q", lambda layer: [None], _describe)
