"""Writing a model as a folder, without harm to the weights that it may hold already."""

import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cuqmv._checkpoints.checkpoint import Checkpoint, TensorInfo
from cuqmv._checkpoints.containers.safetensors import FLOATS, is_saved
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.loading import load
from cuqmv._checkpoints.writing import replace, write_file

# Under its own name, model.safetensors, transformers would open the file, find none of the tensors
# that it looks for, and give a model of random weights.
WEIGHTS = "cuqmv.safetensors"
_FORMER_WEIGHTS = "model.safetensors"  # In a folder of release 0.1.0.
_ANY_WEIGHTS = re.compile(
    r"[^.].*\.(safetensors|gguf|pt|pth|ckpt|h5|msgpack)(\.index\.json)?"
    r"|(\w+_)?model.*\.bin(\.index\.json)?|adapter_config\.json",
    re.IGNORECASE | re.DOTALL,
)


def is_packed(info: TensorInfo) -> bool:
    return (info.quantized or info.format == "fused") and info.format not in FLOATS.values()


def write_folder(
    folder: Path,
    mapping: Mapping[str, Any],
    metadata: Mapping[str, Any] | None,
    packed: Collection[str],
    files: Mapping[str, bytes],
) -> None:
    """`packed` names the quantized tensors of `mapping`, and `files` go beside the weights.

    The folder does not change until all that it gets has been written.
    """
    folder = folder.resolve()  # Before its parents exist, `new/../model` would seem to be new.
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{str(folder)!r} is a file or a device; it must be a folder")
    earlier = _find_earlier_saves(folder, packed)
    home = next(path for path in (folder, *folder.parents) if path.is_dir())
    with tempfile.TemporaryDirectory(dir=home, prefix=".cuqmv-") as spare:
        write_file(Path(spare, WEIGHTS), mapping, metadata)
        for name, data in files.items():
            Path(spare, name).parent.mkdir(exist_ok=True)
            Path(spare, name).write_bytes(data)
        for name in *files, WEIGHTS:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            replace(Path(spare, name), folder / name)
    if _FORMER_WEIGHTS in earlier:
        (folder / _FORMER_WEIGHTS).unlink()


def _find_earlier_saves(folder: Path, packed: Collection[str]) -> list[str]:
    """Only these may be replaced. Any other weights in the folder are an error."""
    names = sorted(filter(_ANY_WEIGHTS.fullmatch, os.listdir(folder) if folder.is_dir() else ()))
    for name in names:
        if name not in (WEIGHTS, _FORMER_WEIGHTS):
            problem = "which could be loaded in place of this model"
        elif not is_saved(File(folder / name)):
            problem = "whose weights would be lost"
        elif _has_originals(load(folder / name, device="cpu"), packed):
            problem = "whose float weights would be lost"
        else:
            continue
        raise ValueError(f"{str(folder)!r} holds {name!r}, {problem}; choose another folder")
    return names


def _has_originals(old: Checkpoint, packed: Collection[str]) -> bool:
    """Whether the new weights are quantized, where the old are all or partly in float."""
    floats = {name for name, info in old.tensors.items() if not is_packed(info)}
    return bool(packed) and (len(floats) == len(old) or not floats.isdisjoint(packed))
