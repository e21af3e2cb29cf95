"""A GGUF's keys, translated to those of config.json for cuqmv.models and cuqmv.transformers.

A GGUF means what llama.cpp makes of it. So the translation spells out llama.cpp's defaults, which
are not those of transformers, and it refuses any key that it does not know.
"""

import math
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import Array, is_float
from cuqmv._checkpoints.checkpoint import Checkpoint, contents
from cuqmv._checkpoints.files import File, quoted
from cuqmv._checkpoints.gguf_layers import COMPLETIONS, stop_pairs
from cuqmv._checkpoints.gguf_settings import WINDOW, Keys
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._runtime.device import CPU

ROPE_DIVISORS = "rope_freqs.weight"

# By `general.architecture`, where the two differ.
MODEL_TYPES = {"qwen2moe": "qwen2_moe", "qwen3moe": "qwen3_moe", "gpt-oss": "gpt_oss"}
MODEL_TYPES |= {"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"}
MODEL_TYPES |= {"gemma3": "gemma3_text", "gemma4": "gemma4_text"}

_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
# The gguf package lacks these names. The first five are of matrices that a file may have joined.
_LAYER_NAMES = {
    "self_attn.qkv_proj": "attn_qkv",
    "mlp.gate_up_proj": "ffn_gate_up",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "linear_attn.in_proj_qkv_z": "attn_qkv_gate",
    "linear_attn.in_proj_b_a": "ssm_beta_alpha",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_MTP_NAMES = {
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.fc": "eh_proj",
    "mtp.norm": "shared_head_norm",
    "mtp.embed_tokens": "embed_tokens",
    "mtp.lm_head": "shared_head_head",
}

_EXPERT_HIDDEN = "expert_feed_forward_length"
_DECODER = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_WINDOWED = _DECODER | {WINDOW: "sliding_window"}
_ROUTED = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_MOE = _DECODER | _ROUTED | {_EXPERT_HIDDEN: "moe_intermediate_size"}
_SHARED = {"expert_count": "num_experts"}
_SHARED |= {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_DELTA = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_GEMMA = _WINDOWED | {key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")}
# By model type, the setting that each key gives. If two keys give one setting, the later counts.
SETTINGS = {
    **dict.fromkeys(("llama", "qwen2", "qwen3"), _DECODER),
    "mistral": _WINDOWED,
    **dict.fromkeys(
        ("mixtral", "gpt_oss"), _WINDOWED | _ROUTED | {_EXPERT_HIDDEN: "intermediate_size"}
    ),
    "qwen2_moe": _QWEN_MOE | _SHARED,
    "qwen3_moe": _QWEN_MOE,
    "qwen3_5_text": _DECODER | _DELTA,
    "qwen3_5_moe_text": _QWEN_MOE | _SHARED | _DELTA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"rope.freq_base_swa": "rope_local_base_freq"},
    "gemma4_text": _GEMMA
    | {
        "rope.freq_base_swa": "rope_local_base_freq",
        "attention.key_length": "global_head_dim",
        "attention.key_length_swa": "head_dim",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        _EXPERT_HIDDEN: "moe_intermediate_size",
    },
}

# Any other key of the architecture is refused, unless it has the value at which it does nothing.
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "expert_gating_func": 1,  # Softmax
    "pooling_type": 0,
    "attention.causal": True,
    WINDOW: 0,
    "rope.scaling.attn_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}
# llama.cpp's converter writes these keys, but llama.cpp runs a model as if they had these values.
_UNREAD_YARN = {"yarn_beta_fast": 32, "yarn_beta_slow": 1, "yarn_truncate": True}
_UNREAD_YARN |= {"yarn_ext_factor": 1, "yarn_attn_factor": 1}
_LARGEST_GEMMAS = {"gemma2": 46, "gemma3_text": 62}  # They are known by their number of layers.


class ContextLimit(NamedTuple):
    """A setting that is not supported, but that changes nothing in a text of up to `length`."""

    length: int
    problem: str


class Translation(NamedTuple):
    config: dict[str, Any]  # What config.json would hold.
    origins: dict[str, str]  # The GGUF's key for each setting, at any depth. Messages name that.
    limits: list[ContextLimit]
    rope_divisors: Array | None  # Each of RoPE's frequencies is divided by its own.


def find_model_type(keys: Settings) -> str:
    """In a GGUF, Mistral and Mixtral are llamas."""
    architecture: str = keys.get("general.architecture", str)
    if architecture == "llama" and keys.get("llama.expert_count", int, 0):
        return "mixtral"
    if architecture == "llama" and keys.get(f"llama.{WINDOW}", int, 0):
        return "mistral"
    return MODEL_TYPES.get(architecture, architecture)


def tensor_namer(model_type: str, layers: int) -> Callable[[str], str | None]:
    """A function from a module's name in transformers to its name in a GGUF, if it has one.

    It also takes the parameters that are no `weight` or `bias`, and the names of an MTP head.
    """
    import gguf

    architectures = {MODEL_TYPES.get(name, name): a for a, name in gguf.MODEL_ARCH_NAMES.items()}
    own = architectures["llama" if model_type in ("mistral", "mixtral") else model_type]
    known = gguf.get_tensor_name_map(own, layers + 1)

    def gguf_name(name: str) -> str | None:
        name = name.replace("mtp.layers.0.", f"model.layers.{layers}.")
        if name in _MTP_NAMES:
            return f"blk.{layers}.nextn.{_MTP_NAMES[name]}"
        if (found := _IN_LAYER.fullmatch(name)) and found[2] in _LAYER_NAMES:
            return f"blk.{found[1]}.{_LAYER_NAMES[found[2]]}"
        return known.get_name(name)

    return gguf_name


def translate(
    checkpoint: Checkpoint, file: File, table: Mapping[str, str] | None = None
) -> Translation:
    """`table` is needed for a model type that SETTINGS lacks. Errors name `file`."""
    keys = Keys(file, checkpoint)
    model_type, limits = find_model_type(keys.all), []
    for key, setting in (table or SETTINGS[model_type]).items():
        keys.copy(key, setting)
    keys.copy("vocab_size", "vocab_size")
    config = keys.config
    if table is None:
        _complete_decoder(keys, model_type)
    if "rope_theta" in keys.origins:
        config.setdefault("rope_theta", 1e4)
    config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    _check_head_size(keys, is_rope_partial=model_type.startswith("qwen3_5"))
    if scaling := _rope_scaling(keys, model_type):
        config["rope_scaling"] = scaling
    if model_type.startswith("qwen") and keys.all.get(key := keys.use(WINDOW), int, 0):
        window = keys.all.count(key)
        problem = f"{key} is {window}, but no key says which layers have that window"
        limits.append(ContextLimit(window, problem))
    if model_type in COMPLETIONS:
        COMPLETIONS[model_type](keys)
    keys.refuse_unused(_NEUTRAL)
    divisors = _read_rope_divisors(checkpoint, file)
    if model_type == "gemma4_text" and divisors is not None:
        stop_pairs(keys, divisors)
        divisors = None

    config |= {"model_type": model_type, "tie_word_embeddings": "output.weight" not in checkpoint}
    if (embedding := checkpoint.tensors.get("token_embd.weight")) and embedding.shape:
        config["vocab_size"] = embedding.shape[0]
    for setting, key in {"bos": "bos", "eos": "eos", "pad": "padding"}.items():
        config[f"{setting}_token_id"] = checkpoint.metadata.get(f"tokenizer.ggml.{key}_token_id")
    return Translation(config, keys.origins, limits, divisors)


def _complete_decoder(keys: Keys, model_type: str) -> None:
    """Leaves no setting to a default of transformers where llama.cpp has another, or none."""
    config, origins = keys.config, keys.origins
    counts = "num_hidden_layers", "hidden_size", "num_attention_heads"
    layers, width, heads = (keys.all.count(origins[setting]) for setting in counts)
    keys.all.positive(origins["rms_norm_eps"])
    config.setdefault("head_dim", width // heads)
    if "moe_intermediate_size" not in config and model_type != "gemma4_text":
        hidden = keys.all.count(origins["intermediate_size"])
        if "moe_intermediate_size" in origins:
            config["moe_intermediate_size"] = hidden
    if "num_experts_per_tok" in origins:
        for key in _ROUTED:
            keys.all.count(keys.name(key))
    if model_type == "mistral":
        config.setdefault("sliding_window", None)
    if model_type == "qwen3_moe":
        config["norm_topk_prob"] = True
    if model_type in _LARGEST_GEMMAS:
        is_largest = layers == _LARGEST_GEMMAS[model_type]
        config["query_pre_attn_scalar"] = width // heads if is_largest else config["head_dim"]


def _check_head_size(keys: Keys, is_rope_partial: bool) -> None:
    """Values have the size of keys, and in most architectures RoPE rotates all of that."""
    width, heads, size = (
        keys.all.get(keys.name(key), int, 0)
        for key in ("embedding_length", "attention.head_count", "attention.key_length")
    )
    size = size or keys.config.get("head_dim") or width // (heads or 1)
    keys.all.choice(keys.use("attention.value_length"), [size], size)
    if not is_rope_partial:
        keys.all.choice(keys.use("rope.dimension_count"), [size], size)


def _rope_scaling(keys: Keys, model_type: str) -> dict[str, Any]:
    """Llama 3's scaling has no keys. It is the tensor ROPE_DIVISORS."""
    kind = keys.all.choice(keys.use("rope.scaling.type"), ("none", "linear", "yarn"), "linear")
    newer, older = keys.use("rope.scaling.factor"), keys.use("rope.scale_linear")
    trained = keys.use("rope.scaling.original_context_length")
    unread = {keys.use(f"rope.scaling.{key}"): value for key, value in _UNREAD_YARN.items()}
    keys.use("rope.scaling.finetuned")
    keys.origins["factor"] = key = newer if newer in keys.all else older
    if kind == "none" or not keys.all.get(key, float, 0):
        return {}
    factor = keys.all.positive(key)
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "linear":
        return scaling

    if keys.all.get(trained, int, 0):
        scaling["original_max_position_embeddings"] = keys.all.count(trained)
    keys.origins["attention_factor"] = key = keys.use("rope.scaling.attn_factor")
    if (more := keys.all.positive(key, 1)) != 1:
        scaling["attention_factor"] = more * yarn_magnitude(factor)
    if model_type == "gpt_oss":  # It was trained with exact bounds, and older files lack the key.
        del unread[key := keys.name("rope.scaling.yarn_truncate")]
        scaling["truncate"] = keys.all.get(key, bool, False)
    for key, usual in unread.items():
        if (value := keys.all.as_written.get(key, usual)) != usual:
            problem = f"{key} is {quoted(value)}, but llama.cpp ignores that key, and so does cuqmv"
            warnings.warn(str(keys.all.file.error(problem)), stacklevel=2)
    return scaling


def yarn_magnitude(factor: float, weight: float = 1) -> float:
    """What YaRN multiplies cos and sin by."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _read_rope_divisors(checkpoint: Checkpoint, file: File) -> Array | None:
    if not (entry := contents(checkpoint).entries.get(ROPE_DIVISORS)):
        return None
    divisors = entry.read(CPU)
    if not (isinstance(divisors, np.ndarray) and divisors.ndim == 1 and is_float(divisors.dtype)):
        raise file.error(f"tensor {ROPE_DIVISORS!r} must be a vector of floats")
    divisors = divisors.astype(np.float64)
    if not (divisors > 0).all():
        raise file.error(f"{ROPE_DIVISORS} holds {divisors.min()}; each must be above 0")
    return divisors
