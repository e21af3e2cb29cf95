"""The steps of a layer of experts: two products, and for many tokens a sort and a weighted sum."""

from cuqmv._arrays import FLOAT32, DType, ceil_div, number
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu import grouping
from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.product import Part, ProductSteps, Routed, gated_works, plain_work
from cuqmv._backends.gpu.staging import Rows, Staging, padded_rows
from cuqmv._backends.gpu.steps import TURNSTILES, StepList
from cuqmv._backends.operations.product import Mixture
from cuqmv._plan import chosen, grouped
from cuqmv._plan.batching import batch_tokens
from cuqmv._plan.work import Store, Work, terms
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_CHUNK_BYTES = 900 << 20  # The most scratch memory. More tokens go in chunks, which share it.
_COMBINING_THREADS = 128


def add_mixture(op: Mixture, placement: Placement, facts: Facts, steps: StepList) -> None:
    _MixtureSteps(op, placement, facts, steps).add()


def combining_kernel(rows: DType, result: DType, facts: Facts) -> Kernel:
    return Kernel("experts/combine.cuh", f"combine<{number(rows)}, {number(result)}, {facts.card}>")


class _MixtureSteps:
    def __init__(self, op: Mixture, placement: Placement, facts: Facts, steps: StepList) -> None:
        self.op, self.placement, self.facts, self.steps = op, placement, facts, steps
        self.dtype, self.choices = op.x.dtype, op.ids.shape[-1]
        self.experts, self.channels, self.hidden = op.weights[2].shape
        self.whole = Staging(op, placement, steps)
        self.norm = self.whole.norm(op.eps, op.is_settled)
        self.parts = [
            Part(i, w, self.whole.addend(f"biases {i}")) for i, w in enumerate(op.weights)
        ]

    def add(self) -> None:
        y = self.whole.result("out 0")
        if plans := self._plans_for_few():
            self._add_few(*plans, y)
        else:
            self._add_chunks(y)
        self.whole.finish()

    def _plans_for_few(self) -> tuple[chosen.ChosenPlan, chosen.ChosenPlan] | None:
        """Those of gate and up and of down, if kernels_cu/matvec/chosen.cuh can do the layer."""
        op, (gate_up, *others, down) = self.op, self._works(1)
        if others or self.facts.override.batch_rank is not None:
            return None
        tokens, bound = op.x.rows, op.invariant_up_to
        works = gate_up._replace(norms=bool(op.gain)), down._replace(result=op.results[0].dtype)
        first, second = (
            chosen.choose(
                work._replace(tokens=bound or tokens, experts=0, is_invariant=bool(bound)),
                self.experts,
                self.choices,
                self.facts,
            )
            for work in works
        )
        return (first.with_tokens(tokens), second.with_tokens(tokens)) if first and second else None

    def _add_few(self, gate_up: chosen.ChosenPlan, down: chosen.ChosenPlan, y: Rows) -> None:
        op, dtype, staging = self.op, self.dtype, Staging(self.op, self.placement, self.steps)
        x, routed = self._x(staging), Routed(self._routes(staging), 1, 0)
        residual, weights = staging.addend("residual"), staging.addend("expert_weights")
        product = ProductSteps(
            self.facts, self.steps, x, dtype, op.x.rows, None, routed, self.norm, residual
        )
        hidden = padded_rows(self.steps, gate_up.rows + 1, self.hidden, dtype.itemsize)
        ys = {0: hidden, 1: hidden}
        self._launch(gate_up, product.problem(x, self.parts[:2], ys, op.activation), weights)
        if dtype == FLOAT32:
            hidden = staging.split(hidden, gate_up.rows, self.hidden)
        self._launch(down, product.problem(hidden, self.parts[2:], {2: y}, None), weights)

    def _launch(
        self, plan: chosen.ChosenPlan, problem: structs.Problem, weights: structs.Addend
    ) -> None:
        turnstiles = self.steps.address(TURNSTILES) if plan.takes_turns else 0
        arguments = structs.ChosenArguments(turnstiles, problem, weights, plan.schedule)
        self.steps.add(plan.launch, arguments)

    def _x(self, staging: Staging) -> Rows:
        return staging.aligned("x") if self.op.gain else staging.operands(padded=False)

    def _routes(self, staging: Staging) -> structs.Routes:
        ids, id_bytes = staging.rows("ids"), self.op.ids.dtype.itemsize
        routes = grouping.ungrouped(ids, self.choices, id_bytes, self.experts)
        routes.drops = True
        return routes

    def _add_chunks(self, y: Rows) -> None:
        tokens = self.op.x.rows
        most = max(_CHUNK_BYTES // self._token_bytes(), 1)
        size = ceil_div(tokens, ceil_div(tokens, most))
        bound = self.op.invariant_up_to
        works = self._works(min(bound, most) if bound else size)
        batch = batch_tokens(works, bound is not None, self.facts)
        # An ungrouped row's plan depends on the number of rows, so one token's serves all.
        work = works[0]._replace(batch_tokens=batch)
        planned = None if not bound else work.tokens if batch else self.choices
        for first in range(0, tokens, size):
            with self.steps.lending_scratch():
                self._add_chunk(range(first, min(first + size, tokens)), work, planned, y)

    def _token_bytes(self) -> int:
        """At most, with every array staged."""
        size, operands = self.dtype.itemsize, terms(self.dtype)
        apart = len(self._works(1)) > 2
        row = self.hidden * (size * operands + 8 * apart) + 4 * self.channels + 128
        return int(self.choices * row + 2 * size * self.op.x.shape[-1] + 4 * self.channels)

    def _works(self, tokens: int) -> tuple[Work, ...]:
        rows = tokens * self.choices
        first = gated_works(self.parts[:2], self.dtype, rows, self.experts)
        down = plain_work(self.parts[2:], self.dtype, rows, self.experts)._replace(store=Store.BARE)
        return *(work._replace(scatters=False) for work in first), down._replace(gathers=False)

    def _add_chunk(self, tokens: range, work: Work, planned: int | None, y: Rows) -> None:
        op, steps, dtype, rows = self.op, self.steps, self.dtype, len(tokens) * self.choices
        staging = Staging(op, self.placement, steps, tokens)
        x, routes, batch = self._x(staging), self._routes(staging), work.batch_tokens
        weights, residual = staging.addend("expert_weights"), staging.addend("residual")
        positions = steps.scratch(4 * rows) if batch else 0
        if batch:
            grouping.add_grouping(routes, work._replace(tokens=rows), positions, self.facts, steps)

        hidden = padded_rows(steps, rows, self.hidden, dtype.itemsize)
        routed = Routed(routes, self.choices, batch, scatters=False)
        gate_up = ProductSteps(self.facts, steps, x, dtype, rows, planned, routed, self.norm)
        gate_up.add_gated(self.parts[:2], hidden, dtype, str(op.activation))

        if dtype == FLOAT32:
            hidden = staging.split(hidden, rows, self.hidden)
        routed = Routed(routes, 1, batch, gathers=False, scatters=False, is_settled=True)
        y = y._replace(address=y.address + tokens.start * y.token_stride)
        # The GEMM has so many rows that their size counts. It rounds them as `linear` would.
        row_type = dtype if batch * terms(dtype) > grouped.ROWS else FLOAT32
        results = padded_rows(steps, rows, self.channels, row_type.itemsize)
        down = self.parts[2]._replace(bias=structs.Addend())
        ProductSteps(self.facts, steps, hidden, dtype, rows, planned, routed).add(
            [down], [results], Store.BARE, row_type
        )

        blocks = ceil_div(self.channels, _COMBINING_THREADS * structs.COMBINED_CHANNELS)
        arguments = structs.CombineArguments(
            routes=routes,
            positions=positions,
            rows=results.address,
            row_stride=results.token_stride,
            weights=weights,
            bias=self.parts[2].bias,
            residual=residual,
            y=y.address,
            token_stride=y.token_stride,
            channel_stride=y.element_stride,
            channels=self.channels,
            token_blocks=blocks,
        )
        launch = Launch(
            combining_kernel(row_type, op.results[0].dtype, self.facts),
            blocks * len(tokens),
            _COMBINING_THREADS,
            _COMBINING_THREADS * structs.TERM_BYTES,
            self.facts.uses_pdl,
        )
        steps.add(launch, arguments)
