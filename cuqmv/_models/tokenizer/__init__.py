"""A model's tokenizer, as users hold it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from cuqmv._arrays import Array
from cuqmv._checkpoints.extras import import_from_extra
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.arguments import check_ids, check_integer


class Tokenizer:
    """A model's own, which needs the extra `models`. If its files have none, using it raises."""

    def __init__(self, settings: Settings, folder: Path, size: int) -> None:
        self._settings, self._folder, self._size = settings, folder, size

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """Special tokens in the text are recognized. `bos` adds a BOS if the model uses one."""
        if not isinstance(text, str):
            raise TypeError(f"text is a {type(text).__name__}; it must be a string")
        text.encode()  # A lone surrogate gets Python's own error, which gives its position.
        ids: list[int] = self._read.tokenizer.encode(text, add_special_tokens=False).ids
        return [*self._read.opening, *ids] if bos else ids

    def decode(self, ids: Sequence[int] | Array) -> str:
        """The text, with its special tokens."""
        ids = check_ids(ids, "ids", self._size)
        return str(self._read.tokenizer.decode(ids, skip_special_tokens=False))

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The text as its tokens come: in whole characters, and without special tokens."""
        checked = (check_integer(id, "an id in ids", 0, self._size - 1) for id in ids)
        pieces: Iterator[str] = self._module.stream(self._read.tokenizer, checked)
        return pieces

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids that ask for the next reply. Each message has a `role` and a `content`."""
        if not isinstance(messages, Sequence) or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise TypeError(
                f"messages is {messages!r:.80}; it must list dicts with a role and a content"
            )
        if not self._read.template:
            raise self._settings.file.error("the model has no chat template")
        text = self._module.render(self._read.template, messages, self._read.words)
        return self.encode(text, bos=False)  # A template writes its own.

    @property
    def _module(self) -> Any:
        return import_from_extra("cuqmv._models.tokenizer.vocabulary", "a tokenizer")

    @cached_property
    def _read(self) -> Any:
        return self._module.read(self._settings, self._folder)
