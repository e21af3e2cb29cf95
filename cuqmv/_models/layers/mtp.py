"""A layer for multi-token prediction (MTP), as Qwen3.5 has it.

Its row i takes the model's hidden state i and token i + 1, and predicts token i + 2.
"""

from cuqmv._arrays import Array
from cuqmv._models.layers.network import Network
from cuqmv._models.layers.records import MtpParts, Norm, Projection
from cuqmv._models.passes import Pass

# Most of a draft's cost is the output head. Qwen's tokens for English and code all have ids below
# this, so for such texts the head's first rows draft as well as the whole.
COMMON_TOKENS = 96 << 10


class MtpLayer:
    def __init__(self, parts: MtpParts, model: Network) -> None:
        self.states, self.vocabulary = parts.block.states, model.vocabulary
        self._parts, self._model = parts._replace(head=None), model
        self._head = self._common_head = parts.head or model.head
        self.common_tokens = COMMON_TOKENS if self.vocabulary > 2 * COMMON_TOKENS else None
        if self.common_tokens:
            self._set_common_head(self.common_tokens)

    def _set_common_head(self, rows: int) -> None:
        """The head is cut in two, so that no row is held twice. An embedding has to stay whole."""
        whole = self._head
        if whole.parts[0] is self._model.embedding:
            self._common_head = whole.sliced(slice(rows))
            return
        self._head = cut = whole.sliced(slice(rows), slice(rows, None))
        self._common_head = Projection(cut.parts[:1], cut.biases[:1])
        if whole is self._model.head:
            self._model.head = cut

    def read(self, p: Pass, hidden: Array) -> None:
        """Only fills the cache."""
        self._parts.block.attention(p, self._join(p, hidden, self._model.norm))

    def predict(self, p: Pass, hidden: Array | None, logits: Array) -> None:
        """`hidden` has no padding. Without it, the layer goes on from its own last prediction.

        `logits` has one row, of the vocabulary or of the common tokens.
        """
        parts, last = self._parts, p.buffer("mtp last", self._model.width)[:1]
        if hidden is None:
            x = self._join(p, last, parts.norm)
        else:
            x = self._join(p, hidden, self._model.norm, pads=True)
        parts.block(p, x)
        p.blend(last, (x[-1:], None))
        head = self._head if logits.shape[1] == self.vocabulary else self._common_head
        p.linear(last, head, *head.results_in(logits), norm=parts.norm)

    def _join(self, p: Pass, hidden: Array, last_norm: Norm, pads: bool = False) -> Array:
        """The layer sees a hidden state as a head does: after its last norm."""
        parts, width = self._parts, self._model.width
        x, joined = p.buffer("mtp x", width), p.buffer("mtp joined", 2 * width)
        p.embed(parts.embedding or self._model.embedding, x)
        p.blend(joined[:, :width], (x, parts.embedding_norm))
        p.blend(joined[:, width:], (hidden, last_norm), norm=parts.hidden_norm, pads=pads)
        p.linear(joined, parts.projection, x)
        return x
