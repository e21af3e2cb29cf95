"""`save`, to a file or to a folder."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cuqmv._checkpoints import companions, folders
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.writing import check_parent, is_gguf, write_file


def save(
    path: str | os.PathLike[str],
    mapping: Mapping[str, Any],
    *,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write weights and arrays by name to a file, which `load` reads back exactly.

    The values may be anything that `load` gives, or arrays of any library, on any device.
    `metadata` is anything that JSON can hold, and defaults to that of a mapping from `load`. A
    failure leaves an old file as it was.

    The file is safetensors, or GGUF if its name ends in `.gguf`. A GGUF holds no `int` format and
    no fused weight, and its metadata only numbers, strings and flat lists of them.

    A mapping from `load` may also go to a folder: one that exists, or a path that ends in '/'. That
    gets the model's config, tokenizer, chat template and generation settings too. A single file
    keeps the model's end tokens, as `eos_token_id`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; it must be a string or a path")
    if not isinstance(mapping, Mapping):
        raise TypeError(f"mapping is a {type(mapping).__name__}; it must map names to tensors")
    for name in mapping:
        if not isinstance(name, str):
            raise TypeError(f"a name is {name!r}; it must be a string")
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise TypeError(f"metadata is a {type(metadata).__name__}; it must be a mapping")
    name = os.fspath(path)
    is_folder = os.path.isdir(name) or name.endswith(("/", os.sep))
    if is_folder and isinstance(mapping, Checkpoint):
        _save_folder(Path(name), mapping, metadata)
        return
    if is_folder:
        raise ValueError(
            f"path is the folder {name!r}; it must name a file, unless the mapping is from load"
        )
    if metadata is None and isinstance(mapping, Checkpoint) and not is_gguf(Path(name)):
        metadata = companions.with_end_tokens(mapping)
    write_file(Path(name), mapping, metadata)


def _save_folder(folder: Path, model: Checkpoint, metadata: Mapping[str, Any] | None) -> None:
    check_parent(folder)
    if "general.architecture" in (model.metadata if metadata is None else metadata):
        files = {}  # A GGUF's keys hold all that the other files would.
    else:
        files, metadata = companions.read(model, metadata), {}
    companions.check_none_is_lost(folder, files)
    packed = [name for name, info in model.tensors.items() if folders.is_packed(info)]
    folders.write_folder(folder, model, metadata, packed, files)
