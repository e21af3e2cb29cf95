"""A transformers config, from a GGUF's keys as _checkpoints/gguf_config.py translates them.

For an architecture that cuqmv has no table for, transformers' own names the settings.
"""

import math
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING
from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.gguf_config import ROPE_DIVISORS, SETTINGS, find_model_type, translate
from cuqmv._checkpoints.tools.settings import Settings

# transformers' tables lack these keys, or give them to settings that their models do not read.
_CORRECTIONS = {
    "gpt2": {"context_length": "n_positions", "feed_forward_length": "n_inner"},
    "phi3": {"attention.sliding_window": "sliding_window"},
}


def check_model_type(keys: Settings) -> str:
    model_type = find_model_type(keys)
    if model_type not in SETTINGS | GGUF_CONFIG_MAPPING or model_type not in CONFIG_MAPPING:
        problem = f"transformers has no table for the architecture {quoted(model_type)}"
        raise keys.file.error(problem)
    return model_type


def read(checkpoint: Checkpoint, file: File) -> dict[str, Any]:
    """What config.json would hold."""
    model_type = check_model_type(Settings(file, checkpoint.metadata))
    table = None if model_type in SETTINGS else _table(model_type)
    config, _, limits, divisors = translate(checkpoint, file, table)
    context = Settings(file, config).count("max_position_embeddings", None)
    for limit in limits:
        if not context or limit.length < context:
            raise file.error(limit.problem)
    if divisors is not None:
        if "rope_scaling" in config:
            raise file.error(f"transformers cannot scale RoPE by a factor and by {ROPE_DIVISORS}")
        base = Settings(file, config).positive("rope_theta", 1e4, above=1)
        config["rope_scaling"] = _dividing(divisors, base, context or 2048)
    return {**GGUF_CONFIG_DEFAULTS_MAPPING.get(model_type, {}), **config}


def _table(model_type: str) -> dict[str, str]:
    table = {"attention.key_length": "head_dim"}
    if hasattr(CONFIG_MAPPING[model_type], "rope_parameters"):
        table["rope.freq_base"] = "rope_theta"
    table |= {key: setting for key, setting in GGUF_CONFIG_MAPPING[model_type].items() if setting}
    return table | _CORRECTIONS.get(model_type, {})


def _dividing(divisors: Any, base: float, context: int) -> dict[str, Any]:
    """The scaling that divides each frequency so. The tensor is all that is left of Llama 3's.

    That one divides low frequencies by a factor, keeps high ones, and blends the two in between,
    linearly in the frequency. Two blended frequencies give that line.
    """
    frequencies, factor = base ** -(np.arange(len(divisors)) / len(divisors)), divisors.max()
    if factor > 1:
        blend = (factor / divisors - 1) / (factor - 1)
        first = max(int(np.argmax(blend < 1)) - 1, 0)
        between = np.flatnonzero((blend > 0) & (blend < 1))
        points = between if len(between) > 1 else np.arange(first, min(first + 2, len(blend)))
        if np.ptp(blend[points]):
            low, high = np.polyval(np.polyfit(blend[points], frequencies[points], 1), [0, 1])
            fitted = np.clip((frequencies - low) / (high - low), 0, 1)
            if 0 < low < high and np.allclose(factor / (1 + fitted * (factor - 1)), divisors, 1e-5):
                trained = min(8192, context // 2)
                laps = [float(edge * trained / (2 * math.pi)) for edge in (low, high)]
                return {
                    "rope_type": "llama3",
                    "factor": float(factor),
                    "low_freq_factor": laps[0],
                    "high_freq_factor": laps[1],
                    "original_max_position_embeddings": trained,
                }
    each = dict.fromkeys(("short_factor", "long_factor"), divisors.tolist())
    same = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": context}
    return {"rope_type": "longrope", **each, **same}
