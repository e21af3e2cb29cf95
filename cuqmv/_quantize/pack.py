"""Weights from codes and scales that the caller already has."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from cuqmv._arrays import FLOAT32, Array, Shape, all_true, is_float, named_dtype, namespace
from cuqmv._formats.act_order import Order
from cuqmv._formats.fields import NO_OFFSET, WHOLE_ROW, Field, Fixed, Floats, Integers, Plane
from cuqmv._formats.format import GROUP_SIZES, WIDTHS, Format, check_group_size
from cuqmv._formats.plain import Plain
from cuqmv._interop.caller import Caller, on_host
from cuqmv._interop.memory import making_room
from cuqmv._runtime.device import Device
from cuqmv._weights.weight import QuantizedWeight, check_shape, from_plain

Codes: TypeAlias = Callable[[slice], Array]  # Gives some rows, in uint8.


@making_room
def pack(
    codes: Array,
    scales: Array,
    *,
    bits: int = 4,
    zeros: Array | float | None = None,
    offsets: Array | None = None,
    group_size: int | None = None,
) -> QuantizedWeight:
    """The weight `scales * (codes - zeros) + offsets`, on the device that holds `codes`.

    `codes` is (N, K) or (E, N, K), with integers from 0 to `2 ** bits - 1`. `scales`, `offsets`
    and `zeros` have one value for each group of columns; `zeros` may also be a scalar, and
    defaults to `2 ** (bits - 1)`. `group_size` is 16, 32, 64, 128, 256 or -1 for the whole row, and
    defaults to K / groups. The last group may be short.
    """
    with Caller(codes, "codes") as caller:
        if hasattr(zeros, "__dlpack__") and getattr(zeros, "shape", None) == ():
            zeros = float(on_host(zeros, "zeros"))
        if not isinstance(zeros, int | float | np.generic):
            zeros = caller.optional(zeros, "zeros")
        codes, scales = caller.view(codes, "codes"), caller.view(scales, "scales")
        offsets = caller.optional(offsets, "offsets")
        return _pack(caller.device, codes, scales, bits, zeros, offsets, group_size)


def _pack(
    device: Device,
    codes: Array,
    scales: Array,
    bits: int,
    zeros: Array | float | None,
    offsets: Array | None,
    group_size: int | None,
) -> QuantizedWeight:
    if not isinstance(bits, int | np.integer) or bits not in WIDTHS:
        raise ValueError(f"bits is {bits!r}; it must be 2, 3, 4, 5, 6 or 8")
    if codes.dtype.kind not in "ui":
        raise TypeError(f"codes is {codes.dtype}; it must hold integers")
    check_shape(codes.shape, "codes")
    bits, k = int(bits), codes.shape[-1]
    group_size = find_group_size(codes.shape, scales.shape, group_size)
    shape = (*codes.shape[:-1], Plane("scales", 0, group_size).length(k))

    def by_rows(array: Array, name: str) -> Array:
        if array is None or (name == "zeros" and isinstance(array, int | float | np.generic)):
            return array
        check_array(array, name, shape, "codes")
        return array.reshape(-1, shape[-1])

    fields = by_rows(scales, "scales"), by_rows(zeros, "zeros"), by_rows(offsets, "offsets")
    for code in int(codes.min()), int(codes.max()):
        if not 0 <= code < 1 << bits:
            raise ValueError(f"codes holds {code}; {bits}-bit codes are 0 to {2**bits - 1}")
    rows = codes.reshape(-1, k)
    return pack_groups(
        device, codes.shape, bits, group_size, lambda some: rows[some].astype(np.uint8), *fields
    )


def pack_groups(
    device: Device,
    shape: Shape,
    bits: int,
    group_size: int,
    codes: Codes,
    scales: Array,
    zeros: Array | float | None = None,
    offsets: Array | None = None,
    order: Order | None = None,
) -> QuantizedWeight:
    """Packs arrays of checked shapes, with a row for each channel, on the current device."""
    zeros = 1 << (bits - 1) if zeros is None else zeros
    if isinstance(zeros, int | float | np.generic):
        zeros = device.xp.full(scales.shape, float(zeros), np.float64)
    fields = {
        "scales": _narrowest_floats(scales, "scales"),
        "zeros": _narrowest_zeros(zeros, bits),
        "offsets": (NO_OFFSET, None),
    }
    if offsets is not None:
        fields["offsets"] = _narrowest_floats(offsets, "offsets")
    scale, zero, offset = (field for field, _ in fields.values())
    format = Format(f"int{bits}", bits, group_size, scale, zero, offset)
    planes = {name: values for name, (_, values) in fields.items() if values is not None}
    return build_weight(format, shape, device, planes, codes, order)


def build_weight(
    format: Format,
    shape: Shape,
    device: Device,
    planes: dict[str, Array],
    codes: Codes,
    order: Order | None = None,
) -> QuantizedWeight:
    def values(some: slice) -> dict[str, Array]:
        return {"codes": codes(some)} | {name: plane[some] for name, plane in planes.items()}

    return from_plain(replace(Plain.build(format, shape, device.xp, values), order=order), device)


def find_group_size(shape: Shape, scales: Shape, group_size: int | None) -> int:
    k = shape[-1]
    if group_size is not None:
        return check_group_size(group_size, k)
    if len(scales) != len(shape) or scales[:-1] != shape[:-1] or scales[-1] == 0:
        raise ValueError(
            f"the scales have shape {scales}; a weight of shape {shape} needs a row of them for "
            "each of its rows, with a value for each group"
        )
    if k % scales[-1] == 0 and k // scales[-1] in GROUP_SIZES:
        return k // scales[-1]
    if scales[-1] == 1:
        return WHOLE_ROW
    raise ValueError(
        f"K = {k} in {scales[-1]} groups gives a group size of {k / scales[-1]:g}; it must be 16, "
        "32, 64, 128, 256 or the whole row (if the last group is short, pass group_size)"
    )


def check_array(array: Array, name: str, shape: Shape, owner: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; to fit {owner} it must be {shape}")


def finite_float32(array: Array, name: str) -> Array:
    if not is_float(array.dtype) and array.dtype.kind not in "ui":
        raise TypeError(f"{name} is {array.dtype}; it must hold real numbers")
    with np.errstate(over="ignore"):
        values = array.astype(FLOAT32, order="C")
    finite = namespace(values).isfinite(values)
    if not all_true(finite):
        found = float(array.ravel()[int(finite.argmin())])
        raise ValueError(f"{name} holds {found}; every value must be finite in float32")
    return values


def _narrowest_floats(array: Array, name: str) -> tuple[Field, Any]:
    """The smallest field that holds the values exactly."""
    values = finite_float32(array, name)
    # bfloat16 stays so even where float16 would do: a model's layers then share one format.
    for candidate in ["bfloat16"] if array.dtype.name == "bfloat16" else ["float16", "bfloat16"]:
        dtype = named_dtype(candidate)
        with np.errstate(over="ignore"):
            narrow = values.astype(dtype)
        # The bits are compared, since on a GPU CuPy's comparisons take subnormals for zero.
        if all_true(narrow.astype(FLOAT32).view(np.uint32) == values.view(np.uint32)):
            return Floats(dtype), narrow
    return Floats(FLOAT32), values


def _narrowest_zeros(zeros: Array, bits: int) -> tuple[Field, Any]:
    values = finite_float32(zeros, "zeros")
    low, high = float(values.min()), float(values.max())
    in_range = low >= 0 and high <= min(1 << bits, 255)
    if not (in_range and all_true(values == namespace(values).rint(values))):
        return _narrowest_floats(zeros, "zeros")
    if low == high < 1 << bits:
        return Fixed(int(low)), None
    return Integers(4 if high < 16 else 8), values.astype(np.uint8)
