"""Dense weights to quantized ones, with scales from the search in search.py."""

import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cuqmv._arrays import (
    FLOAT16,
    FLOAT32,
    Array,
    all_true,
    is_float,
    named_dtype,
    namespace,
    row_slices,
)
from cuqmv._formats.bitstream import in_blocks
from cuqmv._formats.fields import NO_OFFSET, TILE_K, WHOLE_ROW, Field, Fixed, Floats, Stepped
from cuqmv._formats.format import (
    FLOAT_FORMATS,
    FORMATS,
    GGML_FORMATS,
    INT_FORMATS,
    Format,
    block_size,
    check_group_size,
)
from cuqmv._formats.plain import Plain
from cuqmv._interop.caller import Caller
from cuqmv._interop.memory import making_room
from cuqmv._quantize.search import Grid, Groups, reciprocal
from cuqmv._runtime.device import Device, Gpu
from cuqmv._weights.weight import QuantizedWeight, check_shape, from_plain

_FLOAT16_MAX = 65504.0
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_MOST_THREADS = 16  # Each holds about 25 MB.


@making_room
def quantize(
    dense: Array, format: str, *, group_size: int | None = None, symmetric: bool | None = None
) -> QuantizedWeight:
    """Quantize an (N, K) or (E, N, K) array of floats, on the device that holds it.

    `format` is one of FORMATS. The int formats (int2 to int6, and int8) take any K, and default to
    groups of 128 with an offset (`symmetric=False`). The q and iq formats fix both, and need K to
    be a multiple of 32, or of 256 if they end in _k or _xs.

    The formats float16 and bfloat16 only round each weight to that type.
    """
    with Caller(dense, "dense") as caller:
        return _quantize(caller.device, caller.view(dense, "dense"), format, group_size, symmetric)


def check_format(format: object, others: Collection[str] = ()) -> str:
    """Gives the format's name in lower case. The names in `others` are accepted too."""
    if not isinstance(format, str):
        raise TypeError(f"format is {format!r}; it must be a name such as 'q4_k'")
    if format.lower() not in (names := [*FORMATS, *others]):
        raise ValueError(f"format is {format!r}; it must be one of {', '.join(names)}")
    return format.lower()


def _quantize(
    device: Device, dense: Array, format: str, group_size: int | None, symmetric: bool | None
) -> QuantizedWeight:
    if not is_float(dense.dtype):
        raise TypeError(f"dense is {dense.dtype}; it must hold floats")
    check_shape(dense.shape, "dense")
    name, k = check_format(format), dense.shape[-1]
    if not isinstance(symmetric, bool | np.bool_ | None):
        raise TypeError(f"symmetric is {symmetric!r}; it must be True or False")
    if name in FLOAT_FORMATS:
        if (group_size, symmetric) != (None, None):
            raise ValueError(f"group_size or symmetric was given; {name} has no groups")
        with device.current():
            return from_plain(_as_floats(dense, FLOAT_FORMATS[name]), device)
    if group_size is not None:
        group_size = check_group_size(group_size, k)

    with device.current():
        rows = dense.reshape(-1, k)
        peak = _find_peak(rows)
        if name in GGML_FORMATS:
            chosen = _ggml_format(name, k, group_size, symmetric, peak)
        else:
            chosen = _int_format(name, group_size or 128, bool(symmetric), peak)

        def round(some: slice) -> dict[str, Array]:
            return _round(rows[some], chosen, device)

        if isinstance(device, Gpu):
            return from_plain(Plain.build(chosen, dense.shape, device.xp, round), device)
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        try:  # NumPy's loops run in parallel.
            return from_plain(Plain.build(chosen, dense.shape, np, round, pool.map), device)
        finally:
            pool.shutdown(cancel_futures=True)  # An interruption does not wait for all slices.


def _as_floats(dense: Array, format: Format) -> Plain:
    xp, rows, dtype = namespace(dense), dense.reshape(-1, dense.shape[-1]), named_dtype(format.name)

    @np.errstate(over="ignore", invalid="ignore")
    def values(some: slice) -> dict[str, Array]:
        rounded = rows[some] if rows.dtype == dtype else rows[some].astype(FLOAT32).astype(dtype)
        finite = xp.isfinite(rounded.astype(FLOAT32))
        if not all_true(finite):
            found = float(rows[some].ravel()[int(finite.ravel().argmin())])
            raise ValueError(f"dense holds {found:g}; every weight must be finite in {format.name}")
        return {"codes": rounded}

    return Plain.build(format, dense.shape, xp, values)


def _find_peak(rows: Array) -> float:
    xp, peak = namespace(rows), 0.0
    for some in row_slices(len(rows), rows.shape[1], xp):
        with np.errstate(over="ignore"):
            if xp is np and rows.dtype == FLOAT16:  # NumPy is slow to convert these.
                largest = float((rows[some].view(np.uint16) & 0x7FFF).max().view(FLOAT16))
            else:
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
        return Format(name, bits, group_size, floats, Fixed(1 << (bits - 1)))
    return Format(name, bits, group_size, floats, Fixed(0), floats)


