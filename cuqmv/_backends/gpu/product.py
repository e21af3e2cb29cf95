"""The steps of one product. Its parts are grouped into segments and launches, and a step that norms
or reorders x may come first."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cuqmv._arrays import FLOAT32, DType, ceil_div, number
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu.layouts import WeightLayout
from cuqmv._backends.gpu.staging import Rows, padded_rows
from cuqmv._backends.gpu.steps import TURNSTILES, StepList, TensorMap
from cuqmv._backends.gpu.tiled import ORDER_AT, gain_at
from cuqmv._formats.tile_layout import count_strips
from cuqmv._plan.choice import Choice, choose, with_tokens, with_x_source
from cuqmv._plan.gemm import X_ROW_BYTES, GemmPlan
from cuqmv._plan.grouped import GroupedPlan
from cuqmv._plan.work import Store, Work, XSource, terms
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_MAX_SEGMENTS = 3  # Each segment adds a whole copy of the product's code to the kernel.
_MOST_WINDOW = 16384  # The columns that one block reorders.
_NORM_WARPS = 8

_UNUSED_PART = structs.Part(first_strip=2**31 - 1)  # It starts past every strip.


class Part(NamedTuple):
    number: int  # This is the part's index among the call's weights.
    w: WeightLayout
    bias: structs.Addend


_Segment = Sequence[Part]  # Parts that the kernels see as one weight.


class Routed(NamedTuple):
    """How a product's rows find their experts: see ByExpert in the kernels."""

    routes: structs.Routes
    rows_per_token: int
    batch_tokens: int
    gathers: bool = True
    scatters: bool = True
    is_settled: bool = False


