"""From the description of a call to its steps. Running, replaying and `warmup` all start here."""

import ctypes
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from cuqmv._arrays import FLOAT32, DType, ceil_div, number
from cuqmv._backends.call import Call
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu.layouts import Placement, WeightLayout, merged_axes
from cuqmv._backends.gpu.staging import Rows, Staging, strided
from cuqmv._backends.gpu.steps import TURNSTILES, StepList, Steps, TensorMap
from cuqmv._backends.gpu.tiled import ORDER_AT, gain_at
from cuqmv._formats.act_order import sources_at
from cuqmv._formats.format import TILE_K
from cuqmv._formats.tile_layout import count_strips
from cuqmv._plan.choice import Choice, Plan, choose, for_fewer_tokens, grouping_bytes, with_x_source
from cuqmv._plan.gemm import X_ROW_BYTES, GemmPlan
from cuqmv._plan.work import Store, Work, XSource, terms
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_MAX_SEGMENTS = 3  # Each adds its whole code to the kernel.
_MOST_WINDOW = 16384  # The columns that one block reorders.
_NORM_WARPS = 8
_MOST_TOKENS = 1 << 30  # Kernels count rows in an int, and a float32 token has two.

# It lies past every strip, and allows the GEMM's shortcut.
_UNUSED_PART = structs.Part(first_strip=2**31 - 1, channel_stride=2)


class _Part(NamedTuple):
    number: int  # Among the call's weights.
    w: WeightLayout
    bias: structs.Addend
    y: Rows


_Segment = Sequence[_Part]  # Parts that the kernels see as one weight.


@lru_cache(maxsize=1024)
def prepare(call: Call, placement: Placement, facts: Facts) -> Steps:
    """A pure function of a call of layouts. Its slots are the call's arrays, `tiles i` and
    `tables i` for each weight, and those of steps.py."""
    steps = StepList()
    if call.x is None:
        _add_dequantizing(call, steps)
    else:
        _Product(call, placement, facts, steps).add()
    return steps.done()


