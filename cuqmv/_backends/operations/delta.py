"""The gated delta net, with its convolution and its gated norm."""

import ctypes
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuqmv._arrays import Array
from cuqmv._backends.operations.base import Operation, rms_normed
from cuqmv._plan.delta import HISTORY_TOKENS, STEP_TOKENS, TENTATIVE_TOKENS, DeltaLayout

_LENGTH_EPS = 1e-6  # It is added to the squared length of q and of k.


@dataclass(frozen=True, kw_only=True)
class Delta(Operation):
    """q, k and v pass through a causal convolution and SiLU, and q and k get length 1. Then each
    token updates the matrix S of each value head, and reads it:

        S *= exp(rate * softplus(alpha + dt_bias))
        S += k (sigmoid(beta) * (v - S'k))'
        y = rms(S'q / sqrt(key_size)) * gain * silu(gate)

    A pass starts at 0, or where the last one ended. After a step, it may also start anywhere from
    the start of the last step that was not tentative. The bits of a step's token do not depend on
    how the tokens were divided into steps. Any other start raises on the CPU. A GPU serves it if it
    still can, and otherwise gives NaN.

    The inputs are float32. Those of shape (B, T, ...) may have any strides between their rows, but
    the rows of qkv and of the gate must be aligned to 16 bytes. The other arrays are contiguous.
    The result has the gate's shape, and is bfloat16 on a GPU. A row that takes no part gets zeros.

    The state is an array of bytes, and int64 offsets from its start to each slot's `layout.memory`.
    A GPU reads it, the starts, the seats and the weights before the previous kernel has ended, so
    they must have been written before the last launch without PDL.
    """

    INPUTS: ClassVar = {
        **{name: name for name in ("qkv", "gate", "beta", "alpha", "starts", "seats")},
        **{name: name for name in ("conv", "rates", "dt_bias", "gain")},
    }

    layout: DeltaLayout
    qkv: Any  # (B, T, channels)
    gate: Any  # (B, T, value_heads * value_size)
    beta: Any  # (B, T, value_heads)
    alpha: Any  # (B, T, value_heads)
    conv: Any  # (channels, taps): the last tap multiplies the newest token.
    rates: Any  # (value_heads,): -exp(A_log)
    dt_bias: Any  # (value_heads,)
    gain: Any  # (value_size,)
    eps: float
    starts: Any  # (B,) int32, as in Attend.
    seats: Any  # (B, 2) int32, as in Attend.
    is_tentative: bool = False  # Whether a later pass may still go back to before this step.

    def compute(self) -> None:
        (y,), rows = self.results, self.qkv.shape[1]
        is_step, seats = rows <= STEP_TOKENS, self.seats.tolist()
        y[...] = 0
        for b, (start, (slot, padding)) in enumerate(zip(self.starts.tolist(), seats, strict=True)):
            if start == -1 or padding == rows:
                continue
            memory = self._memory(slot)
            heads, end = memory["heads"], start + rows - padding
            matrix = self._matrix_at(heads, start, end)
            if not self.is_tentative:
                heads["matrix"], heads["committed"] = matrix, start
            for row, position in enumerate(range(start, end), padding):
                mixed = self._convolved(memory["history"], self.qkv[b, row], position)
                y[b, row], update = self._advance(matrix, mixed, (b, row))
                if is_step:
                    entry = heads["log"][:, position - heads["committed"][0]]
                    entry["k"], entry["u"], entry["decay"] = update
            if not is_step:
                heads["matrix"], heads["committed"] = matrix, end
            heads["end"] = end

    def _memory(self, slot: int) -> Any:
        (base, offsets), dtype = self.state, self.layout.memory
        data = (ctypes.c_char * dtype.itemsize).from_address(base.ctypes.data + int(offsets[slot]))
        return np.frombuffer(memoryview(data), dtype)[0]

    def _matrix_at(self, heads: Array, start: int, end: int) -> Array:
        if start == 0:
            heads["matrix"] = heads["committed"] = heads["end"] = 0
        first, last = int(heads["committed"][0]), int(heads["end"][0])
        if not first <= start <= last:
            raise ValueError(f"the start is {start}; it must be 0, or from {first} to {last}")
        if self.is_tentative and end - first > TENTATIVE_TOKENS:
            raise ValueError(
                f"a tentative step ends at {end}; it must end by {first + TENTATIVE_TOKENS}"
            )
        matrix = heads["matrix"].copy()
        for entry in heads["log"].T[: start - first]:
            _update(matrix, entry["k"], entry["u"], entry["decay"])
        return matrix

    def _convolved(self, history: Array, inputs: Array, position: int) -> Array:
        history[position % HISTORY_TOKENS] = inputs
        backs = range(min(self.layout.taps, position + 1))
        x = sum(history[(position - i) % HISTORY_TOKENS] * self.conv[:, -1 - i] for i in backs)
        return x / (1 + np.exp(-x))

    def _advance(
        self, matrix: Array, mixed: Array, row: tuple[int, int]
    ) -> tuple[Array, tuple[Array, Array, Array]]:
        """Gives a token's result, and its update of the matrix."""
        layout, heads = self.layout, np.arange(self.layout.value_heads)
        qk, v = np.split(mixed, [2 * layout.key_heads * layout.key_size])
        qk = qk.reshape(2, layout.key_heads, layout.key_size)
        qk = qk / np.sqrt(np.sum(qk * qk, axis=-1, keepdims=True) + _LENGTH_EPS)
        q, k = qk[:, heads % layout.key_heads if layout.is_tiled else heads // layout.group]
        decay = np.exp(self.rates * np.logaddexp(0, self.alpha[row] + self.dt_bias))
        recalled = decay[:, None] * (k[:, None] @ matrix)[:, 0]
        u = (v.reshape(recalled.shape) - recalled) / (1 + np.exp(-self.beta[row]))[:, None]
        _update(matrix, k, u, decay)
        read = (q[:, None] @ matrix)[:, 0] * layout.key_size**-0.5
        gate = self.gate[row]
        y = rms_normed(read, self.gain, self.eps).reshape(-1) * (gate / (1 + np.exp(-gate)))
        return y, (k, u, decay)


def _update(matrix: Array, k: Array, u: Array, decay: Array) -> None:
    matrix *= decay[:, None, None]
    matrix += k[:, :, None] * u[:, None, :]