@dataclass
class ProductSteps:
    facts: Facts
    steps: StepList
    x: Rows  # x holds 16-bit operands, unless it is still to be normed.
    dtype: DType
    tokens: int  # Rows of the result.
    planned_tokens: int | None = None  # Rows get the bits that a call of this many tokens gives.
    routed: Routed | None = None
    norm: structs.Norm = field(default_factory=structs.Norm)
    residual: structs.Addend = field(default_factory=structs.Addend)
    _normings: dict[tuple[int, bool], tuple[Rows, structs.Norm]] = field(default_factory=dict)

    def add(
        self,
        parts: Sequence[Part],
        ys: Sequence[Rows],
        store: Store,
        result: DType,
        activation: str | None = None,
    ) -> None:
        results = {part.number: y for part, y in zip(parts, ys, strict=True)}
        waiting = list(_arrange(parts))
        while waiting:
            segments = waiting.pop(0)
            works = tuple(self._work(s)._replace(store=store, result=result) for s in segments)
            reorders = segments[0][0].w.order is not None
            works = with_x_source(works, reorders, bool(self.norm.gain), self.facts)
            if choice := choose(works, self.facts):
                choice = with_tokens(choice, self.tokens, self.facts)
                self._add_launch(choice, segments, results, activation)
            else:
                assert len(segments) > 1, f"no plan fits {works[0]} on {self.facts}"
                waiting += [[segment] for segment in segments]

    def add_gated(self, parts: Sequence[Part], y: Rows, result: DType, activation: str) -> None:
        if _are_alike(parts):
            self.add(parts, [y, y], Store.GATED, result, activation)
            return
        # A block multiplies only one format and order, so gate and up go to scratch memory, and
        # another kernel joins them.
        n = parts[0].w.shape[-2]
        sums = [Rows(self.steps.scratch(4 * self.tokens * n), 4 * n, 4) for _ in parts]
        self.add(parts, sums, Store.LINEAR, FLOAT32)
        arguments = structs.GateArguments(
            gate=sums[0].address,
            up=sums[1].address,
            y=y.address,
            token_stride=y.token_stride,
            channel_stride=y.element_stride,
            tokens=self.tokens,
            channels=n,
            activation=structs.ACTIVATION_NUMBERS[activation],
        )
        kernel = Kernel("utility/gate.cuh", f"gate<{number(result)}>")
        self.steps.add(Launch.of_threads(kernel, self.tokens * n), arguments)

    def problem(
        self, x: Rows, segment: _Segment, ys: dict[int, Rows], activation: Any
    ) -> structs.Problem:
        """`ys` has a result under the number of each part."""
        return structs.Problem(
            x=x.address,
            x_stride=x.token_stride,
            tokens=self.tokens,
            k=segment[0].w.shape[-1],
            parts=self._parts(segment, ys),
            residual=self.residual,
            routes=self._routes(),
            norm=self.norm,
            activation=structs.ACTIVATION_NUMBERS.get(activation, 0),
        )

    def _work(self, segment: _Segment) -> Work:
        work = plain_work(segment, self.dtype, self.planned_tokens or self.tokens)
        work = work._replace(is_invariant=bool(self.planned_tokens))
        if not (routed := self.routed):
            return work
        work = work._replace(experts=routed.routes.experts, batch_tokens=routed.batch_tokens)
        if not routed.batch_tokens:  # Unsorted rows are all routed alike, so one kernel serves.
            return work
        return work._replace(gathers=routed.gathers, scatters=routed.scatters)

    def _add_launch(
        self, choice: Choice, segments: Sequence[_Segment], ys: dict[int, Rows], activation: Any
    ) -> None:
        first, x, norm, scatter = choice.plans[0], self.x, self.norm, structs.Scatter()
        if first.work.x_source is XSource.SCATTERED:
            scatter = self._scatter(segments[0][0])
        elif first.work.x_source is XSource.NORMED:
            x, norm = self._normed(first.consumers, first.work.defers_factors)
        elif first.work.x_source is XSource.PREPARED:
            x = self._normed(_NORM_WARPS, defers=False)[0] if norm.gain else x
            x = x if segments[0][0].w.order is None else self._add_reordering(x, segments[0][0])
        jobs: list[Any] = []
        maps = []
        for plan, segment in zip(choice.plans, segments, strict=True):
            problem = self.problem(x, segment, ys, activation)
            problem.scatter, problem.norm = scatter, norm
            shared = {"problem": problem, "schedule": plan.schedule}
            if isinstance(plan, GemmPlan):
                if plan.box_rows:  # The map is the first member of a job's arguments.
                    hole = self.steps.hole(sum(map(ctypes.sizeof, jobs)), x.address)
                    shape = self.tokens * plan.work.terms, plan.work.k
                    maps.append(TensorMap(hole, x.token_stride, shape, plan.box_rows))
                source = structs.XArguments(box_bytes=X_ROW_BYTES * plan.box_rows)
                sums = {"partial": self._partial_sums(plan), "handed": self._handed_sums(plan)}
                jobs.append(structs.GemmArguments(x_source=source, **sums, **shared))
            elif isinstance(plan, GroupedPlan):
                jobs.append(structs.GroupedArguments(**shared))
            else:
                turnstiles = self.steps.address(TURNSTILES) if plan.takes_turns else 0
                jobs.append(structs.MatvecArguments(turnstiles=turnstiles, **shared))
        self.steps.add(choice.launch, structs.segments(jobs), tuple(maps), choice.plans)
        for plan, job in zip(choice.plans, jobs, strict=True):
            if isinstance(plan, GemmPlan) and plan.leaves_sums:
                arguments = structs.AddingArguments(job.problem, job.partial, plan.tile_tokens)
                self.steps.add(plan.adding_launch, arguments)

    def _partial_sums(self, plan: GemmPlan) -> structs.PartialSums:
        if not plan.leaves_sums:
            return structs.PartialSums()
        return structs.PartialSums(
            data=self.steps.scratch(plan.partial_bytes),
            sources=plan.block_splits,
            token_tiles=plan.token_tiles,
            strips=plan.work.strips,
            strip_pieces=plan.strip_pieces,
        )

    def _handed_sums(self, plan: GemmPlan) -> structs.HandedSums:
        if not plan.streams:
            return structs.HandedSums()
        flags = self.steps.scratch(8 * plan.launch.blocks)
        return structs.HandedSums(flags=flags, data=self.steps.scratch(plan.handed_bytes))

    def _routes(self) -> structs.Routes:
        if not self.routed:
            return structs.Routes()
        routes = structs.Routes.from_buffer_copy(self.routed.routes)
        routes.rows_per_token = self.routed.rows_per_token
        routes.are_settled = self.routed.is_settled
        return routes

    def _parts(self, segment: _Segment, ys: dict[int, Rows]) -> tuple[structs.Part, ...]:
        parts, first_strip = [], 0
        for index, w, bias in segment:
            parts.append(
                structs.Part(
                    tiles=self.steps.address(f"tiles {index}"),
                    channels=w.shape[-2],
                    first_strip=first_strip,
                    gain=self.steps.address(f"tables {index}") + gain_at(self.dtype),
                    y=ys[index].address,
                    token_stride=ys[index].token_stride,
                    channel_stride=ys[index].element_stride,
                    bias=bias,
                )
            )
            first_strip += count_strips(w.shape[-2:])
        return *parts, *[_UNUSED_PART] * (structs.MAX_PARTS - len(parts))

    def _scatter(self, part: Part) -> structs.Scatter:
        positions = self.steps.address(f"tables {part.number}") + ORDER_AT
        return structs.Scatter(positions=positions, k=part.w.k)

    def _normed(self, warps: int, defers: bool) -> tuple[Rows, structs.Norm]:
        """The normed x, and the norm with the place of any deferred factors. Launches that ask for
        the same share one step."""
        if (warps, defers) in self._normings:
            return self._normings[warps, defers]
        tokens = self.tokens // (self.routed.rows_per_token if self.routed else 1)
        normed = padded_rows(self.steps, tokens * terms(self.dtype), self.norm.k, 2)
        norm = structs.Norm.from_buffer_copy(self.norm)
        norm.factors = self.steps.scratch(4 * tokens) if defers else 0
        arguments = structs.NormalizeArguments(
            norm=norm,
            x=self.x.address,
            normed=normed.address,
            x_stride=self.x.token_stride,
            normed_stride=normed.token_stride,
        )
        name = f"normalize<{number(self.dtype)}, {self.facts.card}, {str(defers).lower()}>"
        kernel = Kernel("utility/normalize.cuh", name)
        self.steps.add(
            Launch(kernel, tokens, 32 * warps, 4 * warps, self.facts.uses_pdl), arguments
        )
        return self._normings.setdefault((warps, defers), (normed, norm))

    def _add_reordering(self, x: Rows, part: Part) -> Rows:
        """Gives x in the order of the weight's stored columns."""
        rows, pieces = self.tokens * terms(self.dtype), ceil_div(part.w.shape[-1], 8)
        reordered = padded_rows(self.steps, rows, part.w.shape[-1], 2)
        window = 8 * ceil_div(pieces, ceil_div(8 * pieces, _MOST_WINDOW))
        windows = ceil_div(8 * pieces, window)
        arguments = structs.ReorderArguments(
            scatter=self._scatter(part),
            x=x.address,
            reordered=reordered.address,
            x_stride=x.token_stride,
            reordered_stride=reordered.token_stride,
            windows=windows,
            window=window,
        )
        kernel = Kernel("utility/reorder.cuh", f"reorder<{self.facts.card}>")
        self.steps.add(
            Launch(kernel, rows * windows, 512, 2 * window, self.facts.uses_pdl), arguments
        )
        return reordered


