"""From the description of a call to its steps. Running, replaying and `warmup` all start here."""

from functools import lru_cache

from cuqmv._arrays import ceil_div, number
from cuqmv._backends.call import Call
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu import grouping
from cuqmv._backends.gpu.layouts import Placement, merged_axes
from cuqmv._backends.gpu.mixture import add_mixture
from cuqmv._backends.gpu.product import Part, Product, Routed, plain_work
from cuqmv._backends.gpu.router import add_routing
from cuqmv._backends.gpu.staging import Staging, strided
from cuqmv._backends.gpu.steps import StepList, Steps
from cuqmv._backends.gpu.tiled import ORDER_AT
from cuqmv._formats.act_order import sources_at
from cuqmv._formats.fields import TILE_K
from cuqmv._plan.batching import batch_tokens
from cuqmv._plan.work import Store
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_MOST_TOKENS = 1 << 30  # Kernels count rows in an int, and a float32 token has two.


@lru_cache(maxsize=1024)
def prepare(call: Call, placement: Placement, facts: Facts) -> Steps:
    """A pure function of a call of layouts. Its slots are the call's arrays, `tiles i` and
    `tables i` for each weight, and those of steps.py."""
    steps = StepList()
    if call.x is None:
        _add_dequantizing(call, steps)
        return steps.done()
    if (tokens := call.results[0].rows) > _MOST_TOKENS:
        raise ValueError(f"the result has {tokens} rows; on a GPU the limit is 2**30")
    add = add_routing if call.router else add_mixture if call.mix else _add_product
    add(call, placement, facts, steps)
    return steps.done()


def _add_product(call: Call, placement: Placement, facts: Facts, steps: StepList) -> None:
    staging, result = Staging(call, placement, steps), call.results[0]
    reorders = any(w.order is not None for w in call.weights)
    x = staging.aligned("x") if call.gain else staging.operands(padded=reorders)
    parts = [Part(i, w, staging.addend(f"bias {i}")) for i, w in enumerate(call.weights)]
    norm, residual = staging.norm(), staging.addend("residual")
    routed = _add_routes(call, parts, staging, facts, steps) if call.ids else None
    planned = call.invariant_up_to and min(call.invariant_up_to, _MOST_TOKENS)
    product = Product(facts, steps, x, call.x.dtype, result.rows, planned, routed, norm, residual)
    ys = [staging.result(slot) for slot in call.outputs]
    if call.is_gated:
        product.add_gated(parts, ys[0], result.dtype, str(call.activation))
    elif call.activation:
        product.add(parts, ys, Store.ACTIVATED, result.dtype, call.activation)
    else:  # Routed kernels have no registers for what they do not need.
        is_bare = routed and len(ys) == 1 and not (any(call.biases) or call.residual)
        product.add(parts, ys, Store.BARE if is_bare else Store.LINEAR, result.dtype)
    staging.finish()


def _add_routes(
    call: Call, parts: list[Part], staging: Staging, facts: Facts, steps: StepList
) -> Routed:
    ids, experts = call.ids, call.weights[0].shape[0]
    routes = grouping.ungrouped(staging.rows("ids"), ids.shape[1], ids.dtype.itemsize, experts)
    works = tuple(plain_work([part], call.x.dtype, ids.size, experts) for part in parts)
    if batch := batch_tokens(works, False, facts):
        grouping.add_grouping(routes, works[0]._replace(batch_tokens=batch), 0, facts, steps)
    return Routed(routes, ids.size // call.x.rows, batch)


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
