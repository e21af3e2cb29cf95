"""From the path that a user gave to the files of a model."""

import re
from pathlib import Path

from cuqmv._checkpoints.containers.gguf_header import read_header
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._checkpoints.hub_names import is_companion

_INDEX = ".safetensors.index.json"
_PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
_ADAPTER = re.compile(r"adapter_config\.json|adapter_model\.(safetensors|bin)", re.IGNORECASE)
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)", re.DOTALL)


def find_files(path: Path) -> list[File]:
    """One file, which may be an index or a shard of a GGUF, or else all shards of a model.

    Links are not resolved, since in a Hugging Face cache a file's neighbours are beside its link.
    """
    try:
        names = _list(path)
    except (OSError, ValueError):
        return [File(path)]
    for ending in _INDEX, ".safetensors", ".gguf":
        if files := _find(path, names, ending):
            _check_no_adapter(path, names, files[0])
            return files
    pickles = [name for name in names if name.lower().endswith(_PICKLES)]
    raise CheckpointError(
        f"{str(path)!r}: the folder has no .safetensors or .gguf file"
        + "".join(f"; {quoted(name)} is a pickle, which is never opened" for name in pickles[:1])
    )


def find_beside(index: File) -> list[File]:
    """The safetensors files that an index would stand for, if it were not another model's."""
    folder, stem = index.path.parent, index.path.name.removesuffix(_INDEX)
    return _find(folder, [name for name in _list(folder) if name.startswith(stem)], ".safetensors")


def kind_of(file: File) -> str:
    """'gguf', 'index' or 'safetensors'. The name counts only where the content says nothing."""
    with file.open() as stream:
        start = stream.read(32)
    name = file.path.name.lower()
    file.check_not_a_pointer(start)
    if start.startswith(b"GGUF"):
        return "gguf"
    is_text = b"\0\0" not in start[:8]  # A header's size is far below 2 ** 48.
    if start[8:9] == b"{" and not (is_text and name.endswith(".json")):
        return "safetensors"
    if name.endswith(".gguf"):
        return "gguf"
    if name.endswith(".json"):
        return "index"
    if start.startswith((b"PK\3\4", b"\x80")) and not name.endswith(".safetensors"):
        raise file.error("it is a pickle, which is never opened; convert it to safetensors")
    raise file.error(
        f"it starts with {start[:9]!r}, like neither GGUF nor safetensors: "
        "it is another kind of file, or truncated or damaged"
    )


def _check_no_adapter(folder: Path, names: list[str], weights: File) -> None:
    """transformers applies an adapter that lies beside the weights. One by itself is only read."""
    adapter = next(filter(_ADAPTER.fullmatch, names), None)
    if adapter and not weights.path.name.lower().startswith("adapter"):
        raise CheckpointError(
            f"{str(folder)!r}: the folder has a LoRA adapter ({quoted(adapter)}), which cuqmv does "
            "not apply; merge it with PEFT's merge_and_unload, or name the file "
            f"{quoted(weights.path.name)} for the model without it"
        )


def _list(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def _find(folder: Path, names: list[str], ending: str) -> list[File]:
    found = [name for name in names if name.lower().endswith(ending)]
    if ending != ".gguf" and f"model{ending}" in found:
        return [File(folder / f"model{ending}")]
    if ending == ".gguf" and len(found) > 1:
        found = [name for name in found if not _is_companion(folder / name)] or found
    return _one_model(folder, found) if found else []


def _is_companion(path: Path) -> bool:
    """Whether a GGUF is no model, but a vision projector, an MTP head, an adapter or an
    importance matrix."""
    if is_companion(path.name):
        return True
    try:
        metadata, _ = read_header(File(path))
    except CheckpointError:
        return False
    kinds = metadata.get("general.type"), metadata.get("general.architecture")
    return any(kind in ("mmproj", "clip", "adapter", "imatrix") for kind in kinds)


def _one_model(folder: Path, names: list[str]) -> list[File]:
    shards = [_SHARD.fullmatch(name) for name in names]
    models = {(p[1], p[3], p[4]) if p else name for p, name in zip(shards, names, strict=True)}
    if len(models) > 1:
        raise CheckpointError(
            f"{str(folder)!r}: the folder holds several models, {quoted(names)}; name one file"
        )
    shard = shards[0]
    if not shard or shard[4].lower() == ".gguf":
        return [File(folder / names[0])]
    numbers = range(min(int(shard[2]), 1), int(shard[3]) + 1)  # Some tools count from 0.
    return [File(folder / f"{shard[1]}-{i:05}-of-{shard[3]}{shard[4]}") for i in numbers]
