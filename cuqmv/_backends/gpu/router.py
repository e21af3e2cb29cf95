"""The steps that choose each token's experts: see kernels_cu/experts/route*.cuh."""

from cuqmv._arrays import ceil_div, number
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.staging import Rows, Staging
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.route import Route
from cuqmv._plan.divisor import divisor
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

FEW_TOKENS = 12  # Up to here a warp has one expert, which is the soonest done.
INVARIANT_TOKENS = 64  # Up to here a token's bits are its own. More take the tensor cores.


def add_routing(op: Route, placement: Placement, facts: Facts, steps: StepList) -> None:
    staging = Staging(op, placement, steps)
    x = staging.aligned("x")
    router = Rows(steps.address("tiles 0"), 0, 0) if op.weights else staging.aligned("router")
    norm = staging.norm(op.eps, op.is_settled)
    norm.k, norm.is_settled = op.x.shape[-1], op.is_settled and not staging.has_copied
    arguments = structs.RouteArguments(
        x=x.address,
        router=router.address,
        x_stride=x.token_stride,
        router_stride=router.token_stride,
        norm=norm,
        bias=staging.addend("bias"),
        corrections=staging.addend("corrections"),
        scales=staging.addend("scales"),
        ids=structs.RouteResult(*staging.result("out 0")),
        weights=structs.RouteResult(*staging.result("out 1")),
        tokens=op.x.rows,
        experts=op.experts,
        rows=op.rows,
        choices=op.choices,
        first_shared=op.shared_ids.start,
        shared=len(op.shared_ids),
        group_size=divisor(op.experts // op.groups),
        groups=op.groups,
        top_groups=op.top_groups,
        is_sigmoid=op.scoring == "sigmoid",
        normalizes=op.normalizes,
        scale=op.scale,
    )
    (_add_few if op.x.rows <= INVARIANT_TOKENS else _add_many)(op, arguments, facts, steps)
    staging.finish()


def _add_few(op: Route, a: structs.RouteArguments, facts: Facts, steps: StepList) -> None:
    tile_tokens, warp_experts, runs = _tile(op)
    # A few logits come soonest if their rows of the router are spread over all SMs.
    warps = min(ceil_div(a.tokens * a.rows, facts.processors), structs.MOST_ROUTER_WARPS)
    a.tile_blocks = ceil_div(a.rows, warps * warp_experts) + bool(op.gain) + 1
    a.logits = steps.scratch(structs.POST_BYTES * a.tokens * 32 * (_slots(op) + 1))
    name = f"route<{_types(op)}, {tile_tokens}, {warp_experts}, {runs}, {_slots(op)}, {facts.card}>"
    kernel, blocks = (
        Kernel("experts/route.cuh", name),
        ceil_div(a.tokens, tile_tokens) * a.tile_blocks,
    )
    steps.add(Launch(kernel, blocks, 32 * warps, warps * _chooser_bytes(op), facts.uses_pdl), a)


def _tile(op: Route) -> tuple[int, int, int]:
    """A warp's tokens and experts, and the runs of 8 columns that a lane loads at once: with few
    tokens, all that its registers hold."""
    if op.x.rows > FEW_TOKENS:
        return 4, 2, 4
    most, runs = 24 // op.x.dtype.itemsize, 4 * ceil_div(op.x.shape[-1], 1024)
    runs = runs if runs <= most else 8
    return (2 if op.x.rows > 1 and runs * op.x.dtype.itemsize <= 16 else 1), 1, runs


def _add_many(op: Route, a: structs.RouteArguments, facts: Facts, steps: StepList) -> None:
    header, tile_tokens, warps = "experts/route_many.cuh", structs.LOGIT_TOKENS, structs.LOGIT_WARPS
    a.tile_blocks = ceil_div(a.rows, structs.LOGIT_ROWS)
    a.logits = steps.scratch(4 * a.tokens * a.rows)
    kernel = Kernel(header, f"find_logits<{_types(op)}, {facts.card}>")
    blocks = ceil_div(a.tokens, tile_tokens) * a.tile_blocks
    shared = 4 * warps * tile_tokens * structs.LOGIT_ROWS
    steps.add(Launch(kernel, blocks, 32 * warps, shared, facts.uses_pdl), a)

    kernel = Kernel(header, f"choose_experts<{number(op.x.dtype)}, {_slots(op)}, {facts.card}>")
    warps = structs.MOST_ROUTER_WARPS
    blocks = ceil_div(a.tokens, warps)
    steps.add(Launch(kernel, blocks, 32 * warps, warps * _chooser_bytes(op), facts.uses_pdl), a)


def _types(op: Route) -> str:
    """Those of x, of the router and of the gain."""
    if op.weights:
        router = f"TiledRouter<{op.weights[0].format.cuda}::Weight>"
    else:
        router = f"DenseRouter<{number(op.router.dtype)}>"
    return f"{number(op.x.dtype)}, {router}, {number(op.gain.dtype) if op.gain else 'NoGain'}"


def _chooser_bytes(op: Route) -> int:
    return structs.CHOOSER_BYTES[_slots(op)]


def _slots(op: Route) -> int:
    return next(count for count in structs.CHOOSER_BYTES if 32 * count >= op.experts)
