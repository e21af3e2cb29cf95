"""`save_pretrained` and `num_parameters` for packed weights, which transformers' own do not see."""

import copy
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

from cuqmv._checkpoints.folders import write_folder
from cuqmv._formats.format import FLOAT_NAMES
from cuqmv._torch.layers import Embedding
from cuqmv._torch.quantizing import count_packed
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight

# In config.json. It says that the tensors are as the model holds them, and need no conversion.
MARK = {"quant_method": "cuqmv"}


def attach(root: Any) -> None:
    """Gives a Saver to each model of transformers among the modules of `root`."""
    for module in root.modules():
        if "all_tied_weights_keys" in vars(module):
            for name in "save_pretrained", "num_parameters":
                vars(module).pop(name, None)
            module.save_pretrained = saver = Saver(module)
            module.num_parameters = saver.count


class Saver:
    """A reference back to its model would be a cycle, and a dropped model would keep its memory.

    But in `from_pretrained(...).save_pretrained(...)` the model is gone before the call. So it also
    holds a shallow copy, which shares the model's layers and has no Saver of its own.
    """

    def __init__(self, model: Any, shallow: Any = None) -> None:
        self._model = weakref.ref(model)
        self._shallow = copy.copy(model) if shallow is None else shallow

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self._find_model(), self._shallow)

    def _find_model(self) -> Any:
        return self._shallow if (model := self._model()) is None else model

    def count(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model = self._find_model()
        dense: int = type(model).num_parameters(model, only_trainable, exclude_embeddings)
        tables = [m for m in model.modules() if exclude_embeddings and isinstance(m, Embedding)]
        return dense + (
            0 if only_trainable else count_packed(model.modules()) - count_packed(tables)
        )

    def __call__(
        self,
        save_directory: str | os.PathLike[str],
        *,
        safe_serialization: bool = True,
        max_shard_size: object = None,
    ) -> None:
        """Write a folder for cuqmv.transformers.from_pretrained. Its weights are one file."""
        model = self._find_model()
        if hasattr(model, "peft_config"):
            raise ValueError("the model has an adapter; save that with PEFT, and unload it first")
        # A tied tensor is written once, under its first name.
        state = model.state_dict(keep_vars=True)
        first = {id(value): name for name, value in reversed(state.items())}
        state = {name: value for name, value in state.items() if first[id(value)] == name}
        packed = [name for name, value in state.items() if _is_packed(value)]
        write_folder(Path(save_directory), state, None, packed, _settings_files(model))


def _is_packed(value: Any) -> bool:
    if isinstance(value, QuantizedWeight):
        return value.format not in FLOAT_NAMES
    return isinstance(value, FusedWeight)


def _settings_files(model: Any) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.dtype, config.quantization_config = model.dtype, dict(MARK)
    config.architectures = [type(model).__name__]
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
