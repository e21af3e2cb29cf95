"""A model in safetensors: which tool quantized it, and what is left as plain tensors."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuqmv._checkpoints import awq, compressed_tensors, gptq, hqq, mlx
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.safetensors import Tensor
from cuqmv._checkpoints.settings import Settings, find_quantization, read_config

_IMPORTERS: dict[str, Callable[[Settings, dict[str, Tensor]], dict[str, Entry]]] = {
    "gptq": gptq.read,
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "mlx": mlx.read,
    "hqq": lambda settings, tensors: {},  # It needs no settings, and is always looked for.
}
# The ends of names that only quantized layers have.
_QUANTIZED = "qweight", "qzeros", "g_idx", "weight_packed", "weight_scale", "weight_scale_inv"


def read(folder: Path, tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The model's config, and its entries."""
    config = read_config(folder, "config.json")
    tool, settings = find_quantization(folder, config)
    plain = dict(tensors)
    layers = hqq.read(plain)
    if settings:
        if tool not in _IMPORTERS:
            raise settings.file.error(
                f"quant_method is {quoted(tool)}, which is not supported; "
                f"it must be one of {', '.join(_IMPORTERS)}"
            )
        layers |= _IMPORTERS[tool](settings, plain)
    for tensor in plain.values():
        _check_plain(tensor, tool, layers)
    problems = [entry.problem for entry in layers.values() if entry.problem]
    if problems and len(problems) == len(layers):
        raise problems[0]

    entries = {name: tensor.entry() for name, tensor in plain.items()}
    entries |= {f"{name}.weight": entry for name, entry in layers.items()}
    return dict(config.as_written) if config else {}, dict(sorted(entries.items()))


def _check_plain(tensor: Tensor, tool: str | None, layers: dict[str, Entry]) -> None:
    layer, _, suffix = tensor.name.rpartition(".")
    if suffix == "weight" and layer in layers:
        raise tensor.error("is there both quantized and not")
    if suffix in _QUANTIZED or (suffix, tensor.type) == ("weight", "U32"):
        reason = (
            f"it fits no whole layer of {tool}"
            if tool
            else "no config.json or quantize_config.json beside the file says how it is packed"
        )
        raise tensor.error(f"belongs to a quantized layer, but {reason}")
