"""The tokenizer and the processors that a pipeline needs beside its model."""

import os
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from transformers import AddedToken, PreTrainedTokenizer, pipelines

from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.gguf_tokens import GgufTokens
from cuqmv._checkpoints.loading import load
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.tokenizer.gguf_vocabulary import GgufVocabulary

_PARTS = "tokenizer", "feature_extractor", "image_processor", "video_processor", "processor"


def find(task: str, source: str, given: Collection[str]) -> dict[str, Any]:
    """Arguments of transformers' `pipeline`. `source` is a GGUF, a folder or a name."""
    kind = pipelines.check_task(task)[1]["impl"]
    kind = pkgutil.resolve_name(kind) if isinstance(kind, str) else kind
    # A pipeline's flag is None for a part that it takes only if the model has one.
    wanted = [
        p for p in _PARTS if getattr(kind, f"_load_{p}", False) is not False and p not in given
    ]
    if "tokenizer" in wanted and os.path.isfile(source):
        keys = Settings(File(Path(source)), load(source, device="cpu").metadata)
        return {"tokenizer": GgufTokenizer(keys)}
    if "feature_extractor" in wanted:  # `pipeline` looks for its settings beside the config.
        wanted.append("config")
    return dict.fromkeys(wanted, source)


class GgufTokenizer(PreTrainedTokenizer):
    """It gives the ids of llama.cpp. transformers' own reading of a GGUF often gives others."""

    def __init__(self, keys: Settings) -> None:
        self._vocabulary = own = GgufVocabulary(keys)
        self._tokens, self._added = GgufTokens(keys), frozenset(own.added)
        super().__init__(
            added_tokens_decoder={
                token.id: AddedToken(word, special=token.special, rstrip=token.rstrip)
                for word, token in own.added.items()
            },
            special_tokens_pattern="bos" if own.opening else None,
            chat_template=own.templates or None,
            model_input_names=["input_ids", "attention_mask"],
            padding_side="left",
            **own.words,
        )

    @property
    def vocab_size(self) -> int:
        return len(self._tokens.words)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._tokens.ids)

    def save_pretrained(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError("a GGUF's tokenizer cannot be saved; take it from the original model")

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        """The base class has already cut out the added tokens."""
        ids = self._vocabulary.encode_without(text, self._added, True)
        return [self._tokens.words[id] for id in ids]

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._tokens.ids.get(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self._tokens.words[index]

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return "".join(self._vocabulary.decode(ids, special=not skip_special_tokens))
