"""Models of Hugging Face's transformers, with packed weights."""

import os as _os
from pathlib import Path as _Path
from typing import Any as _Any

import torch as _torch
import transformers as _transformers

from cuqmv._checkpoints import hub as _hub
from cuqmv._checkpoints import loading as _loading
from cuqmv._checkpoints.files import File as _File
from cuqmv._checkpoints.tools.settings import Settings as _Settings
from cuqmv._interop import frameworks as _frameworks
from cuqmv._runtime import lookup as _lookup
from cuqmv._torch import quantizing as _quantizing
from cuqmv._transformers import arguments as _arguments
from cuqmv._transformers import building as _building
from cuqmv._transformers import example as _example
from cuqmv._transformers import filling as _filling
from cuqmv._transformers import gguf_config as _gguf_config
from cuqmv._transformers import matching as _matching
from cuqmv._transformers import preprocessors as _preprocessors
from cuqmv._transformers import saving as _saving
from cuqmv._transformers import tensors as _tensors

__all__ = ["from_pretrained", "pipeline"]

_FLOATS = _torch.float16, _torch.bfloat16, _torch.float32


def from_pretrained(
    path: str | _os.PathLike[str],
    *,
    format: str | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    device: _lookup.DeviceLike = None,
    dtype: _frameworks.FloatType | None = None,
    fuse: bool = True,
    device_map: _Any = None,
    torch_dtype: _frameworks.FloatType | None = None,
    attn_implementation: str | None = None,
    gguf_file: str | None = None,
    revision: str | None = None,
    cache_dir: str | _os.PathLike[str] | None = None,
    token: str | bool | None = None,
    local_files_only: bool = False,
    force_download: bool = False,
    **options: _Any,
) -> _Any:
    """A transformers model for inference, whose linear layers, embeddings and experts are packed.

    `path`, `format`, `group_size`, `symmetric` and `device` are those of `load`. The model is
    filled a tensor at a time, and a tensor that is missing or left over is a CheckpointError.

    `dtype` is that of activations and of tensors that stay dense. With None or 'auto' it is the
    config's, or else bfloat16 on a GPU and float32 on the CPU. With `fuse`, cuqmv.torch.fuse_ is
    applied. The model's `save_pretrained` writes a folder that this function reads.

    The other arguments mean what they do in transformers, but `device_map` must name one device.
    `options` replace settings of the config, such as `use_cache`.
    """
    if not isinstance(fuse, bool):
        raise TypeError(f"fuse is {fuse!r}; it must be True or False")
    dtype, changes = _arguments.choose_dtype(dtype, torch_dtype), _arguments.find_changes(options)
    target = _lookup.resolve(_arguments.choose_device(device, device_map))
    if target.name != "cpu" and not _torch.cuda.is_available():
        raise RuntimeError(f"device is {target.name}, but this PyTorch has no CUDA; give 'cpu'")
    path = _hub.locate(
        path,
        gguf_file=gguf_file,
        revision=revision,
        cache_dir=cache_dir,
        token=token,
        local_files_only=local_files_only,
        force_download=force_download,
        check=_check_model_type,
    )
    groups: dict[str, _Any] = {"group_size": group_size, "symmetric": symmetric}
    checkpoint = _loading.load(path, device=target, format=format, **groups)
    _tensors.check_readable(checkpoint)
    file = _File(min(checkpoint.files, key=lambda own: (own.suffix == ".json", own)))

    is_gguf = "general.architecture" in checkpoint.metadata
    settings = _gguf_config.read(checkpoint, file) if is_gguf else checkpoint.metadata
    config = _building.make_config(settings, changes, file)
    folder = (_Path(path) if _Path(path).is_dir() else _Path(path).parent).absolute()
    config.name_or_path = str(file.path if is_gguf else folder)  # The tokenizer is there.
    usual = _torch.float32 if target.name == "cpu" else _torch.bfloat16
    dtype = dtype or (config.dtype if config.dtype in _FLOATS else usual)
    model = _building.build(config, dtype, attn_implementation, file)
    _building.read_generation_config(model, folder, _Settings(file, checkpoint.metadata))

    jobs, float_jobs, quantizer = _matching.match(model, checkpoint, settings, file), [], None
    if format is not None:
        float_jobs = _matching.match(model, _loading.load(path, device=target), settings, file)
        quantizer = _quantizing.make_quantizer(model, format, target.name, fallback=True, **groups)
    largest = _tensors.largest_bytes(checkpoint)
    with _tensors.leaving_room(largest, largest):
        _filling.Filler(model, target, quantizer, file).fill(jobs, float_jobs)

    _saving.attach(model)
    advice = "a format quantizes those of linear layers, embeddings and experts"
    _quantizing.warn_if_mostly_dense(model, "cuqmv cannot pack it" if format else advice)
    if fuse:
        _example.fuse(model)
    return model


def pipeline(task: str = "text-generation", model: _Any = None, **options: _Any) -> _Any:
    """transformers' `pipeline`, with the tokenizer and the processors of the model's own files.

    `model` is from `from_pretrained`, and stays on its device. transformers' own function looks for
    a tokenizer only if it has loaded the model itself.
    """
    if not isinstance(model, _torch.nn.Module):
        raise TypeError(f"model is {model!r}; it must be a model, as from from_pretrained")
    usual = {"device": model.device, "trust_remote_code": False}
    usual |= _preprocessors.find(task, model.name_or_path, given=options)
    return _transformers.pipeline(task, model, **usual | options)


def _check_model_type(settings: _Settings) -> None:
    """This runs before the weights are downloaded."""
    if "general.architecture" in settings:
        _gguf_config.check_model_type(settings)
    else:
        _building.find_config_class(settings.as_written, settings.file)
