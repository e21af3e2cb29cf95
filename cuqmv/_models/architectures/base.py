"""What every architecture has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeAlias

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.config import Config
from cuqmv._models.layers.network import Block, Network
from cuqmv._models.layers.records import MtpParts
from cuqmv._models.tensors import Tensors

Progress: TypeAlias = Callable[[str, int, int], object]  # What is being done, how much, of all.

_MTP = re.compile(r"(^|\.)(mtp\.fc|nextn\.eh_proj)\.")
_TRUNK = re.compile(r"(^blk|model\.layers)\.0\.")


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Whether it has a head for multi-token prediction."""
    return any(map(_MTP.search, checkpoint))


def has_trunk(checkpoint: Checkpoint) -> bool:
    """Whether it has the model's own layers, which a file of only an MTP head lacks."""
    return any(map(_TRUNK.search, checkpoint))


class Architecture(ABC):
    """Its constructor reads every setting, so a bad one is refused before any weight is read."""

    DEFAULTS: ClassVar[Mapping[str, Any]]  # Those of its config in transformers.
    # Parts of the names in a file, and what transformers renames them to.
    RENAMED: ClassVar[Mapping[str, str]] = {}
    # Patterns for the whole names of tensors that a text does not need, such as a vision tower's.
    PASSED_OVER: ClassVar[tuple[str, ...]] = ()

    trained_length: int  # With RoPE scaling, the length that the scaling is meant for.
    embedding_scale: float = 1
    logit_cap: float | None = None  # A logit x becomes cap * tanh(x / cap).

    @classmethod
    def refuse_variants(cls, settings: Settings) -> None:
        """Those models of the family that are not supported, by a GGUF's keys or config.json's."""
        return

    def __init__(self, c: Config) -> None:
        self.config = c
        self.layers: int = c.count("num_hidden_layers")
        self.width: int = c.count("hidden_size")
        self.eps = c.positive("rms_norm_eps")
        self.tied: bool = c.get("tie_word_embeddings", bool)

    @abstractmethod
    def block(self, t: Tensors, index: int) -> Block:
        """`t` has the tensors of that layer."""

    def gain_offset(self, checkpoint: Checkpoint) -> float:
        """What a norm adds to its stored gain, in safetensors."""
        return 0

    def passed_over(self) -> Iterable[str]:
        """The tensors that `read` leaves."""
        return self.PASSED_OVER

    def tensors(self, checkpoint: Checkpoint, passed_over: Iterable[str]) -> Tensors:
        offset = self.gain_offset(checkpoint)
        return Tensors(checkpoint, self.config, self.RENAMED, passed_over, offset)

    def read_mtp(self, checkpoint: Checkpoint) -> MtpParts | None:
        """From the model's own checkpoint, or from one that has only the head."""
        return None

    def read(self, checkpoint: Checkpoint, progress: Progress) -> Network:
        t, blocks = self.tensors(checkpoint, self.passed_over()), []
        for index in range(self.layers):
            progress("Loading", index, self.layers + 1)
            blocks.append(self.block(t.under(f"model.layers.{index}"), index))
        network = Network(
            t, blocks, self.width, self.eps, self.tied, self.embedding_scale, self.logit_cap
        )
        t.refuse_left_overs()
        progress("Loading", self.layers + 1, self.layers + 1)
        return network
