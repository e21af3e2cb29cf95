"""Reading a model's tensors. One that is missing, misshapen or left over is an error."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuqmv._arrays import Array, Shape, is_float, number
from cuqmv._checkpoints.checkpoint import Checkpoint, Entry, contents
from cuqmv._checkpoints.experts import is_expert, stack_entries
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._models.architectures import Config
from cuqmv._ops.rows import dequantize
from cuqmv._quantize.quantize import quantize
from cuqmv._runtime.device import Device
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
    "router": ("blk.{}.ffn_gate_inp", "model.layers.{}.mlp.gate"),
    **{
        f"{role} of experts": (
            f"blk.{{}}.ffn_{role}_exps",
            f"model.layers.{{}}.mlp.experts.{role}_proj",
        )
        for role in ("gate_up", "down")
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


class Mlp(NamedTuple):
    gate_up: Projection
    down: Projection
    router: Array | None = None  # With one, the two above are experts.


class Layer(NamedTuple):
    qkv: Projection
    head_gains: tuple[Array, Array] | None  # Of Q and of K.
    o: Projection
    mlp: Mlp


class Weights(NamedTuple):
    embedding: QuantizedWeight
    layers: list[Layer]
    head: Projection
    rope_divisors: Array | float  # On the host.


class Reader:
    def __init__(self, checkpoint: Checkpoint, file: File, is_gguf: bool, config: Config) -> None:
        """Errors name `file`."""
        checkpoint = _with_stacked_experts(checkpoint, file) if config.experts else checkpoint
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
        width, head_gains = config.width, None
        if config.head_norms:
            q, k = (self._gain(role, index, config.heads.size) for role in ("q_norm", "k_norm"))
            head_gains = q, k
        qkv = dict(zip("qkv", widths, strict=True))
        return Layer(
            self._projection(index, qkv, width, "attention norm"),
            head_gains,
            self._projection(index, {"o": width}, widths[0]),
            self._mlp(index),
        )

    def _mlp(self, index: int) -> Mlp:
        width, hidden, experts = self._config.width, self._config.hidden, self._config.experts
        if not experts or index in experts.dense_layers:
            gate_up = self._projection(index, {"gate": hidden, "up": hidden}, width, "mlp norm")
            return Mlp(gate_up, self._projection(index, {"down": width}, hidden))
        roles = "router", "gate_up of experts", "down of experts"
        router, pair, down = (f"{self._names[role].format(index)}.weight" for role in roles)
        parts, shape = (
            getattr(self._take(pair), "parts", ()),
            (experts.number, experts.hidden, width),
        )
        self._check_shape(pair, [w.shape for w in parts], [shape] * 2)
        last = self._matrix(down, self._take(down), (experts.number, width, experts.hidden))
        return Mlp(
            Projection(parts, (None, None), self._gain("mlp norm", index, width)),
            Projection((last,), (None,), None),
            self._router(router, (experts.number, width)),
        )

    def _router(self, name: str, shape: Shape) -> Array:
        self._check_shape(name, (tensor := self._take(name)).shape, shape)
        if isinstance(tensor, QuantizedWeight):
            return dequantize(tensor)
        if not number(tensor.dtype):
            raise self._file.error(
                f"tensor {name!r} is {tensor.dtype}; it must be 16- or 32-bit floats"
            )
        return tensor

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
        return _as_weight(name, tensor, contents(self._checkpoint).device, self._file)

    def _vector(self, name: str, tensor: Any, size: int) -> Array:
        return contents(self._checkpoint).device.upload(self._on_host(name, tensor, size))

    def _on_host(self, name: str, tensor: Any, size: int) -> Array:
        """As float32. Converting it there spares a GPU the compiling of a kernel."""
        self._check_shape(name, tensor.shape, (size,))
        if not is_float(tensor.dtype):
            raise self._file.error(f"tensor {name!r} is {tensor.dtype}; it must hold floats")
        return contents(self._checkpoint).device.download(tensor).astype(np.float32)

    def _check_shape(self, name: str, shape: object, wanted: object) -> None:
        if shape != wanted:
            raise self._file.error(
                f"tensor {name!r} has shape {shape}, but the model's settings call for {wanted}"
            )


def _as_weight(name: str, tensor: Any, device: Device, file: File) -> QuantizedWeight:
    if isinstance(tensor, QuantizedWeight):
        return tensor
    format = "bfloat16" if tensor.dtype.name == "bfloat16" else "float16"
    try:
        return quantize(tensor, format).to(device)
    except (TypeError, ValueError) as error:
        raise file.error(f"tensor {quoted(name)} cannot be a weight: {error}") from error


def _with_stacked_experts(checkpoint: Checkpoint, file: File) -> Checkpoint:
    """Float experts too, as 16-bit weights. Mixtral's are renamed, as transformers does."""

    def read(name: str, entry: Entry, device: Device) -> QuantizedWeight:
        return _as_weight(name, entry.read(device), device, file)

    entries: dict[str, Entry] = {}
    for name, entry in contents(checkpoint).entries.items():
        if is_expert(name, entry) and not entry.problem:
            entry = entry._replace(quantized=True, read=partial(read, name, entry))
        renamed = name.replace(".block_sparse_moe.", ".mlp.")
        entries[name if renamed in checkpoint else renamed] = entry
    stacked = stack_entries(entries, checkpoint.metadata)
    return Checkpoint(contents(checkpoint)._replace(entries=stacked))
