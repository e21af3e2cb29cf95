"""A network with its arrays, and the operations of a pass over some tokens."""

import ctypes
from collections.abc import Sequence

import numpy as np

from cuqmv._arrays import FLOAT32, Array
from cuqmv._models.attention import STEP_TOKENS
from cuqmv._models.layers.network import Network
from cuqmv._models.passes import Memory, Pass
from cuqmv._models.runner import Operation
from cuqmv._models.sampling import Pick, Sampling
from cuqmv._runtime.device import Device
from cuqmv._runtime.queue import Queue

PIECE_TOKENS = 1024  # The most in one pass. It bounds the memory, and fills the GEMM.


class Decoder:
    def __init__(self, network: Network, context: int, device: Device, queue: Queue) -> None:
        self._network, self.context, self.vocabulary = network, context, network.vocabulary
        self._memory = Memory(network.states, context, min(context, PIECE_TOKENS), device)
        # This pass is never run. It allocates the buffers and tables that later ones borrow.
        self._x = network(Pass(self._memory, self._memory.rows))
        self.input = self._memory.input
        self.logits = device.empty((STEP_TOKENS, self.vocabulary), FLOAT32)
        self.sampling = device.empty((ctypes.sizeof(Sampling),), np.uint8)
        self.picks = queue.mailbox(context + 1)
        self._pick_counters = device.upload(np.zeros(STEP_TOKENS + 1, np.uint64))

    def layers(self, tokens: int) -> Sequence[Operation]:
        """From the ids to the residual stream after the last layer."""
        self._network(p := Pass(self._memory, tokens))
        return p.operations

    def head(self, tokens: int, logits: Array) -> Operation:
        """For as many of the last tokens as `logits` has rows."""
        p = Pass(self._memory, len(logits))
        self._network.logits(p, self._x[tokens - len(logits) : tokens], logits)
        (operation,) = p.operations
        return operation

    def pick(self, tokens: int, logits: Array, cuts_off: bool) -> Pick:
        start, ids = self.input[:1], self.input[1 : 1 + tokens]
        return Pick(logits, self.sampling, cuts_off, start, ids, self.picks, self._pick_counters)
