"""`save_pretrained` for a model with packed weights, which transformers' own cannot write."""

import copy
import os
import weakref
from pathlib import Path
from typing import Any

from cuqmv._checkpoints.saving import save

# In config.json. It says that the tensors are as the model holds them, and need no conversion.
MARK = {"quant_method": "cuqmv"}
_WEIGHTS = "model.safetensors"


class Saver:
    """It does not keep its model alive, so that dropping that frees its weights at once."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return Saver, (self._model(),)

    def __call__(
        self,
        save_directory: str | os.PathLike[str],
        *,
        safe_serialization: bool = True,
        max_shard_size: object = None,
    ) -> None:
        """Write a folder for cuqmv.transformers.from_pretrained. Its weights are one file."""
        model, folder = self._model(), Path(save_directory)
        if model is None:
            raise ReferenceError("the model is gone; keep it in a variable while it is saved")
        if hasattr(model, "peft_config"):
            raise ValueError("the model has an adapter; save that with PEFT, and unload it first")
        for pattern in "*.safetensors*", "*.gguf":
            if others := sorted({path.name for path in folder.glob(pattern)} - {_WEIGHTS}):
                raise ValueError(
                    f"{str(folder)!r} holds {others[0]!r}, which could be loaded in place of this "
                    "model; choose another folder"
                )
        folder.mkdir(parents=True, exist_ok=True)
        # A tied tensor is written once, under its first name.
        state = model.state_dict(keep_vars=True)
        first = {id(value): name for name, value in reversed(state.items())}
        save(folder / _WEIGHTS, {n: v for n, v in state.items() if first[id(v)] == n})
        config = copy.deepcopy(model.config)
        config.dtype, config.quantization_config = model.dtype, dict(MARK)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
