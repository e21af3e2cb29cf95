"""Turning the keys of a GGUF's architecture into settings, so that none goes unread."""

from collections.abc import Mapping
from typing import Any

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.tools.settings import Settings

WINDOW = "attention.sliding_window"
MOST_LAYERS = 4096  # Lists are made for all layers.


class Keys:
    """The keys of a GGUF's architecture, and what has been made of them so far."""

    def __init__(self, file: File, checkpoint: Checkpoint) -> None:
        self.all, self.checkpoint = Settings(file, checkpoint.metadata), checkpoint
        self.config: dict[str, Any] = {}
        self.origins: dict[str, str] = {}
        self._prefix = f"{self.all.get('general.architecture', str)}."
        self._unused = {key for key in checkpoint.metadata if key.startswith(self._prefix)}

    def name(self, key: str) -> str:
        return self._prefix + key

    def use(self, key: str) -> str:
        """The key's full name. The caller takes care of its meaning."""
        self._unused.discard(self.name(key))
        return self.name(key)

    def copy(self, key: str, setting: str) -> None:
        value = self.all.as_written.get(name := self.use(key))
        self.origins.setdefault(setting, name)
        if value is not None and (key, value) != (WINDOW, 0):
            self.config[setting], self.origins[setting] = value, name

    def count_layers(self) -> int:
        layers: int = self.all.count(self.name("block_count"), most=MOST_LAYERS)
        return layers

    def by_layer(self, key: str) -> list[int]:
        """The key may have a list, or one value for all layers."""
        values, layers = self.all.as_written.get(name := self.use(key)), self.count_layers()
        if not isinstance(values, list):
            return [self.all.count(name)] * layers
        if len(values) != layers or not all(isinstance(value, int) for value in values):
            raise self.all.file.error(
                f"{name} is {quoted(values)}; it must have an integer for each of {layers} layers"
            )
        return values

    def refuse_unused(self, neutral: Mapping[str, Any]) -> None:
        self.all.refuse(self._unused, {self.name(key): v for key, v in neutral.items()})
