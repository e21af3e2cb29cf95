"""Weights whose codes are E4M3 floats: the codes that they may hold, and their tiled scales."""

from dataclasses import replace

from cuqmv._arrays import namespace, row_slices
from cuqmv._formats.fields import WHOLE_ROW, Floats, StripFloats
from cuqmv._formats.format import STRIP_CHANNELS, Format
from cuqmv._formats.plain import Plain


def check_codes(plain: Plain) -> Plain:
    """Gives its argument, unless that holds E4M3's NaN, for which no decoder has a case."""
    if plain.format.is_fp8:
        codes = plain.streams["codes"]
        for rows in row_slices(len(codes), plain.shape[-1], namespace(codes)):
            if (is_nan := codes[rows] & 0x7F == 0x7F).any():
                row, column = divmod(int(is_nan.argmax()), codes.shape[1])
                raise ValueError(
                    f"row {rows.start + row} holds E4M3's NaN in column {column}; "
                    "weights must be finite"
                )
    return plain


def tiled_format(plain: Plain) -> Format:
    """Scales of blocks are kept once for each strip: a float32 for every 128 codes of each row
    would add over 3%. Picking rows can break up the blocks, so the scales themselves decide."""
    format = plain.format.by_row
    if not (format.is_fp8 and isinstance(format.scales, Floats)) or format.group_size == WHOLE_ROW:
        return format
    n, stream = plain.shape[-2], plain.streams["scales"]
    scales = stream.reshape(-1, n, stream.shape[1])
    if (scales[:, ::STRIP_CHANNELS].repeat(STRIP_CHANNELS, axis=1)[:, :n] != scales).any():
        return format
    return replace(format, scales=StripFloats(format.scales.dtype))
