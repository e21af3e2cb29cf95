"""NVFP4 and FP8 checkpoints from NVIDIA's Model Optimizer. Its tensors show which layers are
quantized, and in a model of mixed precision which of the two each is."""

from collections.abc import Collection

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools.fp4 import describe_nvfp4
from cuqmv._checkpoints.tools.fp8 import BY_CHANNEL, BY_TENSOR, MX_BLOCK, describe_fp8
from cuqmv._checkpoints.tools.layers import Importer, Layer
from cuqmv._checkpoints.tools.settings import Settings

_NVFP4 = "nvfp4", "w4a16_nvfp4"
_FP8 = {"fp8": BY_TENSOR, "fp8_per_channel_per_token": BY_CHANNEL, "mxfp8": MX_BLOCK}
_IN_BLOCKS, _MIXED = "fp8_pb_wo", "mixed_precision"


def importer(settings: Settings, names: Collection[str]) -> Importer:
    if "quantization" in settings:  # As in hf_quant_config.json.
        settings = settings.section("quantization")
    if settings.choice("quant_algo", [*_NVFP4, *_FP8, _IN_BLOCKS, _MIXED]) in _NVFP4:
        settings.choice("group_size", [16], 16)
    by_layer = settings.get("quantized_layers", dict, {})

    def candidates(layer: Layer) -> list[Settings]:
        return [settings.overridden(by_layer.get(layer.name, {}))]

    return Importer("weight_scale_2", candidates, _describe, reads_fp8=True)


def _describe(layer: Layer, settings: Settings) -> Entry:
    if layer.has("weight_scale_2"):
        settings.choice("quant_algo", [*_NVFP4, _MIXED])
        return describe_nvfp4(layer, "weight", "weight_scale_2", 1)
    algorithm = settings.choice("quant_algo", [*_FP8, _IN_BLOCKS, _MIXED])
    if algorithm == _MIXED:  # The settings have the layer under another name, as for experts.
        return describe_fp8(layer, [*_FP8.values(), (128, 128)])
    block = _FP8.get(algorithm) or (settings.count("group_size", 128),) * 2
    return describe_fp8(layer, [block, BY_TENSOR])  # A stack may have one scale for each expert.
