"""ggml's blocks, taken apart into planes on the device that holds them, and put together again.

A reader takes bytes of shape (blocks, bytes of a block) and returns each plane's values in the
order of the columns. float16 values stay as their two bytes. A writer is its inverse, on the host.
"""

from collections.abc import Callable, Mapping

import numpy as np

from cuqmv._arrays import Array, namespace
from cuqmv._checkpoints.containers import ggml_widening
from cuqmv._formats.bitstream import from_stream
from cuqmv._formats.format import Format


def take_apart(format: Format, rows: Array, block_bytes: int) -> dict[str, Array]:
    blocks, reader = rows.reshape(-1, block_bytes), _READERS.get(format.name)
    planes = reader(blocks) if reader else ggml_widening.widen(format, blocks)
    return {name: values.reshape(len(rows), -1) for name, values in planes.items()}


def _spread(packed: Array, bits: int, run: int) -> Array:
    """ggml's usual order: the lowest bits of `run` bytes, then their next bits, and so on."""
    shifts = namespace(packed).arange(0, 8, bits, dtype=np.uint8)[:, None]
    values = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return values.reshape(len(packed), -1)


def _five_bit_codes(block: Array) -> Array:
    return _spread(block[:, 4:], 4, 16) | _spread(block[:, :4], 1, 1) << 4


def _negated(halves: Array) -> Array:
    flipped = halves.copy()
    flipped[:, 1] ^= 0x80
    return flipped


def _k_quant(block: Array, codes: Array) -> dict[str, Array]:
    xp = namespace(block)
    scales, minimums, rest = block[:, 4:8], block[:, 8:12], block[:, 12:16]
    return {
        "codes": codes,
        "scales": xp.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1),
        "scales_steps": block[:, :2],
        "offsets": xp.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=1),
        "offsets_steps": _negated(block[:, 2:4]),
    }


def _q3_k(block: Array) -> dict[str, Array]:
    scales = _spread(block[:, 96:104], 4, 8) | _spread(block[:, 104:108], 2, 4) << 4
    return {
        "codes": _spread(block[:, 32:96], 2, 32) | _spread(block[:, :32], 1, 32) << 2,
        "scales": scales ^ 32,  # ggml adds 32 to a signed scale.
        "scales_steps": block[:, 108:],
    }


_READERS: dict[str, Callable[[Array], dict[str, Array]]] = {
    "q4_0": lambda b: {"scales": b[:, :2], "codes": _spread(b[:, 2:], 4, 16)},
    "q4_1": lambda b: {"scales": b[:, :2], "offsets": b[:, 2:4], "codes": _spread(b[:, 4:], 4, 16)},
    "q5_0": lambda b: {"scales": b[:, :2], "codes": _five_bit_codes(b[:, 2:])},
    "q5_1": lambda b: {
        "scales": b[:, :2],
        "offsets": b[:, 2:4],
        "codes": _five_bit_codes(b[:, 4:]),
    },
    "q8_0": lambda b: {"scales": b[:, :2], "codes": b[:, 2:] ^ 0x80},
    "q4_k": lambda b: _k_quant(b, _spread(b[:, 16:], 4, 32)),
    "q5_k": lambda b: _k_quant(b, _spread(b[:, 48:], 4, 32) | _spread(b[:, 16:48], 1, 32) << 4),
    "q6_k": lambda b: {
        "codes": _spread(b[:, :128], 4, 64) | _spread(b[:, 128:192], 2, 32) << 4,
        "scales": b[:, 192:208],
        "scales_steps": b[:, 208:],
    },
    "q2_k": lambda b: {
        "codes": _spread(b[:, 16:80], 2, 32),
        "scales": b[:, :16] & 15,
        "scales_steps": b[:, 80:82],
        "offsets": b[:, :16] >> 4,
        "offsets_steps": _negated(b[:, 82:]),
    },
    "q3_k": _q3_k,
    "iq4_nl": lambda b: {"scales": b[:, :2], "codes": _spread(b[:, 2:], 4, 16)},
    "iq4_xs": lambda b: {
        "codes": _spread(b[:, 8:], 4, 16),
        "scales": (_spread(b[:, 4:8], 4, 1) | _spread(b[:, 2:4], 2, 1) << 4) ^ 32,
        "scales_steps": b[:, :2],
    },
    "mxfp4": lambda b: {"scales": b[:, :1], "codes": _spread(b[:, 1:], 4, 16)},
    # E4M3's NaN counts as 0.
    "nvfp4": lambda b: {"scales": b[:, :4] * (b[:, :4] != 0x7F), "codes": _spread(b[:, 4:], 4, 8)},
    "tq2_0": lambda b: {"codes": _spread(b[:, :64], 2, 32), "scales": b[:, 64:]},
    "q2_0": lambda b: {"scales": b[:, :2], "codes": _spread(b[:, 2:], 2, 1)},
}


