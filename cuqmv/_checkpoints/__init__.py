"""Opening the files that weights come in."""

import os
from pathlib import Path

from cuqmv._checkpoints import gguf, safetensors, saved, tools
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import CheckpointError
from cuqmv._checkpoints.finding import find_files, kind_of
from cuqmv._checkpoints.fusing import fuse_entries
from cuqmv._checkpoints.quantizing import quantized_entries
from cuqmv._checkpoints.saving import save
from cuqmv._checkpoints.settings import read_config
from cuqmv._devices import resolve

__all__ = ["CheckpointError", "load", "save"]


def load(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    fuse: bool = False,
    format: str | None = None,
) -> Checkpoint:
    """Open a model as a mapping from names to tensors.

    `path` is a GGUF file or any part of a split one, a safetensors file, an index of shards, or a
    folder. safetensors may be from `save`, GPTQ, AWQ, compressed-tensors, MLX or HQQ, or plain; a
    quantized layer is then `<layer>.weight`.

    Each look-up reads the file and gives a new QuantizedWeight, or an array for a float tensor,
    on `device`: 'cpu', 'cuda', 'cuda:1', or None for the current GPU if there is one. The keys of a
    GGUF, or of config.json, are in `.metadata`. A bad file raises CheckpointError, and so does
    looking up a tensor of an unsupported type.

    With `fuse`, each layer's Q, K and V come as one FusedWeight in place of their parts, named
    `attn_qkv.weight` or `qkv_proj.weight`, and its gate and up as `ffn_gate_up.weight` or
    `gate_up_proj.weight`. Their biases come as a tuple, under the same name with `.bias`.

    With a `format`, float matrices are quantized as they are looked up.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; it must be a string or a path")
    target = resolve(device)
    files = find_files(Path(path).absolute())
    first, kind = files[0], kind_of(files[0])
    if kind == "gguf":
        metadata, entries, files = gguf.read(first)
    else:
        header, tensors = (
            safetensors.read_index(first) if kind == "index" else safetensors.read_files(files)
        )
        files += {tensor.file for tensor in tensors.values()}
        if saved.VERSION_KEY in header:
            metadata, entries = saved.read(first, header, tensors)
            if not metadata and (beside := read_config(first.path.parent, "config.json")):
                metadata = dict(beside.as_written)
        else:
            config, entries = tools.read(first.path.parent, tensors)
            metadata = header | config
    if format is not None:
        entries |= quantized_entries(entries, format)
    entries = fuse_entries(entries) if fuse else entries
    return Checkpoint(metadata, entries, target, {file.path for file in files})