class _Product:
    def __init__(self, call: Call, placement: Placement, facts: Facts, steps: StepList) -> None:
        self.call, self.facts, self.steps = call, facts, steps
        self.tokens = call.results[0].rows
        if self.tokens > _MOST_TOKENS:
            raise ValueError(f"the result has {self.tokens} rows; on a GPU the limit is 2**30")
        self.staging = Staging(call, placement, steps)
        self.norm = structs.Norm()
        if call.gain:
            self.x = self.staging.aligned("x")
            self.norm = structs.Norm(
                gain=self.staging.aligned("gain").address,
                gain_type=structs.NUMBER_TYPES[str(number(call.gain.dtype))],
                k=call.gain.size,
                eps=call.eps,
            )
        else:
            self.x = self.staging.operands(padded=any(w.order is not None for w in call.weights))
        self.biases = [self.staging.addend(f"bias {i}") for i in range(len(call.weights))]
        self.residual = self.staging.addend("residual")
        self.activation = structs.ACTIVATION_NUMBERS.get(call.activation or "", 0)

    def add(self) -> None:
        call, dtype = self.call, self.call.results[0].dtype
        ys = [self.staging.result(slot) for slot in call.outputs]
        if call.activation and not call.is_gated:
            self._multiply(ys, Store.ACTIVATED, dtype)
        elif not call.is_gated:
            # Routed kernels have no registers for what they do not need.
            is_bare = call.ids and len(ys) == 1 and not (any(call.biases) or call.residual)
            self._multiply(ys, Store.BARE if is_bare else Store.LINEAR, dtype)
        elif len(set(map(_kind, call.weights))) == 1:
            self._multiply(ys * 2, Store.GATED, dtype)
        else:  # A block multiplies only one format and order, so these sums have to meet in memory.
            size, n = call.results[0].size, call.results[0].shape[-1]
            sums = [Rows(self.steps.scratch(4 * size), 4 * n, 4) for _ in call.weights]
            self._multiply(sums, Store.LINEAR, FLOAT32)
            self._add_gate(sums[0], sums[1], ys[0])
        self.staging.finish()

    def _multiply(self, ys: Sequence[Rows], store: Store, result: DType) -> None:
        each = zip(self.call.weights, self.biases, ys, strict=True)
        waiting = list(_arrange([_Part(i, *fields) for i, fields in enumerate(each)]))
        while waiting:
            segments = waiting.pop(0)
            works = tuple(self._work(segment, store, result) for segment in segments)
            reorders, norms = segments[0][0].w.order is not None, self.call.gain is not None
            works = with_x_source(works, reorders, norms, self.facts)
            if choice := choose(works, self.facts):
                self._add_launch(for_fewer_tokens(choice, self.tokens, self.facts), segments)
            else:
                assert len(segments) > 1, f"no plan fits {works[0]} on {self.facts}"
                waiting += [[segment] for segment in segments]

    def _work(self, segment: _Segment, store: Store, result: DType) -> Work:
        w = segment[0].w
        return Work(
            w.format,
            self.call.x.dtype,
            min(self.call.invariant_up_to or self.tokens, _MOST_TOKENS),
            strips=sum(count_strips(part.w.shape[-2:]) for part in segment),
            k=w.shape[-1],
            experts=w.shape[0] if self.call.ids else 0,
            store=store,
            result=result,
        )

    def _add_launch(self, choice: Choice, segments: Sequence[_Segment]) -> None:
        first, x, scatter = choice.plans[0], self.x, structs.Scatter()
        if first.work.x_source is XSource.SCATTERED:
            scatter = self._scatter(segments[0][0])
        elif first.work.x_source is XSource.PREPARED:
            x = self._normed if self.call.gain else x
            x = x if segments[0][0].w.order is None else self._add_reordering(x, segments[0][0])
        routes = self._add_routing(first) if self.call.ids else structs.Routes()
        jobs: list[Any] = []
        maps = []
        for plan, segment in zip(choice.plans, segments, strict=True):
            problem = structs.Problem(
                x=x.address,
                x_stride=x.token_stride,
                tokens=self.tokens,
                k=plan.work.k,
                parts=self._parts(segment),
                residual=self.residual,
                routes=routes,
                scatter=scatter,
                norm=self.norm,
                activation=self.activation,
            )
            if isinstance(plan, GemmPlan):
                if plan.box_rows:  # The map is the first member of a job's arguments.
                    hole = self.steps.hole(sum(map(ctypes.sizeof, jobs)), x.address)
                    shape = self.tokens * plan.work.terms, plan.work.k
                    maps.append(TensorMap(hole, x.token_stride, shape, plan.box_rows))
                source = structs.XArguments(box_bytes=X_ROW_BYTES * plan.box_rows)
                jobs.append(
                    structs.GemmArguments(x_source=source, problem=problem, schedule=plan.schedule)
                )
            else:
                turnstiles = self.steps.address(TURNSTILES) if plan.takes_turns else 0
                jobs.append(
                    structs.MatvecArguments(
                        turnstiles=turnstiles, problem=problem, schedule=plan.schedule
                    )
                )
        arguments = structs.segments(jobs)
        self.steps.add(choice.launch, arguments, tuple(maps), choice.plans)

    def _parts(self, segment: _Segment) -> tuple[structs.Part, ...]:
        parts, first_strip = [], 0
        for index, w, bias, y in segment:
            parts.append(
                structs.Part(
                    tiles=self.steps.address(f"tiles {index}"),
                    channels=w.shape[-2],
                    first_strip=first_strip,
                    gain=self.steps.address(f"tables {index}") + gain_at(self.call.x.dtype),
                    y=y.address,
                    token_stride=y.token_stride,
                    channel_stride=y.element_stride,
                    bias=bias,
                )
            )
            first_strip += count_strips(w.shape[-2:])
        return *parts, *[_UNUSED_PART] * (structs.MAX_PARTS - len(parts))

    def _scatter(self, part: _Part) -> structs.Scatter:
        positions = self.steps.address(f"tables {part.number}") + ORDER_AT
        return structs.Scatter(positions=positions, k=part.w.k)

    @cached_property
    def _normed(self) -> Rows:
        """From a step of its own, which all launches that need it share."""
        dtype, stride = self.call.x.dtype, ceil_div(self.call.gain.size, 8) * 16
        normed = Rows(self.steps.scratch(self.tokens * terms(dtype) * stride), stride, 2)
        arguments = structs.NormalizeArguments(
            norm=self.norm,
            x=self.x.address,
            normed=normed.address,
            x_stride=self.x.token_stride,
            normed_stride=normed.token_stride,
        )
        kernel = Kernel("utility/normalize.cuh", f"normalize<{number(dtype)}, {self.facts.card}>")
        launch = Launch(kernel, self.tokens, 32 * _NORM_WARPS, 4 * _NORM_WARPS, self.facts.uses_pdl)
        self.steps.add(launch, arguments)
        return normed

    def _add_reordering(self, x: Rows, part: _Part) -> Rows:
        """Gives x in the order of the weight's stored columns."""
        rows, pieces = self.tokens * terms(self.call.x.dtype), ceil_div(part.w.shape[-1], 8)
        reordered = Rows(self.steps.scratch(rows * pieces * 16), pieces * 16, 2)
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

    def _add_routing(self, plan: Plan) -> structs.Routes:
        """The GEMM needs its tokens grouped by expert first."""
        ids, experts = self.call.ids, plan.work.experts
        routes = structs.Routes(
            ids=self.steps.address("ids"),
            token_stride=ids.strides[0],
            choice_stride=ids.strides[1],
            choices=ids.shape[1],
            id_bytes=ids.dtype.itemsize,
            experts=experts,
            rows_per_token=self.tokens // self.call.x.rows,
        )
        if isinstance(plan, GemmPlan):
            routes.order = self.steps.scratch(4 * self.tokens)
            routes.batches = self.steps.scratch(structs.BATCH_BYTES * plan.token_tiles)
            arguments = structs.GroupArguments(
                routes=routes,
                rows=self.tokens,
                tile_tokens=plan.tile_tokens,
                tiles=plan.token_tiles,
            )
            kernel = Kernel("utility/group_by_expert.cuh", "group_by_expert")
            self.steps.add(Launch(kernel, 1, 1024, grouping_bytes(experts)), arguments)
        return routes

    def _add_gate(self, gate: Rows, up: Rows, y: Rows) -> None:
        result = self.call.results[0]
        arguments = structs.GateArguments(
            gate=gate.address,
            up=up.address,
            y=y.address,
            token_stride=y.token_stride,
            channel_stride=y.element_stride,
            tokens=self.tokens,
            channels=result.shape[-1],
            activation=self.activation,
        )
        kernel = Kernel("utility/gate.cuh", f"gate<{number(result.dtype)}>")
        self.steps.add(Launch.of_threads(kernel, result.size), arguments)


