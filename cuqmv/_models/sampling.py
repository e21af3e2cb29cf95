"""Picking tokens from logits, in NumPy and by kernels_cu/model/pick.cuh and cut_off.cuh."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import Array, ceil_div
from cuqmv._backends.gpu.program import Ready
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import Address, Float, Int, Long, Struct, constant, twin

NOT_FINITE = -1  # In place of a token.

_PICK_THREADS = constant("kPickThreads", 256)
_THREAD_LOGITS = constant("kThreadLogits", 8)
_CUT_OFF_THREADS = constant("kCutOffThreads", 1024)
_CUT_OFF_BYTES = constant("sizeof(CutOffMemory)", 16648)


@twin()
class Sampling(Struct):
    seed: Long
    temperature: Float
    top_p: Float
    top_k: Int  # 0 for all.


@twin()
class PickArguments(Struct):
    logits: Address
    sampling: Address
    start: Address
    ids: Address
    picks: Address
    best: Address
    finished: Address
    tokens: Int
    rows: Int
    vocabulary: Int


@twin()
class CutOffArguments(Struct):
    logits: Address
    sampling: Address
    vocabulary: Int


class Pick(NamedTuple):
    """Each row's token goes into `picks`, at its position. The last becomes the next input."""

    logits: Array  # Of the last of the tokens. They are spoilt.
    sampling: Array  # The bytes of a Sampling.
    cuts_off: bool  # Whether that has a top-k or a top-p.
    start: Array
    ids: Array
    picks: Array  # On the host.
    counters: Array  # uint64 zeros: one for each row, and one more.


def kernels(facts: Facts) -> tuple[Kernel, Kernel]:
    cut_off = Kernel("model/cut_off.cuh", f"cut_off<{facts.card}>")
    return cut_off, Kernel("model/pick.cuh", f"pick<{facts.card}>")


def pick_launches(call: Pick, gpu: Gpu) -> Iterator[Ready]:
    (rows, vocabulary), (cut_off, pick) = call.logits.shape, kernels(gpu.facts)
    logits, sampling, pdl = gpu.address(call.logits), gpu.address(call.sampling), gpu.facts.uses_pdl
    if call.cuts_off:
        yield Ready(
            Launch(cut_off, rows, _CUT_OFF_THREADS, _CUT_OFF_BYTES, pdl),
            CutOffArguments(logits=logits, sampling=sampling, vocabulary=vocabulary),
        )
    arguments = PickArguments(
        logits=logits,
        sampling=sampling,
        start=gpu.address(call.start),
        ids=gpu.address(call.ids),
        picks=call.picks.ctypes.data,
        best=gpu.address(call.counters[1:]),
        finished=gpu.address(call.counters),
        tokens=len(call.ids),
        rows=rows,
        vocabulary=vocabulary,
    )
    blocks = rows * ceil_div(vocabulary, _PICK_THREADS * _THREAD_LOGITS)
    yield Ready(Launch(pick, blocks, _PICK_THREADS, 4, pdl), arguments)


def pick_on_cpu(call: Pick) -> None:
    sampling, end = Sampling.from_buffer_copy(call.sampling), int(call.start[0]) + len(call.ids)
    for position, logits in enumerate(call.logits, end - len(call.logits) + 1):
        call.picks[position] = _pick(logits.astype(np.float64), sampling, position)
    call.start[0], call.ids[0] = end, max(call.picks[end], 0)


def _pick(logits: Array, sampling: Sampling, position: int) -> int:
    if not np.isfinite(logits.max()):
        return NOT_FINITE
    if not sampling.temperature:
        return int(logits.argmax())
    scores = (logits - logits.max()) / sampling.temperature
    ranked = np.sort(scores)[::-1]
    if sampling.top_k:
        ranked = ranked[ranked >= ranked[sampling.top_k - 1]]
    reached = np.cumsum(np.exp(ranked))
    least = ranked[np.searchsorted(reached, sampling.top_p * reached[-1])]
    noise = _gumbel(sampling.seed, position, len(scores))
    return int(np.where(scores >= least, scores + noise, -np.inf).argmax())


def _gumbel(seed: int, position: int, count: int) -> Array:
    """The noise of pick.cuh."""
    ids = np.arange(count, dtype=np.uint64)
    bits = _mix(_mix(np.array([seed]).astype(np.uint64)) + (position << 32 | ids))
    return -np.log(-np.log1p(-((bits >> 32) + 0.5) / 2**32))


def _mix(bits: Array) -> Array:
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31
