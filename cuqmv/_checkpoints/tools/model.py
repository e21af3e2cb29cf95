"""A model in safetensors: which tool quantized it, and what is left as plain tensors."""

import re
from collections.abc import Callable, Collection

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import Tensor
from cuqmv._checkpoints.files import CheckpointError, UnsupportedError, quoted
from cuqmv._checkpoints.tools import (
    auto_round,
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    hqq,
    mlx,
    modelopt,
)
from cuqmv._checkpoints.tools.layers import WORDS, Importer, Layer
from cuqmv._checkpoints.tools.rules import PatternError
from cuqmv._checkpoints.tools.settings import Folder, Settings, find_quantization

# These need no settings, and are always looked for.
_SELF_DESCRIBING = {"hqq": hqq.IMPORTER, "bitsandbytes": bitsandbytes.IMPORTER}
_TOOLS: dict[str, Callable[[Settings, Collection[str]], Importer]] = {
    "gptq": gptq.importer,
    "awq": awq.importer,
    "auto-round": auto_round.importer,
    "compressed-tensors": compressed_tensors.importer,
    "mlx": mlx.importer,
    "modelopt": modelopt.importer,
    "mxfp4": gpt_oss.importer,
    "fp8": fp8.importer,
    "mxfp8": fp8.importer,
}

# Tensors that only quantized layers have, of these tools and of others.
_QUANTIZED = re.compile(
    r"qweight|qzeros|g_idx|q_weight|trellis|SCB|_?weight_(packed|scale|scale_inv|qdata)"
    r"|weight\.(absmax|quant_map|quant_state\..*|nested_.*|_data.*|_scale|_shift)"
)
_SCALE = re.compile(r"s|.*scales?|.*absmax|codebooks")
# Attention's own scales, by tensor or by head, serve to quantize the cache, which stays in 16 bits.
_FOR_THE_CACHE = re.compile(r"(q|k|v|kv|prob)_(scale|zero_point)")


def read(folder: Folder, tensors: dict[str, Tensor]) -> dict[str, Entry]:
    tool, settings = find_quantization(folder)
    modules: dict[str, dict[str, Tensor]] = {}
    stacks = fp8.stacks_as_layers(tensors)
    for name, tensor in tensors.items():
        module, suffix = (
            (tool == "mxfp4" and gpt_oss.split(name)) or stacks.get(name) or _split(name)
        )
        modules.setdefault(module, {})[suffix] = tensor
    importers = list(_SELF_DESCRIBING.values())
    if settings and tool not in _SELF_DESCRIBING:
        importers.append(_TOOLS[settings.choice("quant_method", _TOOLS, tool)](settings, modules))

    entries, quantized = {}, []
    for name, own in modules.items():
        if importers[-1].reads_fp8:
            own = {suffix: t for suffix, t in own.items() if not _is_for_the_cache(suffix, t)}
        if importer := next((each for each in importers if each.find_marker(own)), None):
            entry, own = _import(Layer(name, own), importer, tool)
            if not importer.ending and name in tensors:
                raise tensors[name].error("is there both quantized and not")
            ending = "" if name in stacks else importer.ending
            entries[name + ending if name else "weight"] = entry
            quantized.append(entry)
        elif packed := _unclaimed(own, tool):
            refused = {tensor.name: _refusal(tensor, tool) for tensor in packed}
            if not any(suffix.endswith("_blocks") for suffix in own):
                refused = {_join(name, "weight"): _refusal(packed[0], tool)}
                own = {suffix: tensor for suffix, tensor in own.items() if suffix == "bias"}
            entries |= refused
            quantized += refused.values()
        entries |= {t.name: t.entry() for t in own.values() if t.name not in entries}

    # If no layer fits its settings, the fault is the model's. If some are only unsupported, the
    # float tensors are still of use.
    problems = [entry.problem for entry in quantized if entry.problem]
    if problems and len(problems) == len(quantized):
        faults = [problem for problem in problems if not isinstance(problem, UnsupportedError)]
        if faults or len(entries) == len(problems):
            raise (faults or problems)[0]
    return dict(sorted(entries.items()))


def _split(name: str) -> tuple[str, str]:
    """A tensor's module, and its name there. Some tools hang further tensors under `weight`."""
    module, found, rest = f".{name}".rpartition(".weight.")
    if found and _QUANTIZED.fullmatch(f"weight.{rest}"):
        return module[1:], f"weight.{rest}"
    module, _, suffix = name.rpartition(".")
    return (module, suffix) if module else ("", name)


def _is_for_the_cache(suffix: str, tensor: Tensor) -> bool:
    """Some models have a gain of such a name, but it has a value for each column of a head."""
    return bool(_FOR_THE_CACHE.fullmatch(suffix)) and tensor.shape[-1:] in ((), (1,))


def _join(module: str, suffix: str) -> str:
    return f"{module}.{suffix}" if module else suffix


def _import(layer: Layer, importer: Importer, tool: str | None) -> tuple[Entry, dict[str, Tensor]]:
    """The layer's weight, and its other tensors. A layer that cannot be read keeps only a bias."""
    try:
        entry = importer.read(layer)
        if "weight" in layer.left:
            raise layer.left["weight"].error("is there both quantized and not")
        if packed := _unclaimed(layer.left, tool):
            raise _unclaimed_error(packed[0], tool)
        return entry, layer.left
    except PatternError:
        raise
    except CheckpointError as error:
        marker = importer.find_marker(layer.tensors)
        assert marker
        entry = Entry.unsupported(marker.shape, marker.type, 0, error)
        return entry, {suffix: t for suffix, t in layer.tensors.items() if suffix == "bias"}


def _unclaimed(module: dict[str, Tensor], tool: str | None) -> list[Tensor]:
    """The tensors of a module that mean nothing without an importer."""
    has_scales = any(_SCALE.fullmatch(suffix) for suffix in module)

    def is_packed(suffix: str, tensor: Tensor) -> bool:
        if _QUANTIZED.fullmatch(suffix):
            return True
        if not tensor.type.startswith(("I", "U")) or len(tensor.shape) < 2:
            return False
        is_in_blocks = suffix.endswith(("_blocks", "_scales")) and tensor.type == "U8"
        return suffix == "weight" or (has_scales and (is_in_blocks or tool is not None))

    found = [tensor for suffix, tensor in module.items() if is_packed(suffix, tensor)]
    return [module["weight"], *found] if found and "weight" in module else found


def _refusal(tensor: Tensor, tool: str | None) -> Entry:
    return Entry.unsupported(tensor.shape, tensor.type, 0, _unclaimed_error(tensor, tool))


def _unclaimed_error(tensor: Tensor, tool: str | None) -> CheckpointError:
    start = f"is {quoted(tensor.type)} and belongs to a quantized layer, but"
    if tool:
        return UnsupportedError(*tensor.error(f"{start} it fits no whole layer of {tool}").args)
    error = tensor.error(
        f"{start} no config.json or quantize_config.json beside the file says how it is packed"
    )
    # With its settings, a model of these tensors could be read.
    is_known = tensor.type in WORDS
    return error if is_known else UnsupportedError(*error.args)
