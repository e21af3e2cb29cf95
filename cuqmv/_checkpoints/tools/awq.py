"""AWQ checkpoints in the GEMM layout."""

from collections.abc import Collection

import numpy as np

from cuqmv._arrays import Array, ceil_div, to_numpy
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools.layers import SCALES, WORDS, Importer, Layer, Parts, unpack
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._runtime.device import Device

_SAMPLED_WORDS = 1 << 16


def importer(settings: Settings, names: Collection[str]) -> Importer:
    for key in "version", "format", "checkpoint_format":
        settings.choice(key, ["gemm"], "gemm")
    if settings.get("backend", str, None) == "llm-awq":
        raise settings.unsupported("backend is 'llm-awq', whose layout is not supported")
    return Importer("qweight", lambda layer: [settings], describe)


def describe(layer: Layer, settings: Settings) -> Entry:
    settings.choice("bits", [4])
    group_size, symmetric = (
        settings.get("group_size", int),
        not settings.get("zero_point", bool, True),
    )
    interleaved = settings.choice("pack_method", ["reorder", "order"], "reorder") == "reorder"
    qweight, qzeros = layer.take("qweight", WORDS), layer.take("qzeros", WORDS)
    scales, (k, words) = layer.take("scales", SCALES), qweight.shape
    groups, said = layer.count_groups(k, group_size), f"version 'gemm' and group_size {group_size}"
    layer.expect(scales, (groups, 8 * words), said)
    layer.expect(qzeros, (groups, words), said)

    def read_parts(device: Device) -> Parts:
        packed, zeros = qweight.read(device), _channels(qzeros.read(device), interleaved)
        if symmetric and (found := {int(zeros.min()), int(zeros.max())} - {8}):
            raise layer.error(f"has a zero point of {found.pop()}, not 8, but zero_point is False")
        if "pack_method" in settings and not symmetric and not _looks_unsigned(packed):
            raise layer.error(
                "may hold signed codes, which are not supported: the settings have a pack_method, "
                "as Quark's do, and the codes do not gather round 8 as unsigned ones do"
            )

        def codes(rows: slice) -> Array:
            whole = _channels(packed[:, rows.start // 8 : ceil_div(rows.stop, 8)], interleaved)
            return whole[rows.start % 8 :][: rows.stop - rows.start]

        return Parts(codes, scales.read(device).T, zeros)

    return layer.entry((8 * words, k), 4, group_size, read_parts)


def _channels(words: Array, interleaved: bool) -> Array:
    """A row for each channel. Interleaved, a word's nibbles are channels 0, 2, 4, 6, 1, 3, 5, 7."""
    nibbles = unpack(words, 4, 8 * words.shape[1])
    if not interleaved:
        return nibbles.T
    return nibbles.reshape(len(words), -1, 2, 4).transpose(1, 3, 2, 0).reshape(-1, len(words))


def _looks_unsigned(words: Array) -> bool:
    """Quark's settings do not say. Of trained weights' nibbles, about 80% are 4 to 11 if they are
    unsigned, and 20% if they are in two's complement."""
    rows = to_numpy(words[:: ceil_div(words.size, _SAMPLED_WORDS)])
    nibbles = unpack(rows, 4, 8 * rows.shape[1])
    return bool(np.mean((nibbles >= 4) & (nibbles < 12)) > 0.6)
