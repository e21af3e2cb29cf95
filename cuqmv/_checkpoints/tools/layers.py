"""What the importers of safetensors checkpoints share: a layer's tensors, and its weight."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import Array, Shape, ceil_div
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.files import CheckpointError, UnsupportedError, quoted
from cuqmv._formats.act_order import MOST_COLUMNS, Order
from cuqmv._formats.bitstream import from_stream
from cuqmv._formats.fields import TILE_K, WHOLE_ROW
from cuqmv._formats.format import GROUP_SIZES, WIDTHS
from cuqmv._formats.plain import Plain
from cuqmv._quantize.pack import Codes, pack_groups
from cuqmv._runtime.device import CPU, Device
from cuqmv._weights.weight import QuantizedWeight, from_plain

MAX_NAME = 256
WORDS = "I32", "U32"
SCALES = "F16", "BF16", "F32"
# These tensors of a layer serve to quantize activations or the cache, which stay in 16 bits.
FOR_ACTIVATIONS = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "qscale_act"),
    *("output_scale", "output_zero_point", "k_scale", "v_scale", "k_bias", "v_bias"),
)


class Parts(NamedTuple):
    """weight = scales * (codes - zeros) + offsets, with a row of each array for each channel."""

    codes: Codes
    scales: Array
    zeros: Array | int
    offsets: Array | None = None
    groups: Array | None = None  # On the host: the group of each column, if they are shuffled.


class Layer:
    """The tensors `<name>.<suffix>`, by suffix. Those that no importer takes stay in `left`."""

    def __init__(self, name: str, tensors: dict[str, Tensor]) -> None:
        self.name, self.tensors = name, tensors
        self._file = next(iter(tensors.values())).file
        self.start_again()

    def start_again(self) -> None:
        self.left, self._size = dict(self.tensors), 0

    def error(self, problem: str) -> CheckpointError:
        return self._file.error(f"layer {quoted(self.name)} {problem}")

    def has(self, suffix: str) -> bool:
        return suffix in self.left

    def take(self, suffix: str, types: Collection[str], ranks: Collection[int] = (2,)) -> Tensor:
        if not self.has(suffix):
            raise self.error(f"lacks its tensor {suffix!r}")
        tensor = self.left.pop(suffix)
        if tensor.type not in types or len(tensor.shape) not in ranks or 0 in tensor.shape:
            raise tensor.error(
                f"is {quoted(tensor.type)} of shape {tensor.shape}; it must be "
                f"{' or '.join(types)} with {' or '.join(map(str, ranks))} axes, and not empty"
            )
        if len(tensor.shape) > 1 or suffix in ("weight", "weight.absmax"):
            self._size += tensor.size
        return tensor

    def drop(self, suffixes: Collection[str]) -> None:
        for suffix in suffixes:
            self.left.pop(suffix, None)

    def refuse_others(self) -> None:
        """Any further tensor but a bias would have a part in the weight."""
        if others := [tensor for suffix, tensor in self.left.items() if suffix != "bias"]:
            error = others[0].error("belongs to a quantized layer, whose format has no use for it")
            raise UnsupportedError(*error.args)

    def integers(self, suffix: str, count: int) -> list[int]:
        """A setting that is stored as a tensor."""
        tensor = self.take(suffix, ("I64", "I32", "U8", "BOOL"), (0, 1))
        if math.prod(tensor.shape) != count:
            raise tensor.error(f"has shape {tensor.shape}; it must hold {count} values")
        return [int(value) for value in tensor.read(CPU).ravel()]

    def expect(self, tensor: Tensor, shape: Shape, settings: str) -> None:
        if tensor.shape != shape:
            raise tensor.error(f"has shape {tensor.shape}, but with {settings} it must be {shape}")

    def count_groups(self, k: int, group_size: int) -> int:
        if group_size < 1 and group_size != WHOLE_ROW:
            raise self.error(f"has group_size {group_size}; it must be positive, or -1")
        return 1 if group_size == WHOLE_ROW else ceil_div(k, group_size)

    def unsupported(self, shape: Shape, type: str, problem: str) -> Entry:
        return Entry.unsupported(
            shape, type, self._size, UnsupportedError(*self.error(problem).args)
        )

    def entry(
        self, shape: Shape, bits: int, group_size: int, read: Callable[[Device], Parts]
    ) -> Entry:
        """`read` is called only if the width and the group size are supported."""
        type, k = f"int{bits}", shape[-1]
        if bits not in WIDTHS:
            return self.unsupported(
                shape, type, f"has {bits} bits; 2, 3, 4, 5, 6 and 8 are supported"
            )
        if group_size not in GROUP_SIZES and group_size >= k:
            group_size = WHOLE_ROW
        if group_size not in GROUP_SIZES and group_size % TILE_K:
            rule = "16, 32, 64, 128, multiples of 256 and whole rows are supported"
            return self.unsupported(shape, type, f"has group_size {group_size}; {rule}")

        return self._entry(
            shape, type, lambda device: self._pack(device, shape, bits, group_size, read(device))
        )

    def plain_entry(self, shape: Shape, name: str, read: Callable[[Device], Plain]) -> Entry:
        """For a format with a name of its own."""
        return self._entry(shape, name, lambda device: from_plain(read(device), device))

    def _entry(self, shape: Shape, type: str, read: Callable[[Device], QuantizedWeight]) -> Entry:
        def read_weight(device: Device) -> QuantizedWeight:
            try:
                return read(device)
            except CheckpointError:
                raise
            except ValueError as error:
                raise self.error(f"is damaged: {error}") from error

        return Entry(shape, type, self._size, True, read_weight)

    def _pack(
        self, device: Device, shape: Shape, bits: int, size: int, parts: Parts
    ) -> QuantizedWeight:
        codes, k, order = parts.codes, shape[-1], None
        in_order = np.arange(k) // (k if size == WHOLE_ROW else size)
        if parts.groups is not None and (parts.groups != in_order).any():
            if (np.sort(parts.groups) != in_order).any():
                raise self.error(
                    f"has a g_idx that is no shuffle of k // group_size: it must give each of the "
                    f"groups 0 to {in_order[-1]} its {size} columns"
                )
            if k > MOST_COLUMNS:
                raise self.error(f"has act-order with K = {k}; the limit is {MOST_COLUMNS}")
            order = Order.of_groups(parts.groups, size)
            chosen = device.upload(np.argsort(order.positions))

            def codes(rows: slice) -> Array:
                return parts.codes(rows)[:, chosen]

        fields: list[Any] = [parts.scales, parts.zeros, parts.offsets]
        if size > TILE_K:
            groups = device.upload(in_order[::TILE_K])
            size, fields = TILE_K, [f[:, groups] if hasattr(f, "shape") else f for f in fields]
        scales, zeros, offsets = fields
        return pack_groups(device, shape, bits, size, codes, scales, zeros, offsets, order)


class Importer(NamedTuple):
    """How one model's layers are read."""

    marker: str  # The suffix of a tensor that each of its layers has.
    candidates: Callable[[Layer], Iterable[Any]]  # Settings that may be a layer's.
    describe: Callable[[Layer, Any], Entry]
    ending: str = ".weight"  # Of the weight's name, after the layer's.
    reads_fp8: bool = False  # Whether it also takes any layer whose weight is 8-bit floats.

    def find_marker(self, tensors: Mapping[str, Tensor]) -> Tensor | None:
        """The tensor that makes a layer one of this importer's."""
        codes = tensors.get("weight") or tensors.get("weight.T")
        return codes if self.reads_fp8 and codes and codes.is_fp8 else tensors.get(self.marker)

    def read(self, layer: Layer) -> Entry:
        """With the first settings that fit the tensors, whose shapes fix bits and group size."""
        if len(layer.name) > MAX_NAME:
            raise layer.error(
                f"has a name of {len(layer.name)} characters; the limit is {MAX_NAME}"
            )
        misfit = None
        for settings in self.candidates(layer):
            layer.start_again()
            try:
                return self.describe(layer, settings)
            except UnsupportedError as error:
                raise misfit or error from None
            except CheckpointError as error:
                misfit = misfit or error
        raise misfit or layer.error("is quantized, but is none of the targets in the settings")


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def unpack(words: Array, bits: int, count: int) -> Array:
    """Rows of words, each a stream, to rows of `count` codes."""
    return from_stream(words.flatten().view(np.uint8).reshape(len(words), -1), bits, count)
