"""The architectures. Each file holds all that is particular to one family of models."""

from cuqmv._checkpoints import gguf_config
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.architectures.base import Architecture
from cuqmv._models.architectures.llama import Llama
from cuqmv._models.architectures.mistral import Mistral
from cuqmv._models.architectures.mixtral import Mixtral
from cuqmv._models.architectures.qwen2 import Qwen2
from cuqmv._models.architectures.qwen3 import Qwen3
from cuqmv._models.architectures.qwen3_moe import Qwen3Moe
from cuqmv._models.config import Config

# By `model_type`.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
}


def read_architecture(checkpoint: Checkpoint, settings: Settings) -> Architecture:
    """`settings` are the keys of a GGUF or of config.json. It checks them, and reads no weight."""
    gguf = None
    if "general.architecture" in settings:
        spelled = {own: name for name, own in gguf_config.MODEL_TYPES.items()}
        settings.choice("general.architecture", [spelled.get(own, own) for own in ARCHITECTURES])
        gguf = gguf_config.translate(checkpoint, settings.file)
        settings = Settings(settings.file, gguf.config)
    model_type = settings.choice("model_type", ARCHITECTURES)
    # A model that also sees or hears has a model of another type inside it, for the text.
    text = settings.section("text_config")
    if text.get("model_type", str, model_type) != model_type:
        settings = Settings(settings.file, {**settings.as_written, **text.as_written})
    kind = ARCHITECTURES[model_type]
    config = Config(settings, kind.DEFAULTS, gguf)
    config.count("num_hidden_layers", most=len(checkpoint))  # Lists are made for all layers.
    return kind(config)
