"""Mistral: a Llama with a sliding window, and no biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._models.architectures.llama import Llama
from cuqmv._models.config import Config


class Mistral(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def read_windows(self, c: Config, sliding: list[bool]) -> list[int | None]:
        """With `layer_types`, transformers opens a Mistral as a Ministral, which obeys them."""
        window = c.count("sliding_window", None)
        return [window if slides else None for slides in sliding or [True] * self.layers]

    def read_biases(self, c: Config) -> tuple[bool, bool, bool]:
        return False, False, False