def _kind(w: WeightLayout) -> tuple[tuple[int | None, int], str]:
    """A launch has one order of x, and a segment of it one format."""
    return (w.order, w.shape[-1]), w.format.cuda


def _arrange(parts: Sequence[_Part]) -> Iterator[list[_Segment]]:
    """The segments of each launch."""
    groups: dict[object, dict[str, list[_Part]]] = {}
    for part in parts:
        order, format = _kind(part.w)
        groups.setdefault(order, {}).setdefault(format, []).append(part)
    for by_format in groups.values():
        segments = [run for same in by_format.values() for run in _runs(same, structs.MAX_PARTS)]
        yield from _runs(segments, _MAX_SEGMENTS)


def _runs(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _add_dequantizing(call: Call, steps: StepList) -> None:
    """The result is new, and so contiguous."""
    (w,), (dense,), ids = call.weights, call.results, call.ids
    arguments = structs.DequantizeArguments(
        tiles=steps.address("tiles 0"),
        dense=steps.address("out 0"),
        rows=dense.rows,
        channels=w.shape[-2],
        k=w.shape[-1],
        dense_k=w.k,
    )
    if ids:
        arguments.ids = strided(steps.address("ids"), merged_axes(ids.shape, ids.strides))
        arguments.id_bytes = ids.dtype.itemsize
    if w.order is not None:
        arguments.sources = steps.address("tables 0") + ORDER_AT + sources_at(w.k)
    kernel = Kernel("utility/dequantize.cuh", f"dequantize<{w.format.cuda}, {number(dense.dtype)}>")
    steps.add(Launch.of_threads(kernel, 4 * dense.rows * ceil_div(w.shape[-1], TILE_K)), arguments)
