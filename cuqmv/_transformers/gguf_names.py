"""A GGUF's tensors under a model's names, with what llama.cpp's converter did to them undone."""

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.gguf_config import ROPE_DIVISORS, tensor_namer
from cuqmv._torch import experts, layers
from cuqmv._transformers import gguf_qwen3_5, tensors
from cuqmv._transformers.tensors import Reader
from cuqmv._weights.weight import QuantizedWeight

_LAYER = re.compile(r"\.(\d+)\.")


def rename(
    model: Any,
    readers: Mapping[str, Reader],
    architecture: str,
    settings: dict[str, Any],
    file: File,
) -> dict[str, Reader]:
    """A tensor that the model has no place for keeps its name."""
    readers = {name: read for name, read in readers.items() if _is_used(name, settings)}
    if architecture.startswith("qwen35"):
        readers = gguf_qwen3_5.undo(readers, model.config, file)
    names, undo = _names(model), _Undo(model, architecture, settings)
    return {
        names.get(name, name): (
            read
            if "_exps." in name or name not in names
            else partial(undo, name, names[name], read)
        )
        for name, read in readers.items()
    }


def _is_used(name: str, settings: dict[str, Any]) -> bool:
    """transformers has no MTP head, and no K or V in a layer that reads another's cache."""
    if not (found := re.match(r"blk\.(\d{1,9})\.(attn_[kv](_norm)?\.)?", name)):
        return name != ROPE_DIVISORS
    past_last = int(found[1]) - settings.get("num_hidden_layers", math.inf)
    is_shared = found[2] and -settings.get("num_kv_shared_layers", 0) <= past_last < 0
    return not (is_shared or 0 <= past_last < settings.get("mtp_num_hidden_layers", 0))


def _names(model: Any) -> dict[str, str]:
    gguf_name = tensor_namer(model.config.model_type, model.config.num_hidden_layers)
    names: dict[str, str] = {}
    for name in model.state_dict():
        module, _, leaf = name.rpartition(".")
        if experts.is_experts(model.get_submodule(module)):
            layer = _LAYER.findall(name)[0]
            names |= {
                f"blk.{layer}.ffn_{role}_exps.{kind}": f"{module}.{role}_proj.{kind}"
                for role in ("gate", "up", "gate_up", "down")
                for kind in ("weight", "bias")
            }
            continue
        stem, leaves = (
            (module, [f".{leaf}"]) if leaf in ("weight", "bias") else (name, ["", ".weight"])
        )
        if found := gguf_name(stem) or gguf_name(stem.partition(".")[2]):
            names |= {found + ending: name for ending in leaves if found + ending not in names}
    return names


class _Undo:
    """transformers' processors take dense arrays. A packed weight gets the rows that they pick."""

    def __init__(self, model: Any, architecture: str, settings: dict[str, Any]) -> None:
        self._model = model
        self._processor = TENSOR_PROCESSORS.get(architecture, TensorProcessor)(config=settings)
        self._rows: dict[Any, Any] = {}  # All layers have the same.

    def __call__(self, name: str, target: str, read: Reader) -> Any:
        value = read()
        if type(self._processor) is TensorProcessor or name in (
            "output.weight",
            "token_embd.weight",
        ):
            return value
        if isinstance(value, QuantizedWeight) and value.ndim == 2:
            key = _LAYER.sub("", name), value.shape
            if key not in self._rows:
                is_turned = layers.is_conv1d(self._model.get_submodule(target.rpartition(".")[0]))
                self._rows[key] = tensors.find_rows(
                    value.shape,
                    lambda x: {
                        "": self._process(name, x).T if is_turned else self._process(name, x)
                    },
                )
            if self._rows[key]:
                return tensors.select(value, self._rows[key][""])
        return self._process(name, tensors.dense(value).float())

    def _process(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._processor.process(weights=tensor.numpy(), name=name).weights)
