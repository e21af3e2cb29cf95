"""The steps of the gated delta net, and the twins of its structs in kernels_cu/delta/."""

from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.delta import Delta
from cuqmv._plan.delta import STEP_TOKENS, plan_prompt, plan_step
from cuqmv._plan.shared_memory import PipelineLayout
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, twin


@twin()
class SequenceRows(Struct):
    data: Address
    sequence_stride: Long
    row_stride: Long


@twin()
class DeltaNet(Struct):
    qkv: SequenceRows
    gate: SequenceRows
    beta: SequenceRows
    alpha: SequenceRows
    conv: Address
    rates: Address
    dt_bias: Address
    gain: Address
    starts: Address
    seats: Address
    base: Address
    offsets: Address
    y: Address
    sequences: Int
    rows: Int
    key_heads: Int
    value_heads: Int
    is_tiled: Int
    is_tentative: Int
    eps: Float


@twin()
class DeltaStepArguments(Struct):
    net: DeltaNet
    blocks_ahead: Int


@twin()
class ChunkArguments(Struct):
    net: DeltaNet
    keys: Address
    factors: Address
    chunks: Int


@twin()
class ScanArguments(Struct):
    chunked: ChunkArguments
    stages: PipelineLayout


def add_delta(op: Delta, placement: Placement, facts: Facts, steps: StepList) -> None:
    (sequences, rows, _), layout = op.qkv.shape, op.layout
    arrays = {
        slot: SequenceRows(steps.address(slot), *array.strides[:2])
        if len(array.shape) == 3
        else steps.address(slot)
        for slot, array in op.inputs.items()
    }
    net = DeltaNet(
        **arrays,
        base=steps.address("state 0"),
        offsets=steps.address("state 1"),
        y=steps.address("out 0"),
        sequences=sequences,
        rows=rows,
        key_heads=layout.key_heads,
        value_heads=layout.value_heads,
        is_tiled=layout.is_tiled,
        is_tentative=op.is_tentative,
        eps=op.eps,
    )
    if rows <= STEP_TOKENS:
        steps.add(plan_step(layout, sequences, facts), DeltaStepArguments(net, facts.processors))
        return
    plan = plan_prompt(layout, sequences, rows, facts)
    keys, factors = steps.scratch(plan.keys_bytes), steps.scratch(plan.factors_bytes)
    chunked = ChunkArguments(net, keys, factors, plan.chunks)
    steps.add(plan.prepare, chunked)
    steps.add(plan.scan, ScanArguments(chunked, plan.stages.layout))
    steps.add(plan.finish, chunked)
