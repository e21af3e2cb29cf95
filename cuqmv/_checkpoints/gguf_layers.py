"""The settings of the architectures that have layers of two kinds, from a GGUF's keys."""

from collections.abc import Callable

import numpy as np

from cuqmv._arrays import Array
from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.gguf_settings import WINDOW, Keys

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_PATTERN = "attention.sliding_window_pattern"


def every(period: int, layers: int, others: str) -> list[str]:
    """The `layer_types` in which each period ends with a layer of full attention."""
    return [others if (index + 1) % period else FULL for index in range(layers)]


def _qwen3_5(keys: Keys) -> None:
    config, settings = keys.config, keys.all
    blocks, heads = keys.count_layers(), settings.count(keys.name("ssm.time_step_rank"))
    drafting = settings.get(key := keys.use("nextn_predict_layers"), int, 0)
    layers = blocks - (drafting and settings.count(key, most=blocks - 1))
    kinds = every(settings.count(keys.use("full_attention_interval"), 4), layers, LINEAR)
    if keys.name(key := "attention.recurrent_layers") in settings:
        kinds = [LINEAR if recurs else FULL for recurs in keys.by_layer(key)[:layers]]
    config |= {"num_hidden_layers": layers, "mtp_num_hidden_layers": drafting, "layer_types": kinds}

    size = config["linear_value_head_dim"] = settings.count(keys.name("ssm.state_size"))
    settings.choice(keys.use("ssm.inner_size"), [heads * size], heads * size)
    keys.use("rope.dimension_sections")  # The tokens of a text have one position in all sections.
    head = settings.count(keys.name("attention.key_length"), config["head_dim"])
    keys.origins["partial_rotary_factor"] = key = keys.use("rope.dimension_count")
    config["partial_rotary_factor"] = settings.count(key, head, most=head) / head


def _windows(keys: Keys, period: int) -> None:
    """Most files of Gemma 3 and gpt-oss leave it to the architecture which layers slide."""
    if isinstance(keys.all.as_written.get(key := keys.use(_PATTERN)), list):
        kinds = [SLIDING if slides else FULL for slides in keys.by_layer(_PATTERN)]
    else:
        kinds = every(keys.all.count(key, period), keys.count_layers(), SLIDING)
    has_window = "sliding_window" in keys.config
    keys.config["layer_types"] = kinds if has_window else [FULL] * len(kinds)


def _gpt_oss(keys: Keys) -> None:
    keys.all.count(keys.name(WINDOW))
    _windows(keys, 2)
    base = keys.all.positive(keys.name("rope.freq_base"), keys.config["rope_theta"])
    keys.all.choice(keys.use("rope.freq_base_swa"), [base], base)
    keys.config.setdefault("rope_scaling", {"rope_type": "default"})  # transformers' is YaRN.


def _gemma4(keys: Keys) -> None:
    config, settings = keys.config, keys.all
    settings.count(keys.name(WINDOW))
    _windows(keys, 6)
    kinds = config["layer_types"]
    size = settings.count(keys.name("attention.key_length_swa"))
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        settings.choice(keys.use(key), [size], size)
    settings.count(keys.name("attention.key_length"))

    by_kind = dict(zip(kinds, kv_heads := keys.by_layer("attention.head_count_kv"), strict=True))
    if kv_heads != [by_kind[kind] for kind in kinds]:
        raise settings.unsupported(
            f"{keys.name('attention.head_count_kv')} is {quoted(kv_heads)}; all sliding layers "
            "must have one number, and so must all global ones"
        )
    config["num_key_value_heads"] = by_kind.get(SLIDING, kv_heads[0])
    config["num_global_key_value_heads"] = by_kind.get(FULL, kv_heads[0])
    config["attention_k_eq_v"] = not any(
        f"blk.{index}.attn_{role}.weight" in keys.checkpoint
        for index, kind in enumerate(kinds)
        for role in ("v", "qkv")
        if kind == FULL
    )

    hidden = keys.by_layer("feed_forward_length")
    shared = settings.get(keys.name("attention.shared_kv_layers"), int, 0)
    doubled = [hidden[0] * (1 + (index >= len(kinds) - shared)) for index in range(len(kinds))]
    if len(set(hidden)) > 1 and hidden != doubled:
        raise settings.unsupported(
            f"{keys.name('feed_forward_length')} is {quoted(hidden)}; it must be the same in all "
            "layers, or else doubled in those that share a cache"
        )
    config |= {"intermediate_size": hidden[0], "use_double_wide_mlp": hidden[-1] != hidden[0]}
    config["enable_moe_block"] = bool(config.get("num_experts"))
    config.setdefault("hidden_size_per_layer_input", 0)
    if table := keys.checkpoint.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    config["rope_parameters"] = {
        SLIDING: {"rope_type": "default", "rope_theta": config.pop("rope_local_base_freq", 1e4)},
        FULL: {"rope_type": "proportional", "rope_theta": config.pop("rope_theta")},
    }
    if scaling := config.pop("rope_scaling", None):
        settings.choice(keys.name("rope.scaling.type"), ["linear"], "linear")
        config["rope_parameters"][FULL]["factor"] = scaling["factor"]


def stop_pairs(keys: Keys, divisors: Array) -> None:
    """Gemma 4's divisors are 1 for the pairs that its global layers turn, and then huge."""
    turning, pairs = int(np.sum(divisors == 1)), keys.config["global_head_dim"] // 2
    if len(divisors) != pairs or not (divisors[turning:] > 1e20).all():
        raise keys.all.unsupported(
            f"RoPE's divisors must be {pairs} numbers, first ones and then those above 1e20"
        )
    keys.config["rope_parameters"][FULL]["partial_rotary_factor"] = turning / pairs


# By model type. Each gets the settings that the keys give directly, and completes them.
COMPLETIONS: dict[str, Callable[[Keys], None]] = {
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5,
    "gpt_oss": _gpt_oss,
    "gemma3_text": lambda keys: _windows(keys, 6),
    "gemma4_text": _gemma4,
}
