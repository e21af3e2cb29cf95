"""The step of a Blend, and the twins of its structs in kernels_cu/utility/blend.cuh."""

from cuqmv._arrays import ceil_div, number
from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.blend import Blend
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, constant, twin

_THREADS = constant("kBlendThreads", 512)
_SHARED_BYTES = 4 * 4 * _THREADS // 32  # Each of four norms has a float for each warp.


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
    next_norm: BlendNorm
    seats: Address
    y: Address
    normed_y: Address
    y_stride: Long
    normed_stride: Long
    width: Int
    scale: Float


def kernel(types: str, width: int, facts: Facts) -> Kernel:
    return Kernel("utility/blend.cuh", f"blend<{types}, {ceil_div(width, _THREADS)}, {facts.card}>")


def add_blend(op: Blend, _: Placement, facts: Facts, steps: StepList) -> None:
    y, arrays = op.results[0], op.arrays

    def address(slot: str) -> int:
        return steps.address(slot) if arrays.get(slot) else 0

    def stride(slot: str) -> int:
        return arrays[slot].strides[0] if arrays.get(slot) else 0

    def term(slot: str, norm: BlendNorm) -> BlendTerm:
        return BlendTerm(address(slot), stride(slot), norm)

    norms = [BlendNorm(address(f"gains {i}"), eps) for i, eps in enumerate(op.eps)]
    arguments = BlendArguments(
        first=term("terms 0", norms[0]),
        second=term("terms 1", norms[1]),
        residual=term("residual", BlendNorm()),
        norm=norms[-1],
        next_norm=BlendNorm(address("next_gain"), op.next_eps),
        seats=address("seats"),
        y=address("out 0"),
        normed_y=address("out 1"),
        y_stride=stride("out 0"),
        normed_stride=stride("out 1"),
        width=y.shape[-1],
        scale=op.scale,
    )
    first, second, *_rest = *(number(each.dtype) for each in op.terms), "void"
    own = kernel(f"{first}, {second}, {number(y.dtype)}", y.shape[-1], facts)
    steps.add(Launch(own, y.rows, _THREADS, _SHARED_BYTES, facts.uses_pdl), arguments)
