"""ggml's blocks, taken apart into planes on the device that holds them.

Each function takes bytes of shape (blocks, bytes of a block) and returns each plane's values in
the order of the columns. float16 values stay as their two bytes.
"""

from collections.abc import Callable

import numpy as np

from cuqmv._arrays import Array, namespace
from cuqmv._formats.format import Format


def take_apart(format: Format, rows: Array, block_bytes: int) -> dict[str, Array]:
    planes = _READERS[format.name](rows.reshape(-1, block_bytes))
    return {name: values.reshape(len(rows), -1) for name, values in planes.items()}


def _spread(packed: Array, bits: int, run: int) -> Array:
    """ggml's usual order: the lowest bits of `run` bytes, then their next bits, and so on."""
    shifts = namespace(packed).arange(0, 8, bits, dtype=np.uint8)[:, None]
    values = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return values.reshape(len(packed), -1)


def _five_bit_codes(block: Array) -> Array:
    return _spread(block[:, 4:], 4, 16) | _spread(block[:, :4], 1, 1) << 4


def _k_quant(block: Array, codes: Array) -> dict[str, Array]:
    xp = namespace(block)
    scales, minimums, rest = block[:, 4:8], block[:, 8:12], block[:, 12:16]
    negated_step = block[:, 2:4].copy()
    negated_step[:, 1] ^= 0x80
    return {
        "codes": codes,
        "scales": xp.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1),
        "scales_steps": block[:, :2],
        "offsets": xp.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=1),
        "offsets_steps": negated_step,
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
}
