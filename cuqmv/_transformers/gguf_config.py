"""A transformers config, from the keys of a GGUF.

transformers' own table names most keys. It passes over the others, such as those that scale RoPE,
and a model without them runs and is wrong. So here each key is used, or refused.
"""

import math
from typing import Any

import numpy as np
from transformers import CONFIG_MAPPING
from transformers.integrations import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import File, quoted
from cuqmv._interop.caller import on_host

ROPE_DIVISORS = "rope_freqs.weight"
# Where transformers' table has another name for an architecture, and its config yet another.
_TABLES = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss"}
_MODEL_TYPES = {"gemma3": "gemma3_text"}
_MORE_KEYS = {
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_OWN_KEYS = {
    "gpt2": {"context_length": "n_positions", "feed_forward_length": "n_inner"},
    "gpt_oss": {"expert_feed_forward_length": "intermediate_size"},
    "qwen2_moe": {
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    },
    "qwen3_moe": {"expert_feed_forward_length": "moe_intermediate_size"},
    "mixtral": {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
}
# The values at which a key does nothing.
_NEUTRAL: dict[str, Any] = {"expert_count": 0, "expert_used_count": 0, "pooling_type": 0}
_NEUTRAL |= {"attention.causal": True, "rope.scaling.attn_factor": 1, "attention.sliding_window": 0}
_NEUTRAL |= {"tensor_data_layout": "Meta AI original pth"}
_YARN = {"original_context_length": "original_max_position_embeddings"}
_YARN |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3": 62}  # By their layers. No key gives their query's scale.


def read(checkpoint: Checkpoint, file: File) -> dict[str, Any]:
    """What config.json would hold."""
    metadata = checkpoint.metadata
    architecture = str(metadata["general.architecture"])
    name, prefix = _TABLES.get(architecture, architecture), f"{architecture}."
    model_type = _MODEL_TYPES.get(name, name)
    if name not in GGUF_CONFIG_MAPPING or model_type not in CONFIG_MAPPING:
        raise file.error(f"transformers has no table for the architecture {quoted(architecture)}")
    keys = {
        key[len(prefix) :]: value
        for key, value in metadata.items()
        if key.startswith(prefix) and value != _NEUTRAL.get(key[len(prefix) :])
    }
    if name == "llama" and "expert_count" in keys:
        model_type = "mixtral"
    elif name == "llama" and "attention.sliding_window" in keys:
        model_type = "mistral"
    config = {"model_type": model_type, **GGUF_CONFIG_DEFAULTS_MAPPING.get(name, {})}
    config["tie_word_embeddings"] = "output.weight" not in checkpoint
    if table := checkpoint.tensors.get("token_embd.weight"):
        config["vocab_size"] = table.shape[0]
    config |= _tokens(metadata) | _rope(keys, checkpoint, file, model_type)

    mine = {key: own for key, own in _MORE_KEYS.items() if _takes(model_type, own)}
    names = mine | {key: own for key, own in GGUF_CONFIG_MAPPING[name].items() if own}
    for key, own in (names | _OWN_KEYS.get(model_type, {})).items():
        if key in keys:
            config[own] = keys[key]
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    used = names.keys() | _OWN_KEYS.get(model_type, {}).keys() | {"vocab_size"}
    _check_rest({key: keys[key] for key in keys.keys() - used}, keys, config, file)
    if architecture in _LARGEST_GEMMAS:
        is_largest = keys.get("block_count") == _LARGEST_GEMMAS[architecture]
        share = config["hidden_size"] // config["num_attention_heads"]
        config["query_pre_attn_scalar"] = share if is_largest else config.get("head_dim", share)
    return config


def _takes(model_type: str, setting: str) -> bool:
    """A config accepts any name, and its model ignores those that it does not know."""
    if setting == "sliding_window":  # Qwen's needs a key to say which layers have it.
        return model_type in ("mistral", "phi3", "gpt_oss")
    if setting == "rope_local_base_freq":
        return model_type == "gemma3_text"
    kind = CONFIG_MAPPING[model_type]
    return setting == "head_dim" or hasattr(kind, setting.replace("theta", "parameters"))


def _check_rest(rest: Any, keys: Any, config: dict[str, Any], file: File) -> None:
    """These may repeat the size of a head."""
    width, heads = keys.get("embedding_length", 0), keys.get("attention.head_count")
    size = keys.get("attention.key_length") or config.get("head_dim") or width // (heads or 1)
    for key, value in sorted(rest.items()):
        if not (key in ("attention.value_length", "rope.dimension_count") and value == size):
            raise file.error(
                f"the key {quoted(key)} is {quoted(value)}, and transformers' "
                f"{config['model_type']} has no setting that is known to mean the same"
            )
    if keys.get("rope.dimension_count", size) != size:
        raise file.error(f"rope.dimension_count is not the size of a head, {quoted(size)}")


def _tokens(metadata: dict[str, Any]) -> dict[str, Any]:
    ids = {own: metadata.get(f"tokenizer.ggml.{own}_token_id") for own in ("bos", "eos", "padding")}
    return {"bos_token_id": ids["bos"], "eos_token_id": ids["eos"], "pad_token_id": ids["padding"]}


def _rope(keys: dict[str, Any], checkpoint: Checkpoint, file: File, model_type: str) -> Any:
    """Takes the keys that it uses out of `keys`."""
    kind = keys.pop("rope.scaling.type", "linear")
    factor = keys.pop("rope.scaling.factor", 0) or keys.pop("rope.scale_linear", 0)
    more = {own: keys.pop(f"rope.scaling.{key}", None) for key, own in _YARN.items()}
    keys.pop("rope.scaling.finetuned", None)
    if kind == "none":  # It overrules a factor.
        kind, factor = "linear", 0
    if kind not in ("linear", "yarn") or (factor and ROPE_DIVISORS in checkpoint):
        raise file.error(f"rope.scaling.type is {quoted(kind)}; only one linear or yarn is known")
    if ROPE_DIVISORS in checkpoint:
        divisors = on_host(checkpoint[ROPE_DIVISORS], ROPE_DIVISORS).astype(np.float64)
        if divisors.ndim != 1 or not (divisors > 0).all():
            raise file.error(f"{ROPE_DIVISORS} must be a vector of numbers above 0")
        context = keys.get("context_length", 2048)
        return {"rope_scaling": _dividing(divisors, keys.get("rope.freq_base", 1e4), context)}
    if not factor:
        return {}
    scaling = {"rope_type": kind, "factor": float(factor)}
    if kind == "yarn":
        scaling |= {own: value for own, value in more.items() if value is not None}
        scaling |= {"truncate": False} if model_type == "gpt_oss" else {}
    return {"rope_scaling": scaling}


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
