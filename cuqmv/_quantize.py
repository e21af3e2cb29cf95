"""Dense weights to quantized ones, by rounding each group between its extremes."""

from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT16, FLOAT32, Array, is_float, namespace, row_slices
from cuqmv._caller import Caller
from cuqmv._devices import Device
from cuqmv._formats import (
    FORMAT_NAMES,
    GGML_FORMATS,
    INT_FORMATS,
    NO_OFFSET,
    TILE_K,
    WHOLE_ROW,
    Field,
    Fixed,
    Floats,
    Format,
    Stepped,
    block_size,
    check_group_size,
)
from cuqmv._plain import Plain
from cuqmv._streams import in_blocks
from cuqmv._weight import QuantizedWeight, check_shape, from_plain

_FLOAT16_MAX = 65504.0
_FLOAT16_SMALLEST_NORMAL = 2.0**-14


def quantize(
    dense: Array, format: str, *, group_size: int | None = None, symmetric: bool | None = None
) -> QuantizedWeight:
    """Quantize an (N, K) or (E, N, K) array of floats, on the device that holds it.

    `format` is int4, int5, int6, int8, q4_0, q4_1, q5_0, q5_1, q8_0, q4_k, q5_k or q6_k. The int
    formats take any K, and default to groups of 128 with an offset (`symmetric=False`). The q
    formats fix both, and need K to be a multiple of 32, or of 256 if they end in _k.
    """
    with Caller(dense, "dense") as caller:
        return _quantize(caller.device, caller.view(dense, "dense"), format, group_size, symmetric)


def _quantize(
    device: Device, dense: Array, format: str, group_size: int | None, symmetric: bool | None
) -> QuantizedWeight:
    if not is_float(dense.dtype):
        raise TypeError(f"dense is {dense.dtype}; it must hold floats")
    check_shape(dense.shape, "dense")
    if not isinstance(format, str):
        raise TypeError(f"format is {format!r}; it must be a name such as 'q4_k'")
    name, k = format.lower(), dense.shape[-1]
    if name not in FORMAT_NAMES:
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(FORMAT_NAMES)}")
    if not isinstance(symmetric, bool | np.bool_ | None):
        raise TypeError(f"symmetric is {symmetric!r}; it must be True or False")
    if group_size is not None:
        group_size = check_group_size(group_size, k)

    with device.current():
        rows = dense.reshape(-1, k)
        peak = _find_peak(rows)
        if name in GGML_FORMATS:
            chosen = _ggml_format(name, k, group_size, symmetric, peak)
        else:
            chosen = _int_format(name, group_size or 128, bool(symmetric), peak)
        plain = Plain.build(chosen, dense.shape, device.xp, lambda some: _round(rows[some], chosen))
        return from_plain(plain, device)


def _find_peak(rows: Array) -> float:
    xp, peak = namespace(rows), 0.0
    for some in row_slices(len(rows), rows.shape[1], xp):
        with np.errstate(over="ignore"):
            largest = float(xp.abs(rows[some].astype(FLOAT32)).max())
        # A group's range, up to twice the peak, must be finite too.
        if not largest < 2.0**126:
            raise ValueError(
                f"dense holds {largest}; every weight must be finite, and under 2**126"
            )
        peak = max(peak, largest)
    return peak


def _ggml_format(
    name: str, k: int, group_size: int | None, symmetric: bool | None, peak: float
) -> Format:
    format = GGML_FORMATS[name]
    if k % block_size(format):
        raise ValueError(
            f"K is {k}; {name} needs a multiple of {block_size(format)} "
            f"(int{format.bits} takes any)"
        )
    if group_size not in (None, format.group_size):
        raise ValueError(f"group_size is {group_size}; {name} has groups of {format.group_size}")
    if symmetric not in (None, format.offsets == NO_OFFSET):
        raise ValueError(f"symmetric is {symmetric}; {name} is {'not' if symmetric else 'always'}")
    if peak > _FLOAT16_MAX:
        raise ValueError(
            f"dense holds {peak:g}; the float16 scales of {name} limit weights to "
            f"{_FLOAT16_MAX:g} (int{format.bits} takes any)"
        )
    return format


def _int_format(name: str, group_size: int, symmetric: bool, peak: float) -> Format:
    bits = INT_FORMATS[name]
    # Subnormal float16 scales are still finer than the codes, down to weights of about this size.
    fits = peak == 0 or _FLOAT16_SMALLEST_NORMAL * 2 ** (bits - 4) <= peak <= _FLOAT16_MAX
    floats = Floats(FLOAT16 if fits else FLOAT32)
    if symmetric:
        return Format(name, bits, group_size, floats, Fixed(1 << bits - 1))
    return Format(name, bits, group_size, floats, Fixed(0), floats)


def _round(rows: Array, format: Format) -> dict[str, Array]:
    """The values of each plane."""
    assert isinstance(format.zeros, Fixed)
    xp, k, top = namespace(rows), rows.shape[1], (1 << format.bits) - 1
    size = k if format.group_size == WHOLE_ROW else format.group_size
    groups = in_blocks(rows.astype(FLOAT32), size)
    if k % size:
        groups[:, -1, k % size :] = groups[:, -1, :1]  # Padding must not widen the range.
    low, high = groups.min(axis=2), groups.max(axis=2)

    planes: dict[str, Array] = {}
    if format.offsets == NO_OFFSET:
        # The largest magnitude gets code 0, on the side of the zero that has one code more.
        wanted = xp.where(high > -low, high, low) / -format.zeros.value
    else:
        if isinstance(format.offsets, Stepped):
            low = xp.minimum(low, 0)  # One step serves the whole block, so all share its sign.
        offsets = _store(low, format.offsets, "offsets", format.group_size, planes)
        groups -= offsets[..., None]
        wanted = (high - offsets) / top
        if isinstance(format.scales, Stepped):
            wanted = xp.maximum(wanted, 0)
    scales = _store(wanted, format.scales, "scales", format.group_size, planes)
    codes = xp.rint(_divide(groups, scales[..., None])) + format.zeros.value
    planes["codes"] = codes.clip(0, top).astype(np.uint8).reshape(len(rows), -1)[:, :k]
    return planes


def _store(
    wanted: Array, field: Field, name: str, group_size: int, planes: dict[str, Any]
) -> Array:
    """Put the nearest values that `field` can hold into `planes`, and return them in float32."""
    if isinstance(field, Floats):
        planes[name] = wanted.astype(field.dtype)
        return planes[name].astype(FLOAT32)
    assert isinstance(field, Stepped)
    xp, signed = namespace(wanted), field.integers.signed
    top = (1 << field.integers.bits - signed) - 1
    blocks = in_blocks(wanted, TILE_K // group_size)
    low, high = blocks.min(axis=2), blocks.max(axis=2)
    ideal = xp.where(high > -low, high, low) / top
    steps = ideal.astype(FLOAT16)
    # Steps are often subnormal, and one that rounded far down would clip its largest groups.
    short = xp.abs(steps.astype(FLOAT32)) < xp.abs(ideal)
    planes[f"{name}_steps"] = steps = (steps.view(np.uint16) + short).view(FLOAT16)
    steps = steps.astype(FLOAT32)[..., None]
    integers = xp.rint(_divide(blocks, steps)).clip(-top * signed, top)
    planes[name] = integers.astype(np.int8 if signed else np.uint8).reshape(wanted.shape)
    return (integers * steps).reshape(wanted.shape)


def _divide(a: Array, b: Array) -> Array:
    """a / b, and 0 where b is 0."""
    return a / namespace(a).where(b == 0, np.float32(np.inf), b)
