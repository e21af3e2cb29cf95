"""A model's tensors, by the names that transformers gives them, whatever the kind of file.

A tensor that is missing, misshapen or left over is an error.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from cuqmv._arrays import Array, Shape, is_float, number
from cuqmv._checkpoints.checkpoint import Checkpoint, Entry, contents
from cuqmv._checkpoints.experts import is_expert, stack_entries
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._checkpoints.gguf_config import ROPE_DIVISORS, tensor_namer
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Norm, Projection
from cuqmv._ops.rows import dequantize
from cuqmv._quantize.quantize import quantize
from cuqmv._runtime.device import Device
from cuqmv._weights.weight import QuantizedWeight

# Tables that follow from the settings. Early releases of transformers saved theirs.
_DERIVED = r".*rotary_emb\.inv_freq"
# Where one of these is left to its default, that may be why the tensors do not fit.
_SHAPING = re.compile(r".*_size|num_.*(layers|heads|experts)|head_dim|tie_word_embeddings")


class Tensors:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        renamed: Mapping[str, str],
        passed_over: Iterable[str],
    ) -> None:
        """`renamed` and `passed_over` are those of an Architecture."""
        self._config, self._prefix = config, ""
        self._device = contents(checkpoint).device
        self._checkpoint = _prepared(checkpoint, config.file, renamed, [_DERIVED, *passed_over])
        self._left = set(self._checkpoint) - ({ROPE_DIVISORS} if config.is_gguf else set())
        self._gguf_name = None
        if config.is_gguf:
            layers = config.count("num_hidden_layers")
            self._gguf_name = tensor_namer(config.get("model_type", str), layers)
        # This comes first, so that gigabytes are not read in vain.
        if problem := next((t.problem for t in self._checkpoint.tensors.values() if t.problem), ""):
            raise CheckpointError(problem)

    def under(self, module: str) -> "Tensors":
        """The same tensors, with names that are relative to that module."""
        inner = copy.copy(self)
        inner._prefix += f"{module}."
        return inner

    def has(self, module: str) -> bool:
        return f"{self._spell(module)}.weight" in self._checkpoint

    def norm(self, module: str, size: int, eps: float) -> Norm:
        name = f"{self._spell(module)}.weight"
        return Norm(self._device.upload(self._floats(name, self._take(name), size)), eps)

    def matrix(self, module: str, rows: int | None, columns: int) -> QuantizedWeight:
        """With None, it may have any number of rows."""
        tensor = self._take(name := f"{self._spell(module)}.weight")
        shape = (*tensor.shape[:1], columns) if rows is None else (rows, columns)
        return self._weight(name, tensor, shape)

    def bias(self, module: str, size: int, expected: bool | None) -> Array | None:
        """`expected` is whether the settings call for it, or None if they allow it."""
        name = f"{self._spell(module)}.bias"
        tensor = self._take(name) if expected or name in self._checkpoint else None
        return self._bias(name, tensor, size, expected)

    def projection(
        self, rows: Mapping[str, int], columns: int, bias: bool | None, group: str | None = None
    ) -> Projection:
        """Modules that share an input. A file from `save` may hold them fused, as `group`."""
        stem = self._spell(group) if group else ""
        info = self._checkpoint.tensors.get(f"{stem}.weight")
        if not (info and info.format == "fused"):
            return Projection(
                tuple(self.matrix(module, n, columns) for module, n in rows.items()),
                tuple(self.bias(module, n, bias) for module, n in rows.items()),
            )
        parts = self._parts(f"{stem}.weight", [(n, columns) for n in rows.values()])
        name = f"{stem}.bias"
        tensors = self._take(name) if bias or name in self._checkpoint else [None] * len(rows)
        each = zip(tensors, rows.values(), strict=True)
        return Projection(parts, tuple(self._bias(name, tensor, n, bias) for tensor, n in each))

    def experts(
        self, module: str, count: int, hidden: int, width: int
    ) -> tuple[Projection, Projection]:
        """Their gate and up, and their down."""
        # transformers holds them as parameters, so `save_pretrained` gives them no `.weight`.
        gate_up, down = (
            stem if stem in self._checkpoint else f"{stem}.weight"
            for stem in (self._spell(f"{module}.{role}_proj") for role in ("gate_up", "down"))
        )
        parts = self._parts(gate_up, [(count, hidden, width)] * 2)
        last = self._weight(down, self._take(down), (count, width, hidden))
        return Projection(parts, (None, None)), Projection((last,), (None,))

    def router(self, module: str, experts: int, width: int) -> Array:
        tensor = self._take(name := f"{self._spell(module)}.weight")
        self._check_shape(name, tensor.shape, (experts, width))
        if isinstance(tensor, QuantizedWeight):
            return dequantize(tensor)
        if not number(tensor.dtype):
            raise self._config.file.error(
                f"tensor {name!r} is {tensor.dtype}; it must be 16- or 32-bit floats"
            )
        return tensor

    def refuse_left_overs(self) -> None:
        if self._left:
            raise self._misfit(
                f"the model has {len(self._left)} tensors that its settings do not call for, and "
                f"that would be ignored: {quoted(sorted(self._left))}"
            )

    def _spell(self, module: str) -> str:
        """The module's name in the file."""
        name = self._prefix + module
        return (self._gguf_name and self._gguf_name(name)) or name

    def _take(self, name: str) -> Any:
        if name not in self._checkpoint:
            raise self._misfit(f"the model has no tensor {name!r}, which its settings call for")
        self._left.discard(name)
        return self._checkpoint[name]

    def _weight(self, name: str, tensor: Any, shape: Shape) -> QuantizedWeight:
        self._check_shape(name, tensor.shape, shape)
        return _as_weight(name, tensor, self._device, self._config.file)

    def _parts(self, name: str, shapes: list[Shape]) -> tuple[QuantizedWeight, ...]:
        parts = getattr(self._take(name), "parts", ())
        self._check_shape(name, [part.shape for part in parts], shapes)
        return parts

    def _bias(self, name: str, tensor: Any, size: int, expected: bool | None) -> Array | None:
        if tensor is None:
            return None
        bias = self._floats(name, tensor, size)
        # llama.cpp adds the biases that a file has. transformers adds those that the settings give.
        if expected is not False or self._config.is_gguf:
            return self._device.upload(bias)
        if bias.any():  # AutoGPTQ gave every layer a bias of zeros.
            raise self._misfit(
                f"the model has a bias {name!r} that its settings do not call for, and that would "
                "be ignored"
            )
        return None

    def _floats(self, name: str, tensor: Any, size: int) -> Array:
        """As float32 on the host. Converting it there spares a GPU the compiling of a kernel."""
        self._check_shape(name, tensor.shape, (size,))
        if not is_float(tensor.dtype):
            raise self._config.file.error(f"tensor {name!r} is {tensor.dtype}; it must hold floats")
        return self._device.download(tensor).astype(np.float32)

    def _check_shape(self, name: str, shape: object, wanted: object) -> None:
        if shape != wanted:
            raise self._misfit(
                f"tensor {name!r} has shape {shape}, but the model's settings call for {wanted}"
            )

    def _misfit(self, problem: str) -> CheckpointError:
        hints = (
            f"; {key} is missing, and its default is {value}"
            for key, value in self._config.defaulted.items()
            if _SHAPING.fullmatch(key)
        )
        return self._config.file.error(problem + "".join(hints))


