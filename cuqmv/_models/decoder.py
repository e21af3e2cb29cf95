"""A network with its arrays, and the operations of each kind of pass."""

import ctypes
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cuqmv._arrays import FLOAT32, Array
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.sample import MAILBOX_TOKENS, Sample, Sampling
from cuqmv._models.layers.network import Network
from cuqmv._models.passes import Memory, Pass
from cuqmv._models.state import SLOTS, Store, make_stores
from cuqmv._runtime.device import Device, Gpu
from cuqmv._runtime.queue import Queue

CHUNK_TOKENS = 1024  # The most in one pass. It bounds the memory, and fills the GEMM.
STEP_TOKENS = 4  # The most in a pass that gives logits for all of its tokens.

# On a GPU a pass is padded to one of these sizes, each of which is one graph. Above 32 they follow
# the GEMM's tiles, so the padding costs little.
_SIZES = 1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, *range(256, CHUNK_TOKENS + 1, 128)


class PassKind(NamedTuple):
    rows: int  # The padding comes first, so the last row is always a token.
    runs_layers: bool = True  # Otherwise the pass only ends the one before it.
    logit_rows: int = 0  # So many of the last rows get logits.
    samples: bool = False
    cuts_off: bool = False


class Decoder:
    def __init__(self, network: Network, context: int, device: Device, queue: Queue) -> None:
        self._network, self.context, self.vocabulary = network, context, network.vocabulary
        longest = min(context, CHUNK_TOKENS)
        self.sizes = _SIZES if isinstance(device, Gpu) else range(1, longest + 1)
        self.sizes = self.sizes[: bisect_left(self.sizes, longest) + 1]
        stores = make_stores(network.states, context, device, queue)
        self.stores: list[Store] = list(stores.values())
        self._memory = Memory(stores, self.sizes[-1], device)
        # This pass is never run. It allocates the buffers that later ones borrow.
        self._x = network(Pass(self._memory, self._memory.rows))
        self.input = self._memory.input
        self.logits = device.empty((STEP_TOKENS, self.vocabulary), FLOAT32)
        self.sampling = device.empty((SLOTS, ctypes.sizeof(Sampling)), np.uint8)
        self.mailboxes = queue.mailbox((SLOTS, MAILBOX_TOKENS))
        self._sample_counters = device.upload(np.zeros(STEP_TOKENS + 1, np.uint64))

    def rows_for(self, tokens: int) -> int:
        return self.sizes[bisect_left(self.sizes, tokens)]

    def operations(self, kind: PassKind) -> Iterator[Operation]:
        memory, logits = self._memory, self.logits[: kind.logit_rows]
        if kind.runs_layers:
            self._network(p := Pass(memory, kind.rows))
            yield from p.operations
        if kind.logit_rows:
            yield from self.head(kind.rows, logits)
        if kind.samples:
            yield Sample(
                logits=logits[None],
                sampling=self.sampling,
                starts=memory.starts,
                seats=memory.seats,
                ids=memory.ids,
                tokens=kind.rows,
                cuts_off=kind.cuts_off,
                state=(self._sample_counters,),
                results=(self.mailboxes,),
            )

    def head(self, rows: int, logits: Array) -> list[Operation]:
        """For as many of the pass's last rows as `logits` has."""
        p = Pass(self._memory, len(logits))
        self._network.logits(p, self._x[rows - len(logits) : rows], logits)
        return p.operations
