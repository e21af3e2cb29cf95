"""GPTQ checkpoints, as AutoGPTQ and GPTQModel write them."""

from collections.abc import Collection, Iterable

import numpy as np

from cuqmv._arrays import Array
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools.layers import SCALES, WORDS, Importer, Layer, Parts, unpack, words_for
from cuqmv._checkpoints.tools.rules import Rules
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._runtime.device import CPU, Device

_VARIANTS = "gptq", "gptq_v2", "gptq_p"
_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def importer(settings: Settings, names: Collection[str]) -> Importer:
    key = "checkpoint_format" if "checkpoint_format" in settings else "format"
    variant = settings.choice(key, _VARIANTS, "gptq")
    settings.choice("is_marlin_format", [False], False)
    settings.choice("pack_dtype", ["int32"], "int32")
    for key in "rotation", "adapter":
        if key in settings:
            raise settings.unsupported(f"it has a {key}, which is not supported")
    borrows = _written_by_gptqmodel(settings)

    dynamic = settings.get("dynamic", dict, {})
    left_out = Rules(settings.file, ((t[2:], t) for t in dynamic if t.startswith("-:")), names)
    changes = ((t.removeprefix("+:"), own) for t, own in dynamic.items() if not t.startswith("-:"))
    rules = Rules(settings.file, changes, names)

    def candidates(layer: Layer) -> Iterable[object]:
        if left_out.first(layer.name):
            raise layer.error("is quantized, but 'dynamic' in the settings leaves it out")
        return rules.candidates(layer.name, {})

    return Importer(
        "qweight",
        candidates,
        lambda layer, own: describe(layer, settings.overridden(own), variant, borrows),
    )


def _written_by_gptqmodel(settings: Settings) -> bool:
    """It signs its files in meta.quantizer, in either config file."""
    return any(
        "gptqmodel" in str(meta.get("quantizer")).lower()
        for meta in settings.all_values("meta")
        if isinstance(meta, dict)
    )


def describe(layer: Layer, settings: Settings, variant: str, borrows: bool = False) -> Entry:
    """Version 1 stores each zero point less one, so that 0 wraps round. GPTQModel subtracts from
    the whole word, where a 0 `borrows` from the next channel. Other tools go code by code, and
    so does it with 3 bits."""
    bits, group_size = settings.choice("bits", range(2, 9)), settings.get("group_size", int)
    symmetric, shuffled = settings.get("sym", bool, None), settings.get("desc_act", bool, None)
    borrows &= bits in _ONES
    qweight, scales = layer.take("qweight", WORDS), layer.take("scales", SCALES)
    g_idx = None
    if layer.has("g_idx") or (shuffled and group_size != -1):
        g_idx = layer.take("g_idx", ("I32", "I64"), [1])
    qzeros = layer.take("qzeros", WORDS) if layer.has("qzeros") or not symmetric else None

    n, k = qweight.shape[1], g_idx.shape[0] if g_idx else qweight.shape[0] * 32 // bits
    groups, said = layer.count_groups(k, group_size), f"bits {bits} and group_size {group_size}"
    layer.expect(qweight, (words_for(k, bits), n), said)
    layer.expect(scales, (groups, n), said)
    if qzeros:
        layer.expect(qzeros, (groups, words_for(n, bits)), said)
    if bits in (5, 6) and (variant != "gptq_p" or k % 32 or n % 32):
        rule = "they need checkpoint_format 'gptq_p', and N and K in multiples of 32"
        return layer.unsupported((n, k), f"int{bits}", f"has {bits} bits in {variant!r}; {rule}")
    if bits == 3 and (variant == "gptq_p" or k % 32):
        rule = "they need checkpoint_format 'gptq' or 'gptq_v2', and K in multiples of 32"
        return layer.unsupported((n, k), "int3", f"has 3 bits in {variant!r}; {rule}")

    def read_zeros(device: Device) -> Array | int:
        if not qzeros:
            return 1 << (bits - 1)
        words = qzeros.read(device).view(np.uint32)
        if variant == "gptq" and borrows:
            words = words + np.uint32(_ONES[bits])
        zeros = _unpack(words, bits, n).T
        if variant == "gptq" and not borrows:
            zeros = (zeros + np.uint8(1)) & np.uint8((1 << bits) - 1)
        if symmetric and (found := {int(zeros.min()), int(zeros.max())} - {1 << (bits - 1)}):
            raise layer.error(
                f"has a zero point of {found.pop()} when read as checkpoint_format {variant!r}, "
                f"but with sym it must be {1 << (bits - 1)}: one of those two settings is wrong"
            )
        return zeros

    def read_parts(device: Device) -> Parts:
        words, of_columns = qweight.read(device).T, g_idx.read(CPU) if g_idx else None
        if shuffled is False and of_columns is not None and (np.diff(of_columns) < 0).any():
            raise layer.error("has a shuffled g_idx, but desc_act is false")
        return Parts(
            lambda rows: _unpack(words[rows], bits, k),
            scales.read(device).T,
            read_zeros(device),
            groups=of_columns,
        )

    return layer.entry((n, k), bits, group_size, read_parts)


def _unpack(words: Array, bits: int, count: int) -> Array:
    if bits not in (5, 6):
        return unpack(words, bits, count)
    # Each 32 codes are four words of low nibbles, and then words of their high bits.
    blocks = words.reshape(-1, bits)
    codes = unpack(blocks[:, :4], 4, 32) | unpack(blocks[:, 4:], bits - 4, 32) << 4
    return codes.reshape(len(words), count)
