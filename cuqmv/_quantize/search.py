"""The search for the scale and offset that give each group the least squared error.

A trial rounds a group to the grid `offset + scale * code`. Five means over the group then give its
error, and also the scale and offset that fit those very codes best.
"""

import ctypes
import itertools
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np

from cuqmv._arrays import Array, namespace
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, twin

MOMENTS = Kernel("utility/moments.cuh", "moments")

# A symmetric grid is tried with its end so many steps inside the group's largest magnitude. With
# many levels a step is a small part of the range, so wider grids cost little and may round better.
# By the least number of levels: the first inset, the last, and their spacing.
_INSETS = {64: (-3.0, 0.6, 0.6), 32: (-1.6, 0.8, 0.4), 16: (-1.5, 1.0, 0.25), 0: (-1.0, 1.0, 0.2)}
_TRIAL_SCALES = 14  # For each end of a table.
_TRIAL_ENDS = 4  # The positions of each end of a grid with an offset.
_CACHED_WEIGHTS = 1 << 18  # A CPU's cache holds the temporaries of so many.


@twin()
class MomentsArguments(Struct):
    weights: Address
    offsets: Address
    factors: Address
    moments: Address
    groups: Long
    size: Int
    low: Float
    high: Float
    has_table: Int
    table: Annotated[tuple[float, ...], ctypes.c_float * 16]


class Grid(NamedTuple):
    """Each is an array with a value for each group."""

    scale: Array
    offset: Array