def _as_weight(name: str, tensor: Any, device: Device, file: File) -> QuantizedWeight:
    if isinstance(tensor, QuantizedWeight):
        return tensor
    format = "bfloat16" if tensor.dtype.name == "bfloat16" else "float16"
    try:
        return quantize(tensor, format).to(device)
    except (TypeError, ValueError) as error:
        raise file.error(f"tensor {quoted(name)} cannot be a weight: {error}") from error


def _prepared(
    checkpoint: Checkpoint, file: File, renamed: Mapping[str, str], passed_over: list[str]
) -> Checkpoint:
    """With the new names, and with experts stacked. Float experts become 16-bit weights."""

    def read(name: str, entry: Entry, device: Device) -> QuantizedWeight:
        return _as_weight(name, entry.read(device), device, file)

    entries: dict[str, Entry] = {}
    for name, entry in contents(checkpoint).entries.items():
        if any(re.fullmatch(pattern, name) for pattern in passed_over):
            continue
        if is_expert(name, entry) and not entry.problem:
            entry = entry._replace(quantized=True, read=partial(read, name, entry))
        new_name = name
        for old, new in renamed.items():
            new_name = new_name.replace(old, new)
        entries[name if new_name in checkpoint else new_name] = entry
    stacked = stack_entries(entries, checkpoint.metadata)
    return Checkpoint(contents(checkpoint)._replace(entries=stacked))
