"""Opening a model, whatever its files."""

import os
import warnings
from pathlib import Path
from typing import Any

from cuqmv._checkpoints.checkpoint import Checkpoint, Contents, Entry
from cuqmv._checkpoints.containers import gguf, safetensors
from cuqmv._checkpoints.containers.finding import find_beside, find_files, kind_of
from cuqmv._checkpoints.experts import stack_entries
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.fusing import fuse_entries
from cuqmv._checkpoints.hub import locate
from cuqmv._checkpoints.matrices import find_unknown_experts
from cuqmv._checkpoints.native import read as saved
from cuqmv._checkpoints.quantizing import quantized_entries
from cuqmv._checkpoints.tools import model as tools
from cuqmv._checkpoints.tools.settings import Folder
from cuqmv._runtime.lookup import DeviceLike, resolve


def load(
    path: str | os.PathLike[str],
    *,
    device: DeviceLike = None,
    fuse: bool = False,
    stack_experts: bool = False,
    format: str | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
) -> Checkpoint:
    """Open a model as a mapping from names to tensors.

    `path` is a GGUF file or any part of a split one, a safetensors file, an index of shards, a
    folder, or a Hugging Face name. safetensors may be from `save`, GPTQ, AWQ, AutoRound,
    compressed-tensors, MLX, HQQ, bitsandbytes, modelopt or gpt-oss, or plain, and may hold FP8. A
    quantized layer is then `<layer>.weight`. A folder with a LoRA adapter beside its weights is
    refused.

    Each look-up reads the file and gives a new QuantizedWeight, or an array for a float tensor,
    on `device`: 'cpu', 'cuda', 'cuda:1', or None for the current GPU if there is one. The keys of a
    GGUF, or of config.json, are in `.metadata`. A bad file raises CheckpointError, and so does
    looking up a tensor of an unsupported type.

    With `fuse`, each layer's Q, K and V come as one FusedWeight in place of their parts, named
    `attn_qkv.weight` or `qkv_proj.weight`, and its gate and up as `ffn_gate_up.weight` or
    `gate_up_proj.weight`. Their biases come as a tuple, under the same name with `.bias`.
    Cross-attention is not fused.

    With `stack_experts`, each layer's quantized experts come as `moe` takes them: a FusedWeight
    named `ffn_gate_up_exps.weight` or `experts.gate_up_proj.weight`, and `ffn_down_exps.weight` or
    `experts.down_proj.weight`.

    With a `format`, the float matrices of linear layers and embeddings are quantized as they are
    looked up. Each comes as (N, K), even if the file holds it as (K, N), as GPT-2's does, and
    experts in one tensor as (E, N, K). It warns if there is nothing to quantize.
    `group_size` and `symmetric` are those of `quantize`. The mixes 'q4_k_m' and 'q5_k_m' give
    more bits to the matrices that need it most.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is {path!r}; it must be a string or a path")
    if format is None and (group_size, symmetric) != (None, None):
        raise ValueError("group_size or symmetric was given without a format; they describe one")
    target = resolve(device)
    metadata, entries, files = read_model(find_files(Path(locate(path)).absolute()))
    if format is not None:
        options = {"group_size": group_size, "symmetric": symmetric}
        entries |= (quantized := quantized_entries(entries, metadata, format, **options))
        if unknown := find_unknown_experts(entries):
            reason = f"{quoted(unknown[0])} stays in float, since its experts' layout is not known"
            warnings.warn(f"format is {format!r}, but {reason}", stacklevel=2)
        elif not quantized:
            reason = f"{os.fspath(path)!r} has no float matrix to quantize; it is read as it is"
            warnings.warn(f"format is {format!r}, but {reason}", stacklevel=2)
    entries = stack_entries(entries, metadata) if stack_experts else entries
    entries = fuse_entries(entries, metadata) if fuse else entries
    return Checkpoint(Contents(metadata, entries, target, frozenset(file.path for file in files)))


def read_model(files: list[File]) -> tuple[dict[str, Any], dict[str, Entry], list[File]]:
    """The metadata, the entries, and every file that they come from."""
    first, kind, index = files[0], kind_of(files[0]), None
    if kind == "gguf":
        return gguf.read(first)
    if kind == "index":
        index = safetensors.read_index(first)
        paths = dict.fromkeys(index.shards.values())
        # Converters copy the index of the model that they started from.
        if not any(map(os.path.lexists, paths)) and (files := find_beside(first)):
            index = None
        else:
            files = [File(path) for path in paths]
    header, tensors = safetensors.read_files(files, index)
    folder = Folder(first.path.parent)
    if saved.VERSION_KEY in header:
        metadata, entries = saved.read(first, header, tensors)
        metadata = metadata or folder.config()
    else:
        entries = tools.read(folder, tensors)
        metadata = header | folder.config()
    return metadata, entries, [first, *files, *folder.files]
