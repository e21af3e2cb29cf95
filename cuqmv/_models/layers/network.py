"""A whole network: the embedding, the blocks, and the output head."""

from collections.abc import Sequence
from typing import Protocol

from cuqmv._arrays import Array
from cuqmv._models.layers.records import Projection
from cuqmv._models.passes import Pass
from cuqmv._models.state import State
from cuqmv._models.tensors import Tensors

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class Block(Protocol):
    @property
    def states(self) -> Sequence[State]:
        """Those of its layers."""

    def __call__(self, p: Pass, x: Array) -> None:
        """Updates the residual stream x in place."""


class Network:
    def __init__(
        self,
        t: Tensors,
        blocks: Sequence[Block],
        width: int,
        eps: float,
        tied: bool,
        embedding_scale: float,
        logit_cap: float | None,
    ) -> None:
        """If `tied`, one matrix may serve as the embedding and the head, under either name."""
        self.states = [state for block in blocks for state in block.states]
        self._blocks, self.width = blocks, width
        self._embedding_scale, self._logit_cap = embedding_scale, logit_cap
        names = [name for name in (_EMBEDDING, _HEAD) if not tied or t.has(name)] or [_EMBEDDING]
        self.embedding = head = t.matrix(names[0], None, width)
        self.vocabulary: int = head.shape[0]
        if len(names) > 1:
            head = t.matrix(_HEAD, self.vocabulary, width)
        self.head = Projection((head,), (t.bias(_HEAD, self.vocabulary, False),))
        self.norm = t.norm("model.norm", width, eps)

    def __call__(self, p: Pass) -> Array:
        """From the pass's ids to the residual stream after the last block."""
        x = p.buffer("x", self.width)
        p.embed(self.embedding, x)
        if self._embedding_scale != 1:
            p.blend(x, (x, None), scale=self._embedding_scale)
        for block in self._blocks:
            block(p, x)
        return x

    def logits(self, p: Pass, x: Array, out: Array) -> None:
        """x is any rows of the residual stream after the last block."""
        p.linear(x, self.head, *self.head.results_in(out), norm=self.norm)
        if self._logit_cap:
            p.cap(out, self._logit_cap)
