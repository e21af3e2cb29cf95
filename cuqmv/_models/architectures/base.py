"""What every architecture has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._models.config import Config
from cuqmv._models.layers.network import Block, Network
from cuqmv._models.tensors import Tensors

Progress: TypeAlias = Callable[[str, int, int], object]  # What is being done, how much, of all.


class Architecture(ABC):
    """Its constructor reads every setting, so a bad one is refused before any weight is read."""

    DEFAULTS: ClassVar[Mapping[str, Any]]  # Those of its config in transformers.
    # Parts of the names in a file, and what transformers renames them to.
    RENAMED: ClassVar[Mapping[str, str]] = {}
    # Patterns for the whole names of tensors that a text does not need, such as a vision tower's.
    PASSED_OVER: ClassVar[tuple[str, ...]] = ()

    trained_length: int  # With RoPE scaling, the length that the scaling is meant for.

    def __init__(self, c: Config) -> None:
        self.config = c
        self.layers: int = c.count("num_hidden_layers")
        self.width: int = c.count("hidden_size")
        self.eps = c.positive("rms_norm_eps")
        self.tied: bool = c.get("tie_word_embeddings", bool)

    @abstractmethod
    def block(self, t: Tensors, index: int) -> Block:
        """`t` has the tensors of that layer."""

    def read(self, checkpoint: Checkpoint, progress: Progress) -> Network:
        t, blocks = Tensors(checkpoint, self.config, self.RENAMED, self.PASSED_OVER), []
        for index in range(self.layers):
            progress("Loading", index, self.layers + 1)
            blocks.append(self.block(t.under(f"model.layers.{index}"), index))
        network = Network(t, blocks, self.width, self.eps, self.tied)
        t.refuse_left_overs()
        progress("Loading", self.layers + 1, self.layers + 1)
        return network