def plain_work(segment: _Segment, dtype: DType, tokens: int, experts: int = 0) -> Work:
    w, strips = segment[0].w, sum(count_strips(part.w.shape[-2:]) for part in segment)
    return Work(w.format, dtype, tokens, strips, w.shape[-1], experts=experts)


def gated_works(parts: Sequence[Part], dtype: DType, tokens: int, experts: int) -> list[Work]:
    """What `add_gated` would plan."""
    if _are_alike(parts):
        return [plain_work(parts, dtype, tokens, experts)._replace(store=Store.GATED)]
    return [plain_work([part], dtype, tokens, experts) for part in parts]


def _are_alike(parts: Sequence[Part]) -> bool:
    return len({_kind(part.w) for part in parts}) == 1


def _kind(w: WeightLayout) -> tuple[tuple[int | None, int], str]:
    """A launch has one order of x, and a segment of it one format."""
    return (w.order, w.shape[-1]), w.format.cuda


def _arrange(parts: Sequence[Part]) -> Iterator[list[_Segment]]:
    """The segments of each launch."""
    groups: dict[object, dict[str, list[Part]]] = {}
    for part in parts:
        order, format = _kind(part.w)
        groups.setdefault(order, {}).setdefault(format, []).append(part)
    for by_format in groups.values():
        segments = [run for same in by_format.values() for run in _runs(same, structs.MAX_PARTS)]
        yield from _runs(segments, 1 if parts[0].w.has_experts else _MAX_SEGMENTS)


def _runs(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
