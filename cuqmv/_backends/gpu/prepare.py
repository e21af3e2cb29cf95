"""From an operation's record to its steps, for the public functions, `warmup` and the models."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cuqmv._arrays import ceil_div, number
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu import grouping
from cuqmv._backends.gpu.attention import add_attention
from cuqmv._backends.gpu.blend import add_blend
from cuqmv._backends.gpu.delta import add_delta
from cuqmv._backends.gpu.layouts import Placement, merged_axes
from cuqmv._backends.gpu.mixture import add_mixture
from cuqmv._backends.gpu.product import Part, ProductSteps, Routed, plain_work
from cuqmv._backends.gpu.router import add_routing
from cuqmv._backends.gpu.sampling import add_cap, add_look_up, add_penalties, add_sampling
from cuqmv._backends.gpu.staging import Staging, strided
from cuqmv._backends.gpu.steps import StepList, Steps
from cuqmv._backends.gpu.tiled import ORDER_AT
from cuqmv._backends.operations.attend import Attend
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.blend import Blend
from cuqmv._backends.operations.delta import Delta
from cuqmv._backends.operations.logits import Cap, Penalize
from cuqmv._backends.operations.look_up import LookUp
from cuqmv._backends.operations.product import Mixture, Product
from cuqmv._backends.operations.route import Route
from cuqmv._backends.operations.rows import Rows
from cuqmv._backends.operations.sample import Sample
from cuqmv._formats.act_order import sources_at
from cuqmv._formats.fields import TILE_K
from cuqmv._plan.batching import batch_tokens
from cuqmv._plan.work import Store
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_MOST_TOKENS = 1 << 30  # Kernels count rows in an int, and a float32 token has two.


@lru_cache(maxsize=1024)
def prepare(op: Operation, placement: Placement, facts: Facts) -> Steps:
    """Plans launches from shapes, strides and dtypes alone: `op` comes from describe().

    The steps' slots are the operation's arrays, its resident arrays, and those of steps.py.
    """
    if not isinstance(op, Rows) and (tokens := op.results[0].rows) > _MOST_TOKENS:
        raise ValueError(f"the result has {tokens} rows; on a GPU the limit is 2**30")
    _ADDING[type(op)](op, placement, facts, steps := StepList())
    return steps.done()


def _add_product(op: Product, placement: Placement, facts: Facts, steps: StepList) -> None:
    staging, result = Staging(op, placement, steps), op.results[0]
    reorders = any(w.order is not None for w in op.weights)
    x = staging.aligned("x") if op.gain else staging.operands(padded=reorders)
    parts = [Part(i, w, staging.addend(f"biases {i}")) for i, w in enumerate(op.weights)]
    norm, residual = staging.norm(op.eps, op.is_settled), staging.addend("residual")
    routed = _add_routes(op, parts, staging, facts, steps) if op.ids else None
    planned = op.invariant_up_to and min(op.invariant_up_to, _MOST_TOKENS)
    product = ProductSteps(
        facts, steps, x, op.x.dtype, result.rows, planned, routed, norm, residual
    )
    ys = [staging.result(slot) for slot in op.outputs]
    if op.is_gated:
        product.add_gated(parts, ys[0], result.dtype, str(op.activation))
    elif op.activation:
        product.add(parts, ys, Store.ACTIVATED, result.dtype, op.activation)
    else:  # Routed kernels have no registers for what they do not need.
        is_bare = routed and len(ys) == 1 and not (any(op.biases) or op.residual)
        product.add(parts, ys, Store.BARE if is_bare else Store.LINEAR, result.dtype)
    staging.finish()


def _add_routes(
    op: Product, parts: list[Part], staging: Staging, facts: Facts, steps: StepList
) -> Routed:
    ids, experts = op.ids, op.weights[0].shape[0]
    routes = grouping.ungrouped(staging.rows("ids"), ids.shape[1], ids.dtype.itemsize, experts)
    works = tuple(plain_work([part], op.x.dtype, ids.size, experts) for part in parts)
    if batch := batch_tokens(works, False, facts):
        grouping.add_grouping(routes, works[0]._replace(batch_tokens=batch), 0, facts, steps)
    return Routed(routes, ids.size // op.x.rows, batch)


def _add_rows(op: Rows, placement: Placement, facts: Facts, steps: StepList) -> None:
    (w,), (dense,), ids, staging = op.weights, op.results, op.ids, Staging(op, placement, steps)
    arguments = structs.DequantizeArguments(
        tiles=steps.address("tiles 0"),
        dense=staging.contiguous_result("out 0"),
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
    steps.add(Launch.of_threads(kernel, 16 * dense.rows * ceil_div(w.shape[-1], TILE_K)), arguments)
    staging.finish()


_ADDING: dict[type[Operation], Callable[[Any, Placement, Facts, StepList], None]] = {
    Product: _add_product,
    Mixture: add_mixture,
    Route: add_routing,
    Rows: _add_rows,
    Attend: add_attention,
    Delta: add_delta,
    Blend: add_blend,
    Cap: add_cap,
    Penalize: add_penalties,
    Sample: add_sampling,
    LookUp: add_look_up,
}
