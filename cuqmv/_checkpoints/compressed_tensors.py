"""compressed-tensors checkpoints in the pack-quantized format."""

from collections.abc import Callable

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.layers import SCALES, WORDS, Layer, Parts, layers_with, unpack, words_for
from cuqmv._checkpoints.safetensors import Tensor
from cuqmv._checkpoints.settings import Settings
from cuqmv._devices import CPU, Device
from cuqmv._formats import WHOLE_ROW


def read(settings: Settings, tensors: dict[str, Tensor]) -> dict[str, Entry]:
    settings.choice("format", ["pack-quantized", "mixed-precision"])
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    if settings.get("transform_config", dict, {}):
        raise settings.file.error("it has a transform_config, which is not supported")
    schemes: dict[str, Settings] = {}
    for group in settings.get("config_groups", dict).values():
        scheme = Settings(settings.file, {}).overridden(group)
        weights = _check_scheme(scheme)
        schemes |= dict.fromkeys(scheme.names("targets"), weights)

    ignored, targeted = _matcher(settings, settings.names("ignore")), _matcher(settings, [*schemes])
    entries = {}
    for layer in layers_with(tensors, "weight_packed"):
        if name := ignored(layer.name):
            raise layer.error(f"is quantized, but 'ignore' lists {quoted(name)}")
        # A file does not say which class a layer has, but only these two can be packed.
        classes = ["Embedding", "Linear"] if "embed" in layer.name else ["Linear", "Embedding"]
        target = targeted(layer.name) or next((c for c in classes if c in schemes), None)
        if target is None:
            raise layer.error(f"is quantized, but is none of the targets {quoted([*schemes])}")
        entries[layer.name] = _describe(layer, schemes[target])
    return entries


def _matcher(settings: Settings, targets: list[str]) -> Callable[[str], str | None]:
    """Gives a layer's target: its name, or else the first pattern in the tool's order."""
    names = set(targets)
    patterns = {t: settings.pattern(t[3:]) for t in sorted(names) if t.startswith("re:")}
    return lambda name: (
        name if name in names else next((t for t, p in patterns.items() if p.match(name)), None)
    )


def _check_scheme(scheme: Settings) -> Settings:
    scheme.choice("format", ["pack-quantized"], "pack-quantized")
    for key in "input_activations", "output_activations":
        if key in scheme:
            raise scheme.file.error(f"it has {key}; quantized activations are not supported")
    weights = scheme.section("weights")
    weights.choice("type", ["int"], "int")
    return weights


def _describe(layer: Layer, weights: Settings) -> Entry:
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
    if not symmetric:
        zeros = layer.take("weight_zero_point", WORDS)
        layer.expect(zeros, (words_for(n, bits), groups), said)
    elif layer.has("weight_zero_point"):
        raise layer.error("has a weight_zero_point, but the settings say symmetric")
    order = str(weights.as_written.get("actorder")).lower()
    if layer.has("weight_g_idx") or order in ("group", "dynamic", "true"):
        g_idx = layer.take("weight_g_idx", ("I32", "I64"), [1])
        layer.expect(g_idx, (k,), said)

    def read_parts(device: Device) -> Parts:
        words = packed.read(device)
        return Parts(
            lambda rows: unpack(words[rows], bits, k),
            scales.read(device),
            unpack(zeros.read(device).T, bits, n).T if zeros else 1 << bits - 1,
            groups=g_idx.read(CPU) if g_idx else None,
        )

    return layer.entry((n, k), bits, group_size, read_parts)
