"""The gated delta net's plans: what a sequence remembers, and the launches that use it."""

from typing import NamedTuple

import numpy as np

from cuqmv._arrays import DType

SIZES = 32, 64, 96, 128  # Of a head's keys, and of its values.
TAPS = 4
STEP_TOKENS = 4  # A pass of up to so many rows is a step, and a longer one a prompt.
TENTATIVE_TOKENS = 8  # The most from the start of a step to the end of the tentative ones after it.

_LOG_TOKENS = 12
HISTORY_TOKENS = 16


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
    def memory(self) -> DType:
        """What one sequence remembers. A GPU orders the matrix's elements in its own way."""
        keys, values = self.key_size, self.value_size
        update = [("k", "f4", keys), ("u", "f4", values), ("decay", "f4"), ("", "V28")]
        head = [("matrix", "f4", (keys, values)), ("log", update, _LOG_TOKENS)]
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
    if not 0 < layout.key_heads <= layout.value_heads or layout.value_heads % layout.key_heads:
        return (
            f"the delta net has {layout.value_heads} value heads; they must be a multiple of its "
            f"{layout.key_heads} key heads"
        )
    return None
