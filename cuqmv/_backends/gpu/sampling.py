"""The steps of sampling, and the twins of its structs in kernels_cu/sampling/."""

from cuqmv._arrays import ceil_div
from cuqmv._backends.gpu.layouts import Placement
from cuqmv._backends.gpu.steps import StepList
from cuqmv._backends.operations.sample import Sample
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Int, Struct, constant, twin

_SAMPLE_THREADS = constant("kSampleThreads", 256)
_THREAD_LOGITS = constant("kThreadLogits", 8)
_CUT_OFF_THREADS = constant("kCutOffThreads", 1024)
_RUN_LOGITS = constant("kRunLogits", 128)
_CUT_OFF_BYTES = constant("sizeof(CutOffMemory)", 16524)


@twin()
class SampleArguments(Struct):
    logits: Address
    least: Address
    sampling: Address
    starts: Address
    seats: Address
    ids: Address
    mailboxes: Address
    best: Address
    finished: Address
    tokens: Int
    rows: Int
    sequence_rows: Int
    vocabulary: Int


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


def kernels(facts: Facts) -> tuple[Kernel, Kernel]:
    cut_off = Kernel("sampling/cut_off.cuh", f"cut_off<{facts.card}>")
    return cut_off, Kernel("sampling/sample.cuh", f"sample<{facts.card}>")


def add_sampling(op: Sample, _: Placement, facts: Facts, steps: StepList) -> None:
    (cut_off, sample), rows, vocabulary = kernels(facts), op.logits.rows, op.logits.shape[2]
    assert rows <= _SAMPLE_THREADS, "one thread reports each row's token"
    shared = {slot: steps.address(slot) for slot in ("logits", "sampling", "seats")}
    shared |= {"rows": rows, "sequence_rows": op.logits.shape[1], "vocabulary": vocabulary}
    shared["least"] = steps.scratch(4 * rows) if op.cuts_off else 0
    if op.cuts_off:
        runs = ceil_div(vocabulary, _RUN_LOGITS)
        scratch = {"finished": steps.scratch(8 * rows), "run_peaks": steps.scratch(4 * rows * runs)}
        blocks = rows * ceil_div(32 * runs, _CUT_OFF_THREADS)
        launch = Launch(cut_off, blocks, _CUT_OFF_THREADS, _CUT_OFF_BYTES, facts.uses_pdl)
        steps.add(launch, CutOffArguments(**shared, **scratch))
    arguments = SampleArguments(
        starts=steps.address("starts"),
        ids=steps.address("ids"),
        mailboxes=steps.address("out 0"),
        finished=steps.address("state 0"),
        best=steps.address("state 0") + 8,
        tokens=op.tokens,
        **shared,
    )
    blocks = rows * ceil_div(vocabulary, _SAMPLE_THREADS * _THREAD_LOGITS)
    steps.add(Launch(sample, blocks, _SAMPLE_THREADS, 4, facts.uses_pdl), arguments)