def put_together(format: Format, streams: Mapping[str, Array], k: int, block_values: int) -> Array:
    """The blocks of some rows of the plain layout."""
    blocks, planes = len(streams["codes"]) * k // block_values, {}
    for plane in format.planes:
        stream = streams[plane.name]
        values = from_stream(stream, plane.bits, plane.length(k)) if plane.bits < 8 else stream
        planes[plane.name] = values.reshape(blocks, -1)
    return np.concatenate(_WRITERS[format.name](planes, planes["codes"]), axis=1)


def _gather(values: Array, bits: int, run: int) -> Array:
    """The inverse of _spread, for the lowest `bits` of each value."""
    if (bits, run) == (1, 1):  # NumPy has a far faster way for this case.
        return np.packbits(values & 1, axis=1, bitorder="little")
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    placed = (values.reshape(len(values), -1, len(shifts), run) & (1 << bits) - 1) << shifts
    return np.bitwise_or.reduce(placed, axis=2).reshape(len(values), -1)


def _k_fields(planes: Mapping[str, Array]) -> list[Array]:
    scales, minimums = planes["scales"], planes["offsets"]
    return [
        planes["scales_steps"],
        _negated(planes["offsets_steps"]),
        *(each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minimums)),
        scales[:, 4:] & 15 | minimums[:, 4:] << 4,
    ]


_WRITERS: dict[str, Callable[[Mapping[str, Array], Array], list[Array]]] = {
    "q4_0": lambda p, c: [p["scales"], _gather(c, 4, 16)],
    "q4_1": lambda p, c: [p["scales"], p["offsets"], _gather(c, 4, 16)],
    "q5_0": lambda p, c: [p["scales"], _gather(c >> 4, 1, 1), _gather(c, 4, 16)],
    "q5_1": lambda p, c: [p["scales"], p["offsets"], _gather(c >> 4, 1, 1), _gather(c, 4, 16)],
    "q8_0": lambda p, c: [p["scales"], c ^ 0x80],
    "q4_k": lambda p, c: [*_k_fields(p), _gather(c, 4, 32)],
    "q5_k": lambda p, c: [*_k_fields(p), _gather(c >> 4, 1, 32), _gather(c, 4, 32)],
    "q6_k": lambda p, c: [
        _gather(c, 4, 64),
        _gather(c >> 4, 2, 32),
        p["scales"],
        p["scales_steps"],
    ],
    "q2_k": lambda p, c: [
        p["scales"] | p["offsets"] << 4,
        _gather(c, 2, 32),
        p["scales_steps"],
        _negated(p["offsets_steps"]),
    ],
    "q3_k": lambda p, c: [
        _gather(c >> 2, 1, 32),
        _gather(c, 2, 32),
        _gather(p["scales"], 4, 8),
        _gather(p["scales"] >> 4 ^ 2, 2, 4),
        p["scales_steps"],
    ],
    "iq4_nl": lambda p, c: [p["scales"], _gather(c, 4, 16)],
    "iq4_xs": lambda p, c: [
        p["scales_steps"],
        _gather(p["scales"] >> 4 ^ 2, 2, 1),
        _gather(p["scales"], 4, 1),
        _gather(c, 4, 16),
    ],
    "mxfp4": lambda p, c: [p["scales"], _gather(c, 4, 16)],
    "nvfp4": lambda p, c: [p["scales"], _gather(c, 4, 8)],
    "tq2_0": lambda p, c: [_gather(c, 2, 32), p["scales"]],
    "q2_0": lambda p, c: [p["scales"], _gather(c, 2, 1)],
}
