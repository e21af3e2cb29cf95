"""Opening the files that weights come in."""

import os
from pathlib import Path

from cuqmv._checkpoints import gguf
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import CheckpointError
from cuqmv._checkpoints.fusing import fuse_entries
from cuqmv._devices import resolve

__all__ = ["CheckpointError", "load"]


def load(
    path: str | os.PathLike[str], *, device: str | None = None, fuse: bool = False
) -> Checkpoint:
    """Open a GGUF file, or any one part of a split one, as a mapping from names to tensors.

    Each look-up reads the file and gives a new QuantizedWeight, or an array for a float tensor,
    on `device`: 'cpu', 'cuda', 'cuda:1', or None for the current GPU if there is one. The file's
    keys are in `.metadata`. A bad file raises CheckpointError, and so does looking up a tensor of
    an unsupported type.

    With `fuse`, each layer's Q, K and V come as one FusedWeight, `<layer>.attn_qkv.weight`, and its
    gate and up as `<layer>.ffn_gate_up.weight`, in place of their parts. Their biases come as a
    tuple, under the same name with `.bias`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; it must be a string or a path")
    target = resolve(device)
    metadata, entries = gguf.read(Path(path).absolute())
    return Checkpoint(metadata, fuse_entries(entries) if fuse else entries, target)
