"""From a checkpoint's settings to a model whose parameters are on `meta`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedModel

from cuqmv._checkpoints.end_tokens import end_tokens
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._torch.experts import add_flags

# These describe the files, or choose code to run, and neither is the model's affair.
_LEFT_OUT = "quantization_config", "quantization", "compression_config", "format", "auto_map"
_LEFT_OUT += ("attn_implementation", "experts_implementation", "fusion_config")  # type: ignore[assignment]
_BY_TASK = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"


def find_config_class(settings: Mapping[str, Any], file: File) -> Any:
    model_type = settings.get("model_type")
    if model_type is None:
        raise file.error("no config.json with a model_type says what kind of model it is")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise file.error(
            f"model_type is {quoted(model_type)}, which transformers {transformers.__version__} "
            "does not have; code that comes with a model is never run"
        )
    return CONFIG_MAPPING[model_type]


def make_config(settings: dict[str, Any], changes: Mapping[str, Any], file: File) -> Any:
    """`changes` are the caller's, and replace settings."""
    if settings.get("model_type") == "mistral" and "layer_types" in settings:  # As in AutoConfig.
        settings = settings | {"model_type": "ministral", "architectures": None}
    kind = find_config_class(settings, file)
    try:
        config, unknown = kind.from_dict(
            kind._decode_special_floats(_cleaned(settings)), return_unused_kwargs=True, **changes
        )
    except Exception as error:  # Its errors have no common base.
        raise file.error(f"transformers refuses its settings: {quoted(str(error))}") from error
    if unknown:
        name = next(iter(unknown))
        raise TypeError(f"{name!r} is no argument of from_pretrained, nor of {kind.__name__}")
    return config


def _cleaned(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _cleaned(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _LEFT_OUT and not key.startswith("_")
    }


def build(config: Any, dtype: torch.dtype, attention: str | None, file: File) -> Any:
    """Its buffers, which no file need hold, have their values and are on the CPU."""
    kind = _find_class(config, file)
    try:
        with torch.device("meta"):
            model = kind._from_config(config, dtype=dtype, attn_implementation=attention)
    except Exception as error:
        raise file.error(f"its settings make no {kind.__name__}: {quoted(str(error))}") from error
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = (
                torch.zeros_like(buffer, device="cpu") if buffer.is_meta else buffer
            )
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
    add_flags(model)
    config.architectures = [kind.__name__]
    return model.eval()


def _find_class(config: Any, file: File) -> Any:
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel):
            return kind
    tables = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _BY_TASK]
    tables = tables[1:] if config.is_encoder_decoder else tables
    for table in *tables, transformers.MODEL_MAPPING:
        if type(config) in table:
            return table[type(config)]
    raise file.error(f"its architectures, {quoted(config.architectures)}, are not transformers'")


def read_generation_config(model: Any, folder: Path, settings: Settings) -> None:
    if not model.can_generate():
        return
    path = folder / "generation_config.json"
    if "general.architecture" not in settings and path.is_file():
        try:
            model.generation_config = GenerationConfig.from_pretrained(folder)
        except (OSError, TypeError, ValueError) as error:
            raise File(path).error(f"transformers refuses it: {quoted(str(error))}") from error
    if ends := sorted(end_tokens(settings, folder)):
        model.generation_config.eos_token_id = ends if len(ends) > 1 else ends[0]
