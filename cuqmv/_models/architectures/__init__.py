"""The architectures. Each file holds all that is particular to one family of models."""

from cuqmv._checkpoints import gguf_config
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.architectures.base import Architecture, has_mtp, has_trunk
from cuqmv._models.architectures.gemma3 import Gemma3
from cuqmv._models.architectures.gemma4 import Gemma4, Gemma4Unified
from cuqmv._models.architectures.gpt_oss import GptOss
from cuqmv._models.architectures.llama import Llama
from cuqmv._models.architectures.mistral import Mistral
from cuqmv._models.architectures.mixtral import Mixtral
from cuqmv._models.architectures.qwen2 import Qwen2
from cuqmv._models.architectures.qwen3 import Qwen3
from cuqmv._models.architectures.qwen3_5 import Qwen35
from cuqmv._models.architectures.qwen3_5_moe import Qwen35Moe
from cuqmv._models.architectures.qwen3_moe import Qwen3Moe
from cuqmv._models.config import Config

# By `model_type`. A model that also sees or hears has its text model's type without the `_text`.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5_text": Qwen35,
    "qwen3_5_moe_text": Qwen35Moe,
    "gpt_oss": GptOss,
    "gemma3_text": Gemma3,
    "gemma4_text": Gemma4,
    "gemma4_unified_text": Gemma4Unified,
}
_IN_CONFIG = {name.removesuffix("_text"): kind for name, kind in ARCHITECTURES.items()}
_SPELLED = {model_type: name for name, model_type in gguf_config.MODEL_TYPES.items()}
_IN_GGUF = {
    _SPELLED.get(name, name): kind
    for name, kind in ARCHITECTURES.items()
    if name in gguf_config.SETTINGS
}
# The other architectures for whose GGUFs transformers has a table.
THROUGH_TRANSFORMERS = {"qwen2moe", "gemma2", "phi3", "gpt2", "bloom", "falcon", "stablelm"}
THROUGH_TRANSFORMERS |= {"starcoder2", "nemotron", "mamba", "lfm2"}


def check_architecture(settings: Settings) -> type[Architecture]:
    """Refuses what is not supported, from the keys of a GGUF or of config.json alone."""
    if "general.architecture" in settings:
        name = settings.get(key := "general.architecture", str)
        kind, supported = _IN_GGUF.get(name), _IN_GGUF
        advice = "; try cuqmv.transformers" if name in THROUGH_TRANSFORMERS else ""
    else:
        name = settings.get(key := "model_type", str)
        kind, supported = ARCHITECTURES.get(name) or _IN_CONFIG.get(name), _IN_CONFIG
        advice = "; try cuqmv.transformers, which takes the architectures of transformers"
    if not kind:
        raise settings.unsupported(
            f"{key} is {quoted(name)}, which is not supported; it must be one of "
            f"{', '.join(supported)}{advice}"
        )
    kind.refuse_variants(_text_part(settings))
    return kind


def read_architecture(checkpoint: Checkpoint, settings: Settings) -> Architecture:
    """`settings` are the keys of a GGUF or of config.json. It checks them, and reads no weight."""
    kind, gguf = check_architecture(settings), None
    if has_mtp(checkpoint) and not has_trunk(checkpoint):
        raise settings.file.error("it has only an MTP head; give it as the draft of its model")
    if "general.architecture" in settings:
        gguf = gguf_config.translate(checkpoint, settings.file)
        settings, kind = (
            Settings(settings.file, gguf.config),
            ARCHITECTURES[gguf.config["model_type"]],
        )
    config = Config(_text_part(settings), kind.DEFAULTS, gguf)
    config.count("num_hidden_layers", most=len(checkpoint))  # Lists are made for all layers.
    return kind(config)


def _text_part(settings: Settings) -> Settings:
    """Of a model that also sees or hears. Either level may tie the head to the embedding."""
    if settings.get("model_type", str, "") in ARCHITECTURES or "text_config" not in settings:
        return settings
    text = settings.section("text_config")
    tied = {"tie_word_embeddings": True} if settings.get("tie_word_embeddings", bool, False) else {}
    return Settings(settings.file, {**text.as_written, **tied})
