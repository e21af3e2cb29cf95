"""What a model needs beside its weights: config, tokenizer, template and generation settings."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.end_tokens import end_tokens
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.native.write import check_metadata
from cuqmv._checkpoints.tools.settings import Folder, Settings

_CONFIG, _TEMPLATES = "config.json", "additional_chat_templates"
_COMPANION = re.compile(
    r"(config|(generation|tokenizer|\w*processor)_config|tokenizer|special_tokens_map|added_tokens"
    r"|vocab|normalizer|tekken|chat_template)\.json|(vocab|merges)\.txt"
    r"|[^.].*\.(jinja|model(\.v\d+)?|spm|tiktoken)",
    re.IGNORECASE,
)


def read(model: Checkpoint, config: Mapping[str, Any] | None) -> dict[str, bytes]:
    """The files for a copy of the model, by name. `config` replaces the model's own."""
    folder = _folder_of(model)
    files = {name: _read(path) for name, path in _find(folder).items()}
    # A file from `save` has its own config, and the one beside it may be another model's.
    is_own = _config_of(model) and Folder(folder).config().items() <= model.metadata.items()
    if config is None and is_own:
        return files
    files.pop(_CONFIG, None)
    if config := model.metadata if config is None else config:
        check_metadata(config)
        files[_CONFIG] = json.dumps(dict(config), indent=2).encode()
    return files


def check_none_is_lost(folder: Path, files: Mapping[str, bytes]) -> None:
    """Another model's file would be overwritten, or else be taken for this model's."""
    for name, path in _find(folder).items():
        if _read(path) != files.get(name):
            raise ValueError(
                f"{str(folder)!r} holds {name!r}, which is not this model's; choose another folder"
            )


def with_end_tokens(model: Checkpoint) -> Mapping[str, Any] | None:
    """Metadata for a single file, which leaves behind the files that name most end tokens.

    It is None if the model's own metadata says all.
    """
    if "model_type" not in model.metadata:
        return None
    settings = Settings(File(_config_of(model) or min(model.files)), model.metadata)
    ends = sorted(end_tokens(settings, _folder_of(model)))
    value = ends[0] if len(ends) == 1 else ends
    if model.metadata.get("eos_token_id") in (ends, value if ends else None):
        return None
    return model.metadata | {"eos_token_id": value}


def _config_of(model: Checkpoint) -> Path | None:
    return next((path for path in model.files if path.name.lower() == _CONFIG), None)


def _folder_of(model: Checkpoint) -> Path:
    """An index may name shards in folders below its own."""
    return min(model.files, key=lambda path: len(path.parts)).parent


def _find(folder: Path) -> dict[str, Path]:
    paths = sorted([*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*")])
    found = (path for path in paths if _COMPANION.fullmatch(path.name) and not path.is_dir())
    named = {path.relative_to(folder).as_posix(): path for path in found}
    return {_CONFIG if name.lower() == _CONFIG else name: path for name, path in named.items()}


def _read(path: Path) -> bytes:
    with File(path).open() as stream:
        return stream.read()
