"""A model's tensors, by the names that transformers gives them, whatever the kind of file.

A tensor that is missing, misshapen or left over is an error.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from cuqmv._arrays import Array, Shape, is_float, number
from cuqmv._checkpoints.checkpoint import Checkpoint, contents
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._checkpoints.gguf_config import ROPE_DIVISORS, find_model_type, tensor_namer
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Norm, Projection
from cuqmv._models.preparing import as_weight, prepared
from cuqmv._ops.rows import dequantize
from cuqmv._weights.appending import as_expert
from cuqmv._weights.weight import QuantizedWeight

# Where one of these is left to its default, that may be why the tensors do not fit.
_SHAPING = re.compile(r".*_size|num_.*(layers|heads|experts)|head_dim|tie_word_embeddings")


class Tensors:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Config,
        renamed: Mapping[str, str],
        passed_over: Iterable[str],
        gain_offset: float,
    ) -> None:
        """The last three are an Architecture's. An MTP head may have a checkpoint of its own."""
        self._config, self._prefix, self._device = config, "", contents(checkpoint).device
        is_own = config.file.path in checkpoint.files
        self._file = config.file if is_own else File(min(checkpoint.files))
        self.is_gguf = "general.architecture" in checkpoint.metadata
        self._gain_offset = 0 if self.is_gguf else gain_offset  # llama.cpp's converter adds it.
        self._checkpoint = prepared(checkpoint, self._file, renamed, passed_over)
        self._left = set(self._checkpoint) - ({ROPE_DIVISORS} if self.is_gguf else set())
        self._gguf_name = None
        if self.is_gguf:
            model_type = find_model_type(Settings(self._file, checkpoint.metadata))
            self._gguf_name = tensor_namer(model_type, config.count("num_hidden_layers"))
        # This comes first, so that gigabytes are not read in vain.
        if problem := next((t.problem for t in self._checkpoint.tensors.values() if t.problem), ""):
            raise CheckpointError(problem)

    def under(self, module: str) -> "Tensors":
        """The same tensors, with names that are relative to that module."""
        inner = copy.copy(self)
        inner._prefix += f"{module}."
        return inner

    def has(self, module: str) -> bool:
        return self._find(module) in self._checkpoint

    def floats(self, module: str, *shape: int) -> Array:
        """A module's weight, or a parameter, as float32 on the host."""
        return self._floats(name := self._find(module), self._take(name), shape)

    def upload(self, floats: Array) -> Array:
        return self._device.upload(floats)

    def norm(self, module: str, size: int, eps: float) -> Norm:
        return Norm(self.upload(self.floats(module, size) + self._gain_offset), eps)

    def matrix(self, module: str, rows: int | None, columns: int) -> QuantizedWeight:
        """With None, it may have any number of rows."""
        tensor = self._take(name := f"{self._spell(module)}.weight")
        shape = (*tensor.shape[:1], columns) if rows is None else (rows, columns)
        return self._weight(name, tensor, shape)

    def bias(self, module: str, size: int | Shape, expected: bool | None) -> Array | None:
        """`expected` is whether the settings call for it, or None if they allow it."""
        name = f"{self._spell(module)}.bias"
        tensor = self._take(name) if expected or name in self._checkpoint else None
        return self._bias(name, tensor, (size,) if isinstance(size, int) else size, expected)

    def projection(
        self, rows: Mapping[str, Any], columns: int, bias: bool | None, group: str | None = None
    ) -> Projection:
        """Modules that share an input. A file may hold them as `group`, fused or in one matrix."""
        if not (group and self.has(group)):
            parts = tuple(self.matrix(module, n, columns) for module, n in rows.items())
            each = zip(rows, parts, strict=True)
            return Projection(parts, tuple(self.bias(m, part.shape[0], bias) for m, part in each))
        stem, sizes = self._spell(group), list(rows.values())
        if self._checkpoint.tensors[name := self._find(group)].format == "fused":
            parts = self._parts(name, [(n, columns) for n in sizes])
            return Projection(parts, self._biases(f"{stem}.bias", [(n,) for n in sizes], bias))
        matrix, biases = self.matrix(group, sum(sizes), columns), self.bias(group, sum(sizes), bias)
        pieces = [slice(*edges) for edges in pairwise(accumulate(sizes, initial=0))]
        return Projection((matrix,), (biases,)).sliced(*pieces)

    def experts(
        self, module: str, count: int, hidden: int, width: int, bias: bool
    ) -> tuple[Projection, Projection]:
        """Their gate and up, and their down."""
        gate_up, down = f"{module}.gate_up_proj", f"{module}.down_proj"
        parts = self._parts(self._find(gate_up), [(count, hidden, width)] * 2)
        biases = self._biases(f"{self._spell(gate_up)}.bias", [(count, hidden)] * 2, bias)
        last = self._weight(name := self._find(down), self._take(name), (count, width, hidden))
        last_bias = self.bias(down, (count, width), bias)
        return Projection(parts, biases), Projection((last,), (last_bias,))

    def as_expert(self, matrices: Projection) -> Projection:
        try:
            parts = tuple(map(as_expert, matrices.parts))
        except ValueError as error:
            problem = f"the shared expert of {self._prefix[:-1]!r} is not supported: {error}"
            raise self._file.error(problem) from error
        return Projection(parts, tuple(b if b is None else b[None] for b in matrices.biases))

    def router(self, module: str, experts: int, width: int, last_row: str | None = None) -> Array:
        """`last_row` is a module that gives one more logit."""
        matrix = self._router_rows(module, experts, width)
        if last_row:
            row = self._router_rows(last_row, 1, width)
            dtype = matrix.dtype if row.dtype == matrix.dtype else np.float32
            matrix = np.vstack([matrix.astype(dtype), row.astype(dtype)])
        return self.upload(matrix)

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

    def _find(self, module: str) -> str:
        """The name of its weight. A parameter, such as all experts of a layer, has no `.weight`."""
        stem = self._spell(module)
        return stem if stem in self._checkpoint else f"{stem}.weight"

    def _take(self, name: str) -> Any:
        if name not in self._checkpoint:
            raise self._misfit(f"the model has no tensor {name!r}, which its settings call for")
        self._left.discard(name)
        return self._checkpoint[name]

    def _weight(self, name: str, tensor: Any, shape: Shape) -> QuantizedWeight:
        self._check_shape(name, tensor.shape, shape)
        return as_weight(name, tensor, self._device, self._file)

    def _parts(self, name: str, shapes: list[Shape]) -> tuple[QuantizedWeight, ...]:
        parts = getattr(self._take(name), "parts", ())
        self._check_shape(name, [part.shape for part in parts], shapes)
        return parts

    def _router_rows(self, module: str, rows: int, width: int) -> Array:
        tensor = self._take(name := self._find(module))
        self._check_size(name, tensor.shape, (rows, width))
        if isinstance(tensor, QuantizedWeight):
            tensor = dequantize(tensor)
        if not number(tensor.dtype):
            raise self._file.error(
                f"tensor {name!r} is {tensor.dtype}; it must be 16- or 32-bit floats"
            )
        return self._device.download(tensor).reshape(rows, width)

    def _biases(
        self, name: str, shapes: list[Shape], expected: bool | None
    ) -> tuple[Array | None, ...]:
        """Those of a fused weight."""
        tensors = self._take(name) if expected or name in self._checkpoint else [None] * len(shapes)
        if not isinstance(tensors, tuple | list) or len(tensors) != len(shapes):
            raise self._misfit(f"{name!r} must be {len(shapes)} biases, one for each part")
        return tuple(
            self._bias(name, tensor, shape, expected)
            for tensor, shape in zip(tensors, shapes, strict=True)
        )

    def _bias(self, name: str, tensor: Any, shape: Shape, expected: bool | None) -> Array | None:
        if tensor is None:
            return None
        bias = self._floats(name, tensor, shape)
        # llama.cpp adds the biases that a file has. transformers adds those that the settings give.
        if expected is not False or self.is_gguf:
            return self.upload(bias)
        if bias.any():  # AutoGPTQ gave every layer a bias of zeros.
            raise self._misfit(
                f"the model has a bias {name!r} that its settings do not call for, and that would "
                "be ignored"
            )
        return None

    def _floats(self, name: str, tensor: Any, shape: Shape) -> Array:
        """As float32 on the host. Converting it there spares a GPU the compiling of a kernel."""
        self._check_size(name, tensor.shape, shape)
        if isinstance(tensor, QuantizedWeight) or not is_float(tensor.dtype):
            type = self._checkpoint.tensors[name].format
            raise self._file.error(f"tensor {name!r} is {type}; it must hold floats")
        return self._device.download(tensor).astype(np.float32, order="C").reshape(shape)

    def _check_size(self, name: str, shape: Shape, wanted: Shape) -> None:
        """Tools differ in where they put axes of length 1, so those do not count."""
        if [n for n in shape if n != 1] != [n for n in wanted if n != 1]:
            self._check_shape(name, shape, wanted)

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
        return self._file.error(problem + "".join(hints))
