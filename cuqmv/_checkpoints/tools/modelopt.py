"""NVFP4 checkpoints from NVIDIA's Model Optimizer. Its tensors show if a layer is quantized."""

from collections.abc import Collection

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools.fp4 import describe_nvfp4
from cuqmv._checkpoints.tools.layers import Importer, Layer
from cuqmv._checkpoints.tools.settings import Settings


def importer(settings: Settings, names: Collection[str]) -> Importer:
    if "quantization" in settings:  # As in hf_quant_config.json.
        settings = settings.section("quantization")
    settings.choice("quant_algo", ["nvfp4", "w4a16_nvfp4"])
    settings.choice("group_size", [16], 16)
    return Importer("weight_scale_2", lambda layer: [None], _describe)


def _describe(layer: Layer, _: None) -> Entry:
    return describe_nvfp4(layer, "weight", "weight_scale_2", 1)