class Groups:
    """float32 `weights` are (groups, size). `levels` are the rising integers that codes stand for:
    all of a range, or the 16 of a table.

    If the lowest is negative, the format is symmetric, and all offsets are 0.
    """

    def __init__(self, weights: Array, levels: Sequence[float], device: Device) -> None:
        self._xp = xp = namespace(weights)
        self._weights = xp.ascontiguousarray(weights.T)  # Sums are then vectorized across groups.
        self._low, self._high, self._device = levels[0], levels[-1], device
        self._table = (
            np.array(levels, np.float32) if levels[-1] - levels[0] >= len(levels) else None
        )
        if self._table is not None:  # The nearest code changes only at multiples of a half.
            halves = np.arange(2 * self._low, 2 * self._high + 1)
            middles = self._table[1:] + self._table[:-1]
            self._nearest = xp.asarray(np.searchsorted(middles, halves, "right").astype(np.uint8))
        self._least, self._most = self._weights.min(axis=0), self._weights.max(axis=0)
        # Errors are relative to this, so that their squares stay in range.
        peak = xp.maximum(self._most, -self._least)
        self._extreme = xp.where(self._most > -self._least, self._most, self._least)
        self._unit, self._tiny = reciprocal(peak), peak * np.float32(2.0**-32)

    def codes(self, steps: Array) -> Array:
        """For weights in units of their scale, the number of the nearest level."""
        xp = self._xp
        if self._table is None:
            return (xp.rint(steps).clip(self._low, self._high) - self._low).astype(np.uint8)
        within = xp.fmin(xp.fmax(steps, self._low), self._high)  # fmin and fmax ignore a NaN.
        return self._nearest[(2 * (within - self._low)).astype(np.int32)]

    def spanning(self, below: float = 0, above: float = 0) -> Grid:
        """The grid whose ends lie so many steps inside the group's extremes."""
        least, most = self._least, self._most
        if self._low < 0:
            # The largest magnitude goes on the side of zero that has one code more.
            return Grid(self._extreme / (self._low - below), 0 * most)
        scale = (most - least) / (self._high + below + above)
        return Grid(scale, least + below * scale)

    def reaching(self, offset: Array) -> Grid:
        """The grid from `offset` to each group's largest weight."""
        return Grid((self._most - offset) / self._high, offset)

    def search(self) -> Grid:
        size, levels = len(self._weights), self._high - self._low + 1
        # A long group with few codes gains by clipping its extremes further. This is in steps.
        reach = max(math.log2(size / 32), 0) * min(levels, 32) ** 0.5 / 9
        # A table's two ends are about equally large, so the largest weight is tried at both.
        if self._table is not None:
            ends = np.outer([self._low, self._high], np.linspace(0.85, 1.2, _TRIAL_SCALES))
            trials = [(self._low - end, 0.0) for end in ends.ravel().tolist()]
        elif self._low < 0:
            first, last, spacing = next(_INSETS[least] for least in _INSETS if levels >= least)
            belows = np.arange(first, last + 1.5 * reach + spacing / 2, spacing).round(3).tolist()
            trials = [(below, 0.0) for below in belows if below]
        else:
            insets = np.linspace(-0.3, 0.45 + reach, _TRIAL_ENDS).tolist()
            trials = list(itertools.product(insets, insets))
        grid = self._least_error(self._refit(self.spanning(*t)) for t in [(0, 0), *trials])
        # A short group on a symmetric grid has had such close trials that more fits gain nothing.
        for _ in range(0 if self._low < 0 and self._table is None and not reach else 2):
            grid = self._refit(grid)[1]
        return grid

    def choose(self, grids: Iterable[Grid]) -> Grid:
        """For each group, the best of these grids as they are."""
        return self._least_error((self._error(grid), grid) for grid in grids)

    def _error(self, grid: Grid) -> Array:
        step = self._step(grid)
        return self._moments(step, grid.offset, fits=False)[4] * (step * self._unit) ** 2

    def _refit(self, grid: Grid) -> tuple[Array, Grid]:
        """The error and the grid, after a least-squares fit to the codes that `grid` gives."""
        step = self._step(grid)
        code, code_squared, miss, miss_code, error = self._moments(step, grid.offset, fits=True)
        if self._low >= 0:
            code_squared = code_squared - code * code
            miss_code, error = miss_code - miss * code, error - miss * miss
        stretch = miss_code / self._xp.maximum(code_squared, np.float32(1e-3))
        offset = grid.offset if self._low < 0 else grid.offset + step * (miss - stretch * code)
        error = (error - stretch * miss_code) * (step * self._unit) ** 2
        return error, Grid(grid.scale * (1 + stretch), offset)

    def _least_error(self, trials: Iterable[tuple[Array, Grid]]) -> Grid:
        """Each group's best grid. A later trial wins only with less error, and so never with
        NaN."""
        trials, where = iter(trials), self._xp.where
        least, best = next(trials)
        for error, grid in trials:
            better = error < least
            least = where(better, error, least)
            offset = where(better, grid.offset, best.offset) if self._low >= 0 else best.offset
            best = Grid(where(better, grid.scale, best.scale), offset)
        return best

    def _step(self, grid: Grid) -> Array:
        """The grid's scale, with 0 replaced by one so small that every code gives the offset."""
        return self._xp.where(grid.scale == 0, self._tiny, grid.scale)

    def _moments(self, step: Array, offset: Array, fits: bool) -> Array:
        """The means of code, code², miss, miss * code and miss², where a miss is a weight's
        rounding error in units of the scale.

        The CPU leaves at 0 those that have no use: all but the last unless the caller `fits` a
        grid to them, and the first and third if the grid is symmetric.
        """
        (size, count), factors = self._weights.shape, reciprocal(step)
        if isinstance(gpu := self._device, Gpu):
            moments = gpu.empty((5, count), np.float32)
            arguments = MomentsArguments(
                weights=gpu.address(self._weights),
                offsets=gpu.address(offset),
                factors=gpu.address(factors),
                moments=gpu.address(moments),
                groups=count,
                size=size,
                low=self._low,
                high=self._high,
                has_table=self._table is not None,
                table=() if self._table is None else tuple(self._table.tolist()),
            )
            gpu.launch(Launch.of_threads(MOMENTS, count), arguments)
            return moments
        sums, at_once = np.zeros((5, count), np.float32), max(_CACHED_WEIGHTS // size, 256)
        for some in (slice(start, start + at_once) for start in range(0, count, at_once)):
            self._add_up(self._weights[:, some], offset[some], factors[some], sums[:, some], fits)
        return np.multiply(sums, 1 / size, out=sums)

    def _add_up(
        self, weights: Array, offset: Array, factors: Array, sums: Array, fits: bool
    ) -> None:
        """The sums of `_moments` on the CPU, where each pass over the weights counts."""
        has_offset = self._low >= 0
        miss = (weights - offset if has_offset else weights) * factors
        if self._table is None:
            code = np.rint(miss)
            code.clip(self._low, self._high, out=code)
        else:
            code = self._table[self.codes(miss)]
        miss -= code
        add_products = partial(np.einsum, "ij,ij->j")
        sums[4] = add_products(miss, miss)
        if fits:
            sums[1], sums[3] = add_products(code, code), add_products(miss, code)
        if fits and has_offset:
            sums[0], sums[2] = code.sum(0), miss.sum(0)


def reciprocal(values: Array) -> Array:
    """1 / values, and 0 where that would overflow."""
    xp = namespace(values)
    return 1 / xp.where(xp.abs(values) < np.float32(2.0**-126), np.float32(np.inf), values)
