"""AWQ checkpoints in the GEMM layout."""

from cuqmv._arrays import Array, ceil_div
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.layers import SCALES, WORDS, Layer, Parts, layers_with, unpack
from cuqmv._checkpoints.safetensors import Tensor
from cuqmv._checkpoints.settings import Settings
from cuqmv._devices import Device


def read(settings: Settings, tensors: dict[str, Tensor]) -> dict[str, Entry]:
    for key in "version", "format", "checkpoint_format":
        settings.choice(key, ["gemm"], "gemm")
    settings.choice("bits", [4])
    settings.choice("zero_point", [True], True)
    if settings.get("backend", str, None) == "llm-awq":
        raise settings.file.error("backend is 'llm-awq', whose layout is not supported")
    group_size = settings.get("group_size", int)
    return {layer.name: _describe(layer, group_size) for layer in layers_with(tensors, "qweight")}


def _describe(layer: Layer, group_size: int) -> Entry:
    qweight, qzeros = layer.take("qweight", WORDS), layer.take("qzeros", WORDS)
    scales, (k, words) = layer.take("scales", SCALES), qweight.shape
    groups, said = layer.count_groups(k, group_size), f"version 'gemm' and group_size {group_size}"
    layer.expect(scales, (groups, 8 * words), said)
    layer.expect(qzeros, (groups, words), said)

    def read_parts(device: Device) -> Parts:
        packed = qweight.read(device)

        def codes(rows: slice) -> Array:
            whole = _channels(packed[:, rows.start // 8 : ceil_div(rows.stop, 8)])
            return whole[rows.start % 8 :][: rows.stop - rows.start]

        return Parts(codes, scales.read(device).T, _channels(qzeros.read(device)))

    return layer.entry((8 * words, k), 4, group_size, read_parts)


def _channels(words: Array) -> Array:
    """A row for each channel. A word's nibbles are channels 0, 2, 4, 6, 1, 3, 5 and 7."""
    nibbles = unpack(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 2, 4)
    return nibbles.transpose(1, 3, 2, 0).reshape(-1, len(words))
