"""Models of Hugging Face's transformers, with packed weights."""

import os as _os
from pathlib import Path as _Path
from typing import Any as _Any

import torch as _torch

from cuqmv._checkpoints import files as _files
from cuqmv._checkpoints import hub as _hub
from cuqmv._checkpoints import loading as _loading
from cuqmv._checkpoints import mixes as _mixes
from cuqmv._checkpoints.tools import settings as _settings
from cuqmv._interop import frameworks as _frameworks
from cuqmv._runtime import lookup as _lookup
from cuqmv._torch import experts as _experts
from cuqmv._torch import quantizing as _quantizing
from cuqmv._transformers import building as _building
from cuqmv._transformers import example as _example
from cuqmv._transformers import filling as _filling
from cuqmv._transformers import gguf_config as _gguf_config
from cuqmv._transformers import gguf_names as _gguf_names
from cuqmv._transformers import matching as _matching
from cuqmv._transformers import saving as _saving
from cuqmv._transformers import tensors as _tensors

__all__ = ["from_pretrained"]

_FLOATS = _torch.float16, _torch.bfloat16, _torch.float32


def from_pretrained(
    path: str | _os.PathLike[str],
    *,
    format: str | None = None,
    device: _lookup.DeviceLike = None,
    dtype: _frameworks.FloatType | None = None,
    fuse: bool = True,
) -> _Any:
    """A transformers model for inference, whose linear layers, embeddings and experts are packed.

    `path` is anything that `load` reads, or `owner/name` or `owner/name/file.gguf` on the Hugging
    Face Hub. With a `format`, float matrices are quantized as `load` does it, and experts too. The
    model is filled a tensor at a time, and a tensor that is missing or left over is a
    CheckpointError. `device` is that of `load`.

    `dtype` is that of activations and of tensors that stay dense. It defaults to the config's, or
    else to bfloat16 on a GPU and float32 on the CPU. With `fuse`, cuqmv.torch.fuse_ is applied.
    The model's `save_pretrained` writes a folder that this function reads.
    """
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse is {fuse!r}; it must be True or False")
    if dtype is not None:
        dtype = getattr(_torch, _frameworks.number_type(dtype).name)
    path, target = _hub.locate(path), _lookup.resolve(device)
    if target.name != "cpu" and not _torch.cuda.is_available():
        raise RuntimeError(f"device is {target.name}, but this PyTorch has no CUDA; give 'cpu'")
    checkpoint = _loading.load(path, device=target, format=format)
    _tensors.check_readable(checkpoint)
    file = _files.File(min(checkpoint.files, key=lambda own: (own.suffix == ".json", own)))

    architecture = checkpoint.metadata.get("general.architecture")
    settings = _gguf_config.read(checkpoint, file) if architecture else checkpoint.metadata
    config = _building.make_config(settings, file)
    usual = _torch.float32 if target.name == "cpu" else _torch.bfloat16
    model = _building.build(
        config, dtype or (config.dtype if config.dtype in _FLOATS else usual), file
    )
    folder = _Path(path) if _Path(path).is_dir() else _Path(path).parent
    _building.read_generation_config(model, folder, _settings.Settings(file, checkpoint.metadata))

    if architecture or any(map(_experts.is_experts, model.modules())):
        checkpoint = _tensors.with_stacked_experts(checkpoint)
    readers = _tensors.readers(checkpoint)
    if architecture:
        readers = _gguf_names.rename(model, readers, architecture, settings)
    converts = not architecture and settings.get("quantization_config") != _saving.MARK
    jobs = _matching.match(model, readers, converts, file)
    quantizer = None
    if format is not None:
        own = _mixes.MIXES.get(format.lower(), format)
        quantizer = _quantizing.make_quantizer(own, target.name, fallback=True)
    largest = _tensors.largest_bytes(checkpoint)
    with _tensors.leaving_room(largest, largest):
        _filling.Filler(model, target, quantizer, file).fill(jobs)

    _saving.attach(model)
    advice = "a format quantizes those of linear layers, embeddings and experts"
    _quantizing.warn_if_mostly_dense(model, "cuqmv cannot pack it" if format else advice)
    if fuse:
        _example.fuse(model)
    return model
