"""A format as plain values, which saved files, pickles and traced graphs hold.

docs/files.md describes them. Every version must stay readable.
"""

from dataclasses import replace
from typing import Any

from cuqmv._arrays import FLOAT16, FLOAT32, named_dtype
from cuqmv._formats.fields import (
    NO_OFFSET,
    WHOLE_ROW,
    Field,
    Fixed,
    Floats,
    Integers,
    Stepped,
    StripFloats,
)
from cuqmv._formats.format import (
    BITSANDBYTES_FORMATS,
    FLOAT_FORMATS,
    GGUF_FORMATS,
    GROUP_SIZES,
    INT_FORMATS,
    MXFP8,
    Format,
    fp8,
    nvfp4,
)
from cuqmv._formats.plain import Plain

VERSION = 4  # The newest that can be read.
_NAMED = GGUF_FORMATS | FLOAT_FORMATS | {"mxfp8": MXFP8}  # Their names say all.
_FIELDS: dict[str, Field] = {
    "float16": Floats(FLOAT16),
    "float32": Floats(FLOAT32),
    "uint4": Integers(4),
    "uint8": Integers(8),
    "uint8*step": Stepped(Integers(8)),
    "int8*step": Stepped(Integers(8, signed=True)),
}
_FLOATS = "float16", "bfloat16", "float32"
_WITH_FACTORS = {"multiply": nvfp4(1), "divide": nvfp4(-1)}
_IN_VERSION_1 = "int4 int5 int6 int8 q4_0 q4_1 q5_0 q5_1 q8_0 q4_k q5_k q6_k"
_IN_VERSION_4 = "fp8 mxfp8 q1_0 q2_0"


def version_for(plain: Plain) -> int:
    """The oldest that can hold it."""
    format = plain.format
    if format.name in _IN_VERSION_4.split() or (plain.order and format.name not in INT_FORMATS):
        return 4
    return 1 if format.name in _IN_VERSION_1.split() else 2 if format.is_float else 3


def describe_format(format: Format) -> dict[str, Any]:
    """The inverse of read_format."""
    for factors, known in _WITH_FACTORS.items():
        if format == known:
            return {"format": format.name, "factors": factors}
    if format.name in _NAMED:
        return {"format": format.name}
    described: dict[str, Any] = {"format": format.name, "group_size": format.group_size}
    if format.name in BITSANDBYTES_FORMATS:
        return described
    if format.is_fp8 and isinstance(format.scales, Floats):
        # Only a traced graph describes a tiled weight, and so can hold `by_strip`.
        tiling = {"by_strip": True} if format != format.by_row else {}
        return described | {"scales": format.scales.dtype.name} | tiling
    for role, field in format.fields.items():
        names = (name for name, known in _FIELDS.items() if known == field)
        described[role] = field.value if isinstance(field, Fixed) else next(names, "bfloat16")
    return described


def read_format(described: dict[str, Any]) -> Format | None:
    """None unless cuqmv could have written it: a format becomes part of a kernel's source."""
    name, size, *fields = map(described.get, ("format", "group_size", "scales", "zeros", "offsets"))
    if "factors" in described:
        return _WITH_FACTORS.get(str(described["factors"])) if name == "nvfp4" else None
    if name in [*_NAMED]:
        return _NAMED[name]
    if type(size) is not int or size not in GROUP_SIZES:
        return None
    if name in [*BITSANDBYTES_FORMATS] and size != WHOLE_ROW:
        return replace(BITSANDBYTES_FORMATS[name], group_size=size)
    if name == "fp8" and fields[0] in _FLOATS:
        format = fp8(size, dtype := named_dtype(fields[0]))
        return replace(format, scales=StripFloats(dtype)) if "by_strip" in described else format
    if name not in [*INT_FORMATS]:
        return None
    stepped = ("uint8*step", "int8*step") if size != WHOLE_ROW else ()
    zeros = *_FLOATS, *stepped, "uint4", "uint8", *range(1 << INT_FORMATS[name])
    allowed: list[Any] = [(*_FLOATS, *stepped), zeros, (*_FLOATS, NO_OFFSET.value)]
    if any(field not in each for field, each in zip(fields, allowed, strict=True)):
        return None
    scale, zero, offset = map(_read_field, fields)
    return Format(name, INT_FORMATS[name], size, scale, zero, offset)


def _read_field(name: Any) -> Field:
    if not isinstance(name, str):
        return Fixed(int(name))
    return _FIELDS.get(name) or Floats(named_dtype(name))
