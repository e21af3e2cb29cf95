"""A model's tokenizer, as users hold it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cuqmv._arrays import Array
from cuqmv._checkpoints.extras import import_from_extra
from cuqmv._checkpoints.files import CheckpointError, quoted
from cuqmv._checkpoints.gguf_tokens import KEY
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.arguments import check_ids, check_integer
from cuqmv._models.tokenizer.stopping import check_stop, cut_at
from cuqmv._models.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from cuqmv._models.tokenizer.chat import Chat


class Tokenizer:
    """A model's own, which needs the extra `models`. If its files have none, using it raises."""

    def __init__(self, settings: Settings, folder: Path, size: int) -> None:
        self._settings, self._folder, self._size = settings, folder, size

    def encode(self, text: str, *, bos: bool = True) -> list[int]:
        """Special tokens in the text are recognized. `bos` adds a BOS if the model uses one."""
        if not isinstance(text, str):
            raise TypeError(f"text is a {type(text).__name__}; it must be a string")
        text.encode()  # A lone surrogate gets Python's own error, which gives its position.
        ids = self._vocabulary.encode(text)
        return [*self._vocabulary.opening, *ids] if bos else ids

    def decode(self, ids: Sequence[int] | Array) -> str:
        """The text, with its special tokens."""
        return "".join(self._vocabulary.decode(check_ids(ids, "ids", self._size), special=True))

    def stream(
        self, ids: Iterable[int], stop: Iterable[str] = (), *, continues: bool = False
    ) -> Iterator[str]:
        """The text as its tokens come: in whole characters, and without special tokens.

        It ends before the first of the strings in `stop`, and then takes no more of `ids`. If the
        text `continues` another, its first token keeps the space that SentencePiece gives it.
        """
        words, vocabulary = check_stop(stop), self._vocabulary
        # The text has no special tokens, so a stop string that spells one is found by its id.
        ends = vocabulary.hidden & {vocabulary.added[w].id for w in words if w in vocabulary.added}
        checked = (check_integer(id, "an id in ids", 0, self._size - 1) for id in ids)
        kept = takewhile(lambda id: id not in ends, checked)
        pieces = vocabulary.decode(kept, special=False, continues=continues)
        return cut_at(pieces, words) if words else pieces

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **template_options: Any,
    ) -> list[int]:
        """The ids that ask for the next reply. Each message has a `role` and a `content`.

        `tools` are JSON schemas. `template_options` are the template's own variables, such as
        `enable_thinking`. What a user or a tool wrote stays text, whatever special tokens it
        spells.
        """
        return self._chat.encode(messages, tools, template_options)

    @cached_property
    def _chat(self) -> "Chat":
        if not self._vocabulary.templates:
            raise self._settings.file.error("the model has no chat template")
        import_from_extra("jinja2", "a chat template")
        from cuqmv._models.tokenizer.chat import Chat

        return Chat(self._vocabulary)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        version = import_from_extra("tokenizers", "a tokenizer").__version__
        if not version.startswith("0."):
            raise RuntimeError(
                f"the package tokenizers has version {version}, but cuqmv needs one before 1.0; "
                "install 'tokenizers<1'"
            )
        from cuqmv._models.tokenizer.folder_vocabulary import FolderVocabulary
        from cuqmv._models.tokenizer.gguf_vocabulary import GgufVocabulary

        try:
            if self._settings.get(f"{KEY}model", str, "none") not in ("none", "no_vocab"):
                return GgufVocabulary(self._settings)
            return FolderVocabulary(self._settings, self._folder)
        except CheckpointError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower.
            problem = f"the model's tokenizer is damaged: {quoted(str(error))}"
            raise self._settings.file.error(problem) from error