@np.errstate(over="ignore", invalid="ignore")  # The search drops a trial that overflows.
def _round(rows: Array, format: Format, device: Device) -> dict[str, Array]:
    """Quantizes these rows, and gives the values of each plane."""
    assert isinstance(format.zeros, Fixed)
    xp, (n, k), zero = namespace(rows), rows.shape, format.zeros.value
    size = k if format.group_size == WHOLE_ROW else format.group_size
    weights = in_blocks(rows.astype(FLOAT32), size)
    if k % size:  # A short group fills up with copies of itself.
        weights[:, -1] = weights[:, -1][:, xp.arange(size) % (k % size)]
    weights = weights.reshape(-1, size)

    entries = format.table.entries if format.table else range(1 << format.bits)
    groups = Groups(weights, [entry - zero for entry in entries], device)
    store = _store_floats if isinstance(format.scales, Floats) else _store_stepped
    grid, planes = store(groups, format)
    codes = groups.codes((weights - grid.offset[:, None]) * reciprocal(grid.scale)[:, None])
    planes["codes"] = codes.reshape(n, -1)[:, :k]
    return {name: values.reshape(n, -1) for name, values in planes.items()}


def _store_floats(groups: Groups, format: Format) -> tuple[Grid, dict[str, Array]]:
    """The best grid that the format can hold, and the values of its planes."""
    assert isinstance(format.scales, Floats)
    dtype = format.scales.dtype

    def rounded(grid: Grid) -> Grid:
        return Grid(*(values.astype(dtype).astype(FLOAT32) for values in grid))

    trials = [groups.spanning(), groups.search()]
    if format.offsets != NO_OFFSET:  # A narrow group far from 0 may miss its rounded offset.
        trials.append(groups.reaching(rounded(trials[0]).offset))
    grid = groups.choose(map(rounded, trials))
    planes = {"scales": grid.scale.astype(dtype), "offsets": grid.offset.astype(dtype)}
    return grid, planes


def _store_stepped(groups: Groups, format: Format) -> tuple[Grid, dict[str, Array]]:
    """As _store_floats, for two-level scales. Each group tries the integers next to its ideal
    ones."""
    ideal = groups.search()
    xp, changes = namespace(ideal.scale), [(0, 0), (-1, 0), (1, 0)]
    fields = {"scales": format.scales}
    if format.offsets != NO_OFFSET:
        # A block's offsets share one step, and so one sign. Positive ones are clipped to 0.
        clipped = ideal.offset > 0
        from_zero = groups.reaching(0 * ideal.offset)
        ideal = Grid(*(xp.where(clipped, *pair) for pair in zip(from_zero, ideal, strict=True)))
        changes += [(0, -1), (0, 1), (-1, -1), (1, 1)]
        fields["offsets"] = format.offsets
    levels = [
        _Levels(v, field, format.group_size)
        for v, field in zip(ideal, fields.values(), strict=False)
    ]

    def trial(change: tuple[int, int]) -> Grid:
        values = [level.values(by) for level, by in zip(levels, change, strict=False)]
        return Grid(values[0], values[1] if len(values) > 1 else ideal.offset)

    grid, planes = groups.choose(map(trial, changes)), {}
    for name, level, values in zip(fields, levels, grid, strict=False):
        planes[name], planes[f"{name}_steps"] = level.integers(values), level.steps
    return grid, planes


class _Levels:
    """A Stepped field: a float16 step for each block, chosen for the `wanted` values."""

    def __init__(self, wanted: Array, field: Field, group_size: int) -> None:
        assert isinstance(field, Stepped)
        xp, signed = namespace(wanted), field.integers.signed
        self._top = (1 << (field.integers.bits - signed)) - 1
        self._bottom, self._mask = -self._top * signed, (1 << field.integers.bits) - 1
        blocks = xp.ascontiguousarray(wanted.reshape(-1, TILE_K // group_size).T)
        least, most = blocks.min(axis=0), blocks.max(axis=0)
        ideal = xp.where(most > -least, most, least) / self._top
        steps = ideal.astype(FLOAT16)
        # Steps are often subnormal, and one that rounded far down would clip its largest groups.
        short = xp.abs(steps.astype(FLOAT32)) < xp.abs(ideal)
        self.steps = (steps.view(np.uint16) + short).view(FLOAT16)
        self._step = self.steps.astype(FLOAT32).repeat(TILE_K // group_size)
        self._nearest = xp.rint(wanted * reciprocal(self._step))

    def values(self, change: int) -> Array:
        return (self._nearest + change).clip(self._bottom, self._top) * self._step

    def integers(self, values: Array) -> Array:
        integers = namespace(values).rint(values * reciprocal(self._step)).astype(np.int16)
        return (integers & self._mask).astype(np.uint8)
