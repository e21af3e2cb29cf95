"""Qwen2 and Qwen2.5: a Llama with biases on Q, K and V, whose later layers may have a window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from cuqmv._models.architectures.llama import Llama
from cuqmv._models.config import Config


class Qwen2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    INTERLEAVED_IN_GGUF = False

    def read_window(self, c: Config) -> int | None:
        """The window of those layers that have one."""
        return c.count("sliding_window", None) if c.get("use_sliding_window", bool) else None

    def read_windows(self, c: Config, sliding: list[bool]) -> list[int | None]:
        window = self.read_window(c)
        first = c.get("max_window_layers", int)
        sliding = sliding or [index >= first for index in range(self.layers)]
        return [window if slides else None for slides in sliding]

    def read_biases(self, c: Config) -> tuple[bool, bool, bool]:
        return True, False, False
