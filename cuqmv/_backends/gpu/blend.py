"""The step of a Blend, and the twins of its structs in kernels_cu/utility/blend.cuh."""

from cuqmv._arrays import ceil_div, number
from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.blend import Blend
from cuqmv._plan.shared_memory import on_every_sm
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, constant, twin

_THREADS = constant("kBlendThreads", 512)
_SHARED_BYTES = 3 * 4 * _THREADS // 32  # Each of three norms has a float for each warp.


@twin()
class BlendNorm(Struct):
    gain: Address
    eps: Float


@twin()
class BlendTerm(Struct):
    x: Address
    stride: Long
    norm: BlendNorm


@twin()
class BlendArguments(Struct):
    first: BlendTerm
    second: BlendTerm
    residual: BlendTerm
    norm: BlendNorm
    seats: Address
    y: Address
    y_stride: Long
    rows: Int
    width: Int
    scale: Float


def kernel(types: str, width: int, facts: Facts) -> Kernel:
    return Kernel("utility/blend.cuh", f"blend<{types}, {ceil_div(width, _THREADS)}, {facts.card}>")


def add_blend(op: Blend, _: Placement, facts: Facts, steps: StepList) -> None:
    (y,), inputs = op.results, op.inputs

    def address(slot: str) -> int:
        return steps.address(slot) if inputs.get(slot) else 0

    def term(slot: str, norm: BlendNorm) -> BlendTerm:
        return BlendTerm(address(slot), inputs[slot].strides[0] if inputs.get(slot) else 0, norm)

    norms = [BlendNorm(address(f"gains {i}"), eps) for i, eps in enumerate(op.eps)]
    arguments = BlendArguments(
        first=term("terms 0", norms[0]),
        second=term("terms 1", norms[1]),
        residual=term("residual", BlendNorm()),
        norm=norms[-1],
        seats=address("seats"),
        y=steps.address("out 0"),
        y_stride=y.strides[0],
        rows=y.rows,
        width=y.shape[-1],
        scale=op.scale,
    )
    first, second, *_rest = *(number(each.dtype) for each in op.terms), "void"
    own = kernel(f"{first}, {second}, {number(y.dtype)}", y.shape[-1], facts)
    launch = Launch(own, y.rows, _THREADS, _SHARED_BYTES, facts.uses_pdl)
    steps.add(on_every_sm(launch, facts), arguments)
