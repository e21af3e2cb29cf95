"""Reading a model's tensors. One that is missing, misshapen or left over is an error."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuqmv._arrays import Array, Shape, is_float
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._models.architectures import Config
from cuqmv._quantize.quantize import quantize
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight

Progress: TypeAlias = Callable[[str, int, int], object]  # What is being done, how much, of all.

# By role: the name in a GGUF, and that in transformers.
_NAMES = {
    "embedding": ("token_embd", "model.embed_tokens"),
    "final norm": ("output_norm", "model.norm"),
    "head": ("output", "lm_head"),
    "attention norm": ("blk.{}.attn_norm", "model.layers.{}.input_layernorm"),
    "mlp norm": ("blk.{}.ffn_norm", "model.layers.{}.post_attention_layernorm"),
    "o": ("blk.{}.attn_output", "model.layers.{}.self_attn.o_proj"),
    **{
        role: (f"blk.{{}}.attn_{role}", f"model.layers.{{}}.self_attn.{role}_proj")
        for role in ("q", "k", "v", "qkv")
    },
    **{
        role: (f"blk.{{}}.attn_{role}", f"model.layers.{{}}.self_attn.{role}")
        for role in ("q_norm", "k_norm")
    },
    **{
        role: (f"blk.{{}}.ffn_{role}", f"model.layers.{{}}.mlp.{role}_proj")
        for role in ("gate", "up", "gate_up", "down")
    },
}
_FUSED = {("q", "k", "v"): "qkv", ("gate", "up"): "gate_up"}  # As `save` keeps them.
_ROPE_DIVISORS = "rope_freqs.weight"
_DERIVED = "rotary_emb.inv_freq"  # Early releases of transformers saved this table.


class Projection(NamedTuple):
    """Matrices that share an input, and the gain of the norm before them."""

    parts: tuple[QuantizedWeight, ...]
    biases: tuple[Array | None, ...]
    gain: Array | None


class Layer(NamedTuple):
    qkv: Projection
    head_gains: tuple[Array, Array] | None  # Of Q and of K.
    o: Projection
    gate_up: Projection
    down: Projection


class Weights(NamedTuple):
    embedding: QuantizedWeight
    layers: list[Layer]
    head: Projection
    rope_divisors: Array | float  # On the host.


class Reader:
    def __init__(self, checkpoint: Checkpoint, file: File, is_gguf: bool, config: Config) -> None:
        """Errors name `file`."""
        self._checkpoint, self._file, self._config = checkpoint, file, config
        self._names = {role: names[not is_gguf] for role, names in _NAMES.items()}
        self._left = {name for name in checkpoint if not name.endswith(_DERIVED)}

    def read(self, progress: Progress) -> Weights:
        # Before gigabytes are read in vain.
        if problem := next((t.problem for t in self._checkpoint.tensors.values() if t.problem), ""):
            raise CheckpointError(problem)
        count, layers = len(self._config.windows), []
        for index in range(count):
            progress("Loading", index, count + 1)
            layers.append(self._layer(index))
        weights = self._whole(layers)
        if self._left:
            raise self._file.error(
                f"the model has {len(self._left)} tensors that its settings do not call for, and "
                f"that would be ignored: {quoted(sorted(self._left))}"
            )
        progress("Loading", count + 1, count + 1)
        return weights

    def _layer(self, index: int) -> Layer:
        config, widths = self._config, self._config.heads.widths
        width, hidden, head_gains = config.width, config.hidden, None
        if config.head_norms:
            q, k = (self._gain(role, index, config.heads.size) for role in ("q_norm", "k_norm"))
            head_gains = q, k
        qkv = dict(zip("qkv", widths, strict=True))
        return Layer(
            self._projection(index, qkv, width, "attention norm"),
            head_gains,
            self._projection(index, {"o": width}, widths[0]),
            self._projection(index, {"gate": hidden, "up": hidden}, width, "mlp norm"),
            self._projection(index, {"down": width}, hidden),
        )

    def _whole(self, layers: list[Layer]) -> Weights:
        config, checkpoint = self._config, self._checkpoint
        table, head = (f"{self._names[role]}.weight" for role in ("embedding", "head"))
        if config.may_tie:  # A file may keep a shared matrix under either name.
            present = [name for name in (table, head) if name in checkpoint] or [table]
            table, head = present[0], present[-1]
        dense = self._take(table)
        shape = *dense.shape[:1], config.width
        embedding = output = self._matrix(table, dense, shape)
        if head != table:
            output = self._matrix(head, self._take(head), shape)
        bias = self._bias("head", 0, shape[0])
        projection = Projection((output,), (bias,), self._gain("final norm", 0, config.width))
        return Weights(embedding, layers, projection, self._rope_divisors())

    def _rope_divisors(self) -> Array | float:
        if _ROPE_DIVISORS not in self._checkpoint:
            return 1
        tensor = self._take(_ROPE_DIVISORS)
        divisors = self._on_host(_ROPE_DIVISORS, tensor, self._config.heads.size // 2)
        if not (divisors > 0).all():
            raise self._file.error(f"{_ROPE_DIVISORS} holds {divisors.min()}; each must be above 0")
        return divisors

    def _projection(
        self, index: int, rows: dict[str, int], k: int, norm: str | None = None
    ) -> Projection:
        group = self._names[_FUSED.get(tuple(rows), next(iter(rows)))].format(index)
        info = self._checkpoint.tensors.get(f"{group}.weight")
        if info and info.format == "fused":
            parts, biases = self._fused(group, rows, k)
        else:
            names = {role: f"{self._names[role].format(index)}.weight" for role in rows}
            parts = [self._matrix(n, self._take(n), (rows[role], k)) for role, n in names.items()]
            biases = [self._bias(role, index, n) for role, n in rows.items()]
        return Projection(tuple(parts), tuple(biases), self._gain(norm, index, k) if norm else None)

    def _fused(
        self, group: str, rows: dict[str, int], k: int
    ) -> tuple[list[QuantizedWeight], list[Array | None]]:
        name, bias = f"{group}.weight", f"{group}.bias"
        fused: FusedWeight = self._take(name)
        self._check_shape(name, [w.shape for w in fused.parts], [(n, k) for n in rows.values()])
        has_bias = bias in self._checkpoint or self._config.biased & rows.keys()
        each = zip(self._take(bias) if has_bias else [None] * len(rows), rows.values(), strict=True)
        return list(fused.parts), [b if b is None else self._vector(bias, b, n) for b, n in each]

    def _bias(self, role: str, index: int, size: int) -> Array | None:
        name = f"{self._names[role].format(index)}.bias"
        if name in self._checkpoint or role in self._config.biased:
            return self._vector(name, self._take(name), size)
        return None

    def _gain(self, role: str, index: int, size: int) -> Array:
        name = f"{self._names[role].format(index)}.weight"
        return self._vector(name, self._take(name), size)

    def _take(self, name: str) -> Any:
        if name not in self._checkpoint:
            raise self._file.error(f"the model has no tensor {name!r}, which its settings call for")
        self._left.discard(name)
        return self._checkpoint[name]

    def _matrix(self, name: str, tensor: Any, shape: Shape) -> QuantizedWeight:
        self._check_shape(name, tensor.shape, shape)
        if isinstance(tensor, QuantizedWeight):
            return tensor
        format = "bfloat16" if tensor.dtype.name == "bfloat16" else "float16"
        try:
            return quantize(tensor, format).to(self._checkpoint._device)
        except (TypeError, ValueError) as error:
            raise self._file.error(f"tensor {name!r} cannot be a weight: {error}") from error

    def _vector(self, name: str, tensor: Any, size: int) -> Array:
        return self._checkpoint._device.upload(self._on_host(name, tensor, size))

    def _on_host(self, name: str, tensor: Any, size: int) -> Array:
        """As float32. Converting it there spares a GPU the compiling of a kernel."""
        self._check_shape(name, tensor.shape, (size,))
        if not is_float(tensor.dtype):
            raise self._file.error(f"tensor {name!r} is {tensor.dtype}; it must hold floats")
        return self._checkpoint._device.download(tensor).astype(np.float32)

    def _check_shape(self, name: str, shape: object, wanted: object) -> None:
        if shape != wanted:
            raise self._file.error(
                f"tensor {name!r} has shape {shape}, but the model's settings call for {wanted}"
            )
