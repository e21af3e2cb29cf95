"""A model's description, from the keys of a GGUF."""

from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models import rope
from cuqmv._models.architectures import (
    ARCHITECTURES,
    GGUF_NAMES,
    Config,
    Experts,
    Rope,
    read_experts,
    read_heads,
)

_HEADS = "attention.head_count", "attention.head_count_kv", "attention.key_length"
_SIZED_LIKE_KEYS = "attention.value_length", "rope.dimension_count"
_YARN = "original_context_length", "yarn_beta_slow", "yarn_beta_fast", "finetuned"
_KNOWN = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.layer_norm_rms_epsilon", "attention.sliding_window", *_HEADS, *_SIZED_LIKE_KEYS),
    *("rope.freq_base", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *(f"rope.scaling.{key}" for key in _YARN),
}
_OF_EXPERTS = {
    *("expert_count", "expert_used_count", "expert_feed_forward_length", "expert_weights_norm"),
}
# Any other key of the architecture is refused, unless it has the value at which it does nothing.
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_weights_scale": 1,
    "expert_gating_func": 1,  # Softmax
    "pooling_type": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}


def read(keys: Settings, context: int, most_layers: int) -> Config:
    spelled = {own: name for name, own in GGUF_NAMES.items()}
    name = keys.choice("general.architecture", [spelled.get(name, name) for name in ARCHITECTURES])
    architecture, own = ARCHITECTURES[GGUF_NAMES.get(name, name)], f"{name}."
    has_experts = architecture.has_experts
    has_experts |= name == "llama" and keys.get("llama.expert_count", int, 0) > 0
    known = _KNOWN | _OF_EXPERTS if has_experts else _KNOWN
    keys.refuse(
        (key for key in keys.as_written if key.startswith(own) and key[len(own) :] not in known),
        {own + key: value for key, value in _NEUTRAL.items()},
    )
    width = keys.count(f"{own}embedding_length")
    names = own + _HEADS[0], own + _HEADS[1], own + _HEADS[2]
    heads = read_heads(keys, names, width, None, architecture.interleaved_in_gguf)
    for key in _SIZED_LIKE_KEYS:
        keys.choice(own + key, [heads.size], heads.size)
    window = keys.get(key := f"{own}attention.sliding_window", int, 0) and keys.count(key)
    if architecture.windows == "late" and 0 < window < context:
        raise keys.unsupported(f"{key} is {window}, but no key says which layers have that window")
    experts = _experts(keys, own) if has_experts else None
    return Config(
        width,
        hidden=experts.hidden if experts else keys.count(f"{own}feed_forward_length"),
        heads=heads,
        windows=(window or None,) * keys.count(f"{own}block_count", most=most_layers),
        rope=_rope(keys, own, heads.size),
        eps=keys.positive(f"{own}attention.layer_norm_rms_epsilon"),
        head_norms=architecture.head_norms,
        biased=frozenset("qkv" if architecture.qkv_biases else ""),
        may_tie=True,
        experts=experts,
    )


def _experts(keys: Settings, own: str) -> Experts:
    hidden = keys.count(f"{own}expert_feed_forward_length", None)
    hidden = hidden or keys.count(f"{own}feed_forward_length")
    experts = read_experts(keys, f"{own}expert_count", f"{own}expert_used_count", hidden)
    return experts._replace(normalizes=keys.get(f"{own}expert_weights_norm", bool, True))


def _rope(keys: Settings, own: str, size: int) -> Rope:
    """Llama 3's scaling is no key, but a tensor: see weights.py."""
    base, scaling = keys.positive(f"{own}rope.freq_base", 1e4, above=1), f"{own}rope.scaling."
    kind = keys.choice(f"{scaling}type", ("none", "linear", "yarn"), "linear")
    key = f"{scaling}factor" if f"{scaling}factor" in keys else f"{own}rope.scale_linear"
    factor = keys.positive(key) if kind != "none" and keys.get(key, float, 0) else 1
    if kind != "yarn":
        return rope.linear(size, base, factor)
    trained = keys.count(scaling + _YARN[0], None) or keys.count(f"{own}context_length")
    laps = keys.positive(scaling + _YARN[1], 1), keys.positive(scaling + _YARN[2], 32)
    return rope.yarn(size, base, factor, trained, laps)
