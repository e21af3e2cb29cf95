"""The step that chooses each token's experts: see kernels_cu/experts/route.cuh."""

from cuqmv._arrays import ceil_div, number
from cuqmv._backends.gpu import arguments as structs
from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.staging import Staging
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.route import Route
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch

_LANE_SLOTS = 4, 8, 32  # A kernel has registers for so many logits in each lane.
_FEW_TOKENS = 32  # Up to here a warp has one logit, which is the soonest done.


def add_routing(op: Route, placement: Placement, facts: Facts, steps: StepList) -> None:
    """The results are new, and so contiguous."""
    staging, tokens, (rows, k) = Staging(op, placement, steps), op.x.rows, op.router.shape
    x, router, norm = (
        staging.aligned("x"),
        staging.aligned("router"),
        staging.norm(op.eps, op.is_settled),
    )
    norm.k, experts, choices = k, op.experts, op.choices
    tile_tokens, warp_experts = (1, 1) if tokens <= _FEW_TOKENS else (8, 4)
    tiles = ceil_div(tokens, tile_tokens)
    norm.is_settled = op.is_settled and not staging.has_copied
    # A few logits come soonest if their rows of the router are spread over all SMs.
    warps = min(ceil_div(tokens * rows, facts.processors), structs.MOST_ROUTER_WARPS)
    tile_blocks = ceil_div(rows, warps * warp_experts) + bool(op.gain) + 1
    slots = next(count for count in _LANE_SLOTS if 32 * count >= experts)
    arguments = structs.RouteArguments(
        x=x.address,
        router=router.address,
        x_stride=x.token_stride,
        router_stride=router.token_stride,
        norm=norm,
        bias=staging.addend("bias"),
        scales=staging.addend("scales"),
        logits=steps.scratch(structs.POST_BYTES * tokens * (rows + 1)),
        ids=steps.address("out 0"),
        weights=steps.address("out 1"),
        tokens=tokens,
        experts=experts,
        rows=rows,
        choices=choices,
        first_shared=op.shared_ids.start,
        shared=len(op.shared_ids),
        tile_blocks=tile_blocks,
        is_sigmoid=op.scoring == "sigmoid",
        normalizes=op.normalizes,
    )
    gain = number(op.gain.dtype) if op.gain else "void"
    types = f"{number(op.x.dtype)}, {number(op.router.dtype)}, {gain}"
    name = f"route<{types}, {tile_tokens}, {warp_experts}, {slots}, {facts.card}>"
    shared = 8 * warps * choices
    threads, kernel = 32 * warps, Kernel("experts/route.cuh", name)
    steps.add(Launch(kernel, tiles * tile_blocks, threads, shared, facts.uses_pdl), arguments)
