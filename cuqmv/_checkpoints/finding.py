"""From the path that a user gave to the files of a model."""

import re
from pathlib import Path

from cuqmv._checkpoints.files import CheckpointError, File, quoted

_INDEX = ".safetensors.index.json"
_PICKLES = ".bin", ".pt", ".pth", ".ckpt", ".pkl"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)", re.DOTALL)


def find_files(path: Path) -> list[File]:
    """One file, which may be an index or a part of a GGUF, or else all shards of a model.

    Links are not resolved, since in a Hugging Face cache a file's neighbours are beside its link.
    """
    try:
        names = sorted(p.name for p in path.iterdir() if not p.name.startswith("."))
    except (OSError, ValueError):
        return [File(path)]
    for ending, usual in (
        (_INDEX, f"model{_INDEX}"),
        (".safetensors", "model.safetensors"),
        (".gguf", ""),
    ):
        found = [name for name in names if name.lower().endswith(ending)]
        if usual in found:
            return [File(path / usual)]
        if found:
            return _one_model(path, found)
    pickles = [name for name in names if name.lower().endswith(_PICKLES)]
    raise CheckpointError(
        f"{str(path)!r}: the folder has no .safetensors or .gguf file"
        + "".join(f"; {quoted(name)} is a pickle, which is never opened" for name in pickles[:1])
    )


def kind_of(file: File) -> str:
    """'gguf', 'index' or 'safetensors', by content and then by name."""
    with file.open() as stream:
        start = stream.read(32)
    name = file.path.name.lower()
    if start.startswith(b"version https://git-lfs"):
        raise file.error("it is a Git LFS pointer, not the model; fetch that with 'git lfs pull'")
    if start.startswith(b"GGUF") or name.endswith(".gguf"):
        return "gguf"
    if name.endswith(".json"):
        return "index"
    if start[8:9] == b"{":
        return "safetensors"
    if start.startswith((b"PK\3\4", b"\x80")) and not name.endswith(".safetensors"):
        raise file.error("it is a pickle, which is never opened; convert it to safetensors")
    raise file.error(
        f"it starts with {start[:9]!r}, like neither GGUF nor safetensors: "
        "it is another kind of file, or truncated or damaged"
    )


def _one_model(folder: Path, names: list[str]) -> list[File]:
    parts = [_PART.fullmatch(name) for name in names]
    models = {(p[1], p[3], p[4]) if p else name for p, name in zip(parts, names, strict=True)}
    if len(models) > 1:
        raise CheckpointError(
            f"{str(folder)!r}: the folder holds several models, {quoted(names)}; name one file"
        )
    part = parts[0]
    if not part or part[4].lower() == ".gguf":
        return [File(folder / names[0])]
    numbers = range(min(int(part[2]), 1), int(part[3]) + 1)  # Some tools count from 0.
    return [File(folder / f"{part[1]}-{i:05}-of-{part[3]}{part[4]}") for i in numbers]
