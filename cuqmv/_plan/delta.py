"""The gated delta net's plans: what a sequence remembers, and the launches that use it."""

import math
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import DType, ceil_div
from cuqmv._plan.shared_memory import Pipeline, SharedMemory, on_every_sm, sole_shared_bytes
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel, Launch
from cuqmv._runtime.structs import constant

SIZES = 32, 64, 96, 128  # Of a head's keys, and of its values.
TAPS = constant("kTaps", 4)
HISTORY_TOKENS = constant("kHistoryTokens", 16)
# A pass of up to so many rows is a step, and a longer one a prompt.
STEP_TOKENS = constant("kStepTokens", 4)
# The most tokens from the start of a step to the end of the tentative ones after it.
TENTATIVE_TOKENS = constant("kTentativeTokens", 8)

_LOG_TOKENS = constant("kLogTokens", 12)
_STEP_WARPS = constant("kStepWarps", 8)
_CHUNK_TOKENS = constant("kChunkTokens", 32)
_CHUNK_WARPS = constant("kChunkWarps", 8)
_FACTORS_BYTES = constant("sizeof(ChunkFactors)", 5376)
_STRIP_VALUES = 16
_SCAN_STAGES = 4

# These are for the largest heads, and serve all.
_STEP_SHARED_BYTES = constant("sizeof(StepMemory<HeadSizes<128, 128>>)", 56224)
_PREPARE_SHARED_BYTES = constant("sizeof(PrepareMemory<HeadSizes<128, 128>>)", 26624)


class DeltaLayout(NamedTuple):
    """One layer's sizes."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    is_tiled: bool  # Whether value head h reads key head h % key_heads, or else h // group.

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def channels(self) -> int:
        """Of the convolution: all of q, then k, then v."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def cuda(self) -> str:
        return f"HeadSizes<{self.key_size}, {self.value_size}>"

    @property
    def memory(self) -> DType:
        """What one sequence remembers: see HeadMemory in kernels_cu/delta/arguments.cuh. A GPU
        orders the matrix's elements in its own way."""
        keys, values = self.key_size, self.value_size
        update = [("k", "f4", keys), ("u", "f4", values), ("decay", "f4"), ("", "V28")]
        head: list[Any] = [("matrix", "f4", (keys, values)), ("log", update, _LOG_TOKENS)]
        head += [("committed", "i4"), ("end", "i4"), ("", "V120")]
        history = "history", "f4", (HISTORY_TOKENS, self.channels)
        return np.dtype([("heads", head, self.value_heads), history])


def why_unsupported(layout: DeltaLayout) -> str | None:
    """A clause for an error message, or None if the layout can run."""
    for name, size in ("key", layout.key_size), ("value", layout.value_size):
        if size not in SIZES:
            return f"the delta net's {name} heads have size {size}; it must be one of {SIZES}"
    if layout.taps != TAPS:
        return f"the delta net's convolution has {layout.taps} taps; it must have {TAPS}"
    counts = [layout.key_heads * group for group in range(1, _CHUNK_WARPS + 1)]
    if layout.key_heads < 1 or layout.value_heads not in counts:
        return (
            f"the delta net has {layout.value_heads} value heads; each of its {layout.key_heads} "
            f"key heads must have the same number of them, from 1 to {_CHUNK_WARPS}"
        )
    return None


class PromptPlan(NamedTuple):
    """See kernels_cu/delta/chunk.cuh."""

    prepare: Launch
    scan: Launch
    finish: Launch
    stages: Pipeline
    chunks: int  # Of each sequence.
    keys_bytes: int
    factors_bytes: int


def plan_step(layout: DeltaLayout, sequences: int, facts: Facts) -> Launch:
    name = f"delta_step<{layout.cuda}, {facts.card}>"
    kernel, blocks = Kernel("delta/step.cuh", name), sequences * layout.value_heads
    launch = Launch(kernel, blocks, 32 * _STEP_WARPS, _STEP_SHARED_BYTES, facts.uses_pdl)
    return on_every_sm(launch, facts)


def plan_prompt(layout: DeltaLayout, sequences: int, rows: int, facts: Facts) -> PromptPlan:
    def launch(stage: str, blocks: int, warps: int, shared_bytes: int, extra: str = "") -> Launch:
        kernel = Kernel(f"delta/{stage}.cuh", f"{stage}_chunks<{layout.cuda}, {extra}{facts.card}>")
        return Launch(kernel, blocks, 32 * warps, shared_bytes, facts.uses_pdl)

    chunks, keys_bytes = ceil_div(rows, _CHUNK_TOKENS), 4 * _CHUNK_TOKENS * (layout.key_size + 8)
    key_chunks, value_chunks = (sequences * chunks * heads for heads in layout[:2])
    strips = layout.value_size // _STRIP_VALUES
    consumers = math.gcd(strips, 4)
    memory = SharedMemory(_SCAN_STAGES)
    stages = memory.pipeline(_SCAN_STAGES, keys_bytes + _FACTORS_BYTES)
    # Two blocks on one SM would share its tensor cores, while other SMs stood empty.
    scan_bytes = max(memory.size, sole_shared_bytes(facts))
    scan_blocks = sequences * layout.value_heads * strips // consumers
    return PromptPlan(
        prepare=launch("prepare", key_chunks + value_chunks, _CHUNK_WARPS, _PREPARE_SHARED_BYTES),
        scan=launch("scan", scan_blocks, consumers + 1, scan_bytes, f"{consumers}, "),
        finish=launch("finish", value_chunks, _CHUNK_WARPS, 0),
        stages=stages,
        chunks=chunks,
        keys_bytes=key_chunks * keys_bytes,
        factors_bytes=value_chunks * _FACTORS_BYTES,
    )


def delta_kernels(layout: DeltaLayout, facts: Facts) -> list[Kernel]:
    """All that a layer can need."""
    prompt = plan_prompt(layout, 1, _CHUNK_TOKENS, facts)
    launches = plan_step(layout, 1, facts), prompt.prepare, prompt.scan, prompt.finish
    return [launch.kernel for launch in launches]
