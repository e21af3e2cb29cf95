"""compressed-tensors checkpoints of packed integers, of NVFP4 or of FP8."""

import re
from collections.abc import Collection, Iterable, Iterator

from cuqmv._arrays import Array
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.tools.fp4 import describe_nvfp4
from cuqmv._checkpoints.tools.fp8 import BY_CHANNEL, BY_TENSOR, block_in, describe_fp8
from cuqmv._checkpoints.tools.layers import SCALES, WORDS, Importer, Layer, Parts, unpack, words_for
from cuqmv._checkpoints.tools.rules import Rules
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._formats.fields import WHOLE_ROW
from cuqmv._runtime.device import CPU, Device

_INTEGERS, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_MIXED = "mixed-precision"
_FP8 = "float-quantized", "naive-quantized", "mxfp8-quantized"


def importer(settings: Settings, names: Collection[str]) -> Importer:
    usual = settings.choice("format", [_INTEGERS, _NVFP4, *_FP8, _MIXED])
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    if settings.get("transform_config", dict, {}):
        raise settings.unsupported("it has a transform_config, which is not supported")
    schemes: dict[str, Settings] = {}
    for group in settings.get("config_groups", dict).values():
        scheme = Settings(settings.file, {}).overridden(group)
        schemes |= dict.fromkeys(scheme.names("targets"), scheme)
    targeted = Rules(settings.file, ((p, schemes[t]) for p, t in _patterns(schemes)), names)
    ignored = Rules(settings.file, _patterns(settings.names("ignore")), names)

    def candidates(layer: Layer) -> Iterator[Settings]:
        if target := ignored.first(layer.name):
            raise layer.error(f"is quantized, but 'ignore' lists {quoted(target)}")
        # A file does not say which class a layer has, but only these two can be packed.
        classes = ["Embedding", "Linear"] if "embed" in layer.name else ["Linear", "Embedding"]
        return targeted.candidates(layer.name, next(filter(None, map(schemes.get, classes)), None))

    def describe(layer: Layer, scheme: Settings) -> Entry:
        if not layer.has("weight_packed"):
            return _describe_fp8(layer, scheme)
        format = scheme.choice(
            "format", [_INTEGERS, _NVFP4], _INTEGERS if usual == _MIXED else usual
        )
        return (_describe_nvfp4 if format == _NVFP4 else _describe_integers)(layer, scheme)

    return Importer("weight_packed", candidates, describe, reads_fp8=True)


def _patterns(targets: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each with its target, in the tool's order: names, and then patterns."""
    for target in sorted(targets, key=lambda target: (target.startswith("re:"), target)):
        yield target[3:] if target.startswith("re:") else f"{re.escape(target)}$", target


def _describe_nvfp4(layer: Layer, scheme: Settings) -> Entry:
    weights = scheme.section("weights")
    for key, value in {"type": "float", "num_bits": 4, "group_size": 16, "symmetric": True}.items():
        weights.choice(key, [value], value)
    return describe_nvfp4(layer, "weight_packed", "weight_global_scale", -1)


def _describe_fp8(layer: Layer, scheme: Settings) -> Entry:
    scheme.choice("format", _FP8, _FP8[0])
    weights = scheme.section("weights")
    for key, value in {"type": "float", "num_bits": 8, "symmetric": True}.items():
        weights.choice(key, [value], value)
    size = weights.get("group_size", int, 0)
    usual = "group" if size > 0 else "channel" if size else "tensor"
    match weights.choice("strategy", ["tensor", "channel", "group", "block"], usual):
        case "group":
            return describe_fp8(layer, [(1, weights.count("group_size"))])
        case "block":
            return describe_fp8(layer, [block_in(weights, "block_structure", (128, 128))])
        case strategy:
            return describe_fp8(layer, [BY_TENSOR if strategy == "tensor" else BY_CHANNEL])


def _check_scheme(scheme: Settings) -> Settings:
    for key in "input_activations", "output_activations":
        if key in scheme:
            raise scheme.unsupported(
                f"it has {key}; with integer weights, quantized activations are not supported"
            )
    weights = scheme.section("weights")
    weights.choice("type", ["int"], "int")
    return weights


def _describe_integers(layer: Layer, scheme: Settings) -> Entry:
    weights = _check_scheme(scheme)
    bits, symmetric = weights.choice("num_bits", range(1, 9)), weights.get("symmetric", bool, True)
    usual = "group" if weights.get("group_size", int, WHOLE_ROW) != WHOLE_ROW else "channel"
    in_groups = weights.choice("strategy", ["group", "channel"], usual) == "group"
    group_size = weights.get("group_size", int) if in_groups else WHOLE_ROW

    packed, scales = layer.take("weight_packed", WORDS), layer.take("weight_scale", SCALES)
    n, k = layer.integers("weight_shape", 2)
    groups = layer.count_groups(k, group_size)
    said = f"weight_shape {(n, k)}, num_bits {bits} and group_size {group_size}"
    layer.expect(packed, (n, words_for(k, bits)), said)
    layer.expect(scales, (n, groups), said)
    zeros = g_idx = None
    if not symmetric or layer.has("weight_zero_point"):
        zeros = layer.take("weight_zero_point", (*WORDS, "I8"))
        layer.expect(zeros, (n if zeros.type == "I8" else words_for(n, bits), groups), said)
    order = str(weights.as_written.get("actorder")).lower()
    is_shuffled = order in ("group", "dynamic", "true")
    if layer.has("weight_g_idx") or is_shuffled:
        g_idx = layer.take("weight_g_idx", ("I32", "I64"), [1])
        layer.expect(g_idx, (k,), said)

    def read_parts(device: Device) -> Parts:
        words, middle = packed.read(device), 1 << (bits - 1)
        points = _read_zeros(zeros, bits, n, device) if zeros else None
        if symmetric and points is not None and {int(points.min()), int(points.max())} != {middle}:
            raise layer.error(
                "has a weight_zero_point that is not 0, but the settings say symmetric"
            )
        of_columns = g_idx.read(CPU) if g_idx else None
        if of_columns is not None and not is_shuffled and (of_columns == -1).all():
            of_columns = None  # Early files keep the tool's placeholder.
        return Parts(
            lambda rows: unpack(words[rows], bits, k),
            scales.read(device),
            middle if points is None else points,
            groups=of_columns,
        )

    return layer.entry((n, k), bits, group_size, read_parts)


def _read_zeros(zeros: Tensor, bits: int, n: int, device: Device) -> Array:
    """Packed like the codes, or in early files a signed byte for each scale."""
    if zeros.type == "I8":
        return zeros.read(device).astype("i2") + (1 << (bits - 1))
    return unpack(zeros.read(device).T, bits, n).T
