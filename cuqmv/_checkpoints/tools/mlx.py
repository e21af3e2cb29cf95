"""MLX checkpoints in the modes affine, mxfp4 and mxfp8."""

from collections.abc import Collection

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools.fp4 import describe_mxfp4
from cuqmv._checkpoints.tools.fp8 import MX_BLOCK, fp8_entry
from cuqmv._checkpoints.tools.layers import SCALES, WORDS, Importer, Layer, Parts, unpack
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._runtime.device import Device

# What a layer's own settings leave out is MLX's default. Some converters mean the model's.
_DEFAULTS = {"bits": 4, "group_size": 64, "mode": "affine"}


def importer(settings: Settings, names: Collection[str]) -> Importer:
    def candidates(layer: Layer) -> list[Settings]:
        own = settings.as_written.get(layer.name, True)
        if own is False:
            raise layer.error("has scales, but the settings leave it out")
        if own is True or own == {}:
            return [settings]
        return [settings.overridden(_DEFAULTS).overridden(own), settings.overridden(own)]

    return Importer("scales", candidates, _describe)


def _describe(layer: Layer, settings: Settings) -> Entry:
    if (mode := settings.choice("mode", ["affine", "mxfp4", "mxfp8"], "affine")) != "affine":
        return _describe_mx(layer, mode)
    bits, group_size = settings.choice("bits", range(1, 9)), settings.get("group_size", int)
    packed = layer.take("weight", WORDS, (2, 3))
    scales, biases = (layer.take(suffix, SCALES, (2, 3)) for suffix in ("scales", "biases"))
    rows, (k, spare) = packed.shape[:-1], divmod(32 * packed.shape[-1], bits)
    said = f"bits {bits} and group_size {group_size}"
    if spare:
        raise packed.error(f"has shape {packed.shape}, which is no whole row with {said}")
    for tensor in scales, biases:
        layer.expect(tensor, (*rows, layer.count_groups(k, group_size)), said)

    def read_parts(device: Device) -> Parts:
        words, scale, offset = (
            t.read(device).reshape(-1, t.shape[-1]) for t in (packed, scales, biases)
        )
        return Parts(lambda some: unpack(words[some], bits, k), scale, 0, offset)

    return layer.entry((*rows, k), bits, group_size, read_parts)


def _describe_mx(layer: Layer, mode: str) -> Entry:
    """The mode fixes the bits and the group size."""
    packed, scales = layer.take("weight", WORDS, (2, 3)), layer.take("scales", ["U8"], (2, 3))
    *rows, words = packed.shape
    if mode == "mxfp4":
        return describe_mxfp4(layer, (*rows, 8 * words), packed, scales)
    layer.refuse_others()
    return fp8_entry(layer, packed, (*rows, 4 * words), scales, [MX_BLOCK])
