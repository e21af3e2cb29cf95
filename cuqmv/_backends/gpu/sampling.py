"""The steps of sampling, and the twins of its structs in kernels_cu/sampling/."""

from cuqmv._arrays import ceil_div
from cuqmv._backends.gpu.layouts import Layout, Placement
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.logits import Cap, Penalize
from cuqmv._backends.operations.look_up import LookUp
from cuqmv._backends.operations.sample import Sample
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, constant, twin

_SAMPLE_THREADS = constant("kSampleThreads", 256)
_THREAD_LOGITS = constant("kThreadLogits", 8)
_LOGIT_THREADS = 512  # For the kernels in which a thread takes one logit.
_LOOK_UP_THREADS = constant("kLookUpThreads", 1024)
_CUT_OFF_THREADS = constant("kCutOffThreads", 1024)
_RUN_LOGITS = constant("kRunLogits", 128)
_CUT_OFF_BYTES = constant("sizeof(CutOffMemory)", 16524)


@twin()
class PassInput(Struct):
    starts: Address
    seats: Address
    ids: Address


@twin()
class Follower(Struct):
    input: PassInput
    rows: Int
    lag: Int
    vocabulary: Int


@twin()
class Acceptance(Struct):
    input: PassInput
    mailboxes: Address
    seen: Address
    draft: Address
    follower: Follower
    seen_stride: Int


@twin()
class SampleArguments(Struct):
    logits: Address
    least: Address
    sampling: Address
    acceptance: Acceptance
    best: Address
    finished: Address
    tokens: Int
    rows: Int
    sequence_rows: Int
    vocabulary: Int
    lag: Int


@twin()
class CutOffArguments(Struct):
    logits: Address
    sampling: Address
    seats: Address
    finished: Address
    run_peaks: Address
    least: Address
    rows: Int
    sequence_rows: Int
    vocabulary: Int


@twin()
class CapArguments(Struct):
    logits: Address
    count: Long
    limit: Float


@twin()
class PenalizeArguments(Struct):
    logits: Address
    sampling: Address
    seats: Address
    seen: Address
    drafts: Address
    first_drafts: Int
    rows: Int
    sequence_rows: Int
    vocabulary: Int
    seen_stride: Int


@twin()
class LookUpArguments(Struct):
    input: PassInput
    texts: Address
    drafts: Address
    tokens: Int
    count: Int


def kernels(facts: Facts) -> list[Kernel]:
    return [_kernel(name, facts) for name in ("cap", "penalize", "cut_off", "sample", "look_up")]


def _kernel(name: str, facts: Facts) -> Kernel:
    return Kernel(f"sampling/{name}.cuh", f"{name}<{facts.card}>")


def _launch(name: str, blocks: int, threads: int, shared_bytes: int, facts: Facts) -> Launch:
    return Launch(_kernel(name, facts), blocks, threads, shared_bytes, facts.uses_pdl)


def _sizes(logits: Layout) -> dict[str, int]:
    return {"rows": logits.rows, "sequence_rows": logits.shape[1], "vocabulary": logits.shape[2]}


def add_cap(op: Cap, _: Placement, facts: Facts, steps: StepList) -> None:
    count = op.results[0].size
    launch = _launch("cap", ceil_div(count, _LOGIT_THREADS), _LOGIT_THREADS, 0, facts)
    steps.add(launch, CapArguments(steps.address("out 0"), count, op.limit))


def add_penalties(op: Penalize, _: Placement, facts: Facts, steps: StepList) -> None:
    (logits,) = op.results
    arguments = PenalizeArguments(
        logits=steps.address("out 0"),
        first_drafts=op.first_drafts,
        seen_stride=op.seen.strides[0],
        **{slot: steps.address(slot) for slot in op.INPUTS},
        **_sizes(logits),
    )
    blocks = logits.rows * ceil_div(logits.shape[2], _LOGIT_THREADS)
    steps.add(_launch("penalize", blocks, _LOGIT_THREADS, 0, facts), arguments)


def add_sampling(op: Sample, _: Placement, facts: Facts, steps: StepList) -> None:
    rows, (sequences, _rows, vocabulary) = op.logits.rows, op.logits.shape
    assert sequences <= _SAMPLE_THREADS, "one thread moves each sequence on"
    shared = {slot: steps.address(slot) for slot in ("logits", "sampling")} | _sizes(op.logits)
    shared["least"] = steps.scratch(4 * rows) if op.cuts_off else 0
    if op.cuts_off:
        runs = ceil_div(vocabulary, _RUN_LOGITS)
        scratch = {"finished": steps.scratch(8 * rows), "run_peaks": steps.scratch(4 * rows * runs)}
        blocks = rows * ceil_div(32 * runs, _CUT_OFF_THREADS)
        launch = _launch("cut_off", blocks, _CUT_OFF_THREADS, _CUT_OFF_BYTES, facts)
        steps.add(launch, CutOffArguments(seats=steps.address("seats"), **shared, **scratch))
    arguments = SampleArguments(
        acceptance=_acceptance(op, steps),
        finished=steps.address("state 0"),
        best=steps.address("state 0") + 8,
        tokens=op.results[0].size // sequences,
        lag=op.lag,
        **shared,
    )
    blocks = rows * ceil_div(vocabulary, _SAMPLE_THREADS * _THREAD_LOGITS)
    steps.add(_launch("sample", blocks, _SAMPLE_THREADS, 4, facts), arguments)


def _acceptance(op: Sample, steps: StepList) -> Acceptance:
    follower = Follower()
    if op.follower:
        input = PassInput(*(steps.address(f"follower {i}") for i in range(3)))
        follower = Follower(input, op.follower[2].size, op.follower_lag, op.follower_vocabulary)
    return Acceptance(
        input=PassInput(*map(steps.address, ("starts", "seats", "out 0"))),
        follower=follower,
        seen_stride=op.seen.strides[0] if op.seen else 0,
        **{slot: steps.address(slot) for slot in ("mailboxes", "seen", "draft") if op.inputs[slot]},
    )


def add_look_up(op: LookUp, _: Placement, facts: Facts, steps: StepList) -> None:
    arguments = LookUpArguments(
        input=PassInput(*map(steps.address, op.INPUTS)),
        texts=steps.address("state 0"),
        drafts=steps.address("out 0"),
        tokens=op.ids.size,
        count=op.results[0].size,
    )
    steps.add(_launch("look_up", 1, _LOOK_UP_THREADS, 4, facts), arguments)
