"""A model's description, from the config.json of transformers."""

from cuqmv._checkpoints.files import quoted
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models import rope
from cuqmv._models.architectures import (
    ARCHITECTURES,
    Architecture,
    Config,
    Experts,
    Rope,
    read_experts,
    read_heads,
)

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}

_EXPERT_COUNTS = "num_experts", "num_local_experts"

# Settings of related models, with the value at which they do nothing.
_NOT_BUILT = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"), 0),
    **dict.fromkeys(("attention_chunk_size", "shared_expert_intermediate_size"), 0),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts", *_EXPERT_COUNTS), 0),
    **dict.fromkeys(("rope_interleaved", "rope_traditional", "use_mrope", "alibi"), False),
    **dict.fromkeys(("use_bidirectional_attention", "parallel_attn"), False),
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct", "logit_scale", "logits_scaling"), 1),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), 1),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "no_rope_layers")),
    **dict.fromkeys(("dual_chunk_attention_config", "llama_4_scaling")),
    "is_causal": True,
}

_TRAINED = "original_max_position_embeddings"
_EVERY_ROPE = {"rope_type", "type", "rope_theta", "factor", "finetuned", _TRAINED}
_ROPES = {
    "default": set(),
    "linear": set(),
    "dynamic": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate"},
}


def read(config: Settings, context: int, most_layers: int) -> Config:
    architecture = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    built = _EXPERT_COUNTS if architecture.has_experts else ()
    config.refuse((key for key in _NOT_BUILT if key not in built), _NOT_BUILT)
    width = config.count("hidden_size")
    keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    heads = read_heads(config, keys, width, architecture.head, interleaved=False)
    layers = config.count("num_hidden_layers", most=most_layers)
    biased = {"q", "k", "v"} if architecture.qkv_biases else set()
    if config.get("attention_bias", bool, False):
        biased |= {"q", "k", "v"}
    if config.get("mlp_bias", bool, False):
        biased |= {"gate", "up", "down"}
    return Config(
        width,
        hidden=config.count("intermediate_size"),
        heads=heads,
        windows=_windows(config, architecture, layers, context),
        rope=_rope(config, heads.size, context),
        eps=config.positive("rms_norm_eps", 1e-6),
        head_norms=architecture.head_norms,
        biased=frozenset(biased),
        may_tie=config.get("tie_word_embeddings", bool, True),
        activation=_ACTIVATIONS[config.choice("hidden_act", _ACTIVATIONS, "silu")],
        experts=_experts(config, layers) if architecture.has_experts else None,
    )


def _experts(config: Settings, layers: int) -> Experts:
    keys = [key for key in _EXPERT_COUNTS if key in config] or [_EXPERT_COUNTS[1]]
    if len({config.count(key) for key in keys}) > 1:
        raise config.file.error(f"{' and '.join(keys)} differ; both give the number of experts")
    is_qwen = config.get("model_type", str) == "qwen3_moe"
    hidden = config.count("moe_intermediate_size" if is_qwen else "intermediate_size")
    experts = read_experts(config, keys[0], "num_experts_per_tok", hidden)
    if not is_qwen:
        return experts
    step, listed = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", list, [])
    dense = frozenset(i for i in range(layers) if (i + 1) % step or i in listed)
    normalizes = config.get("norm_topk_prob", bool, False)
    return experts._replace(normalizes=normalizes, dense_layers=dense)


def _windows(
    config: Settings, architecture: Architecture, layers: int, context: int
) -> tuple[int | None, ...]:
    # Here alone null is not the same as absent.
    is_absent = "sliding_window" not in map(str.lower, config.as_written)
    usual = 4096 if is_absent and architecture.windows in ("all", "late", "switched") else None
    window = config.count("sliding_window", usual)
    has_switch = architecture.windows in ("late", "switched")
    if has_switch and not config.get("use_sliding_window", bool, False):
        window = None
    if architecture.windows == "none" and window and window < context:
        raise config.unsupported(f"sliding_window is {window}, but this model_type has no window")
    first = config.get("max_window_layers", int, 28) if architecture.windows == "late" else 0
    slides = {"full_attention": False, "sliding_attention": True}
    if not (kinds := config.names("layer_types")):
        return tuple(window if index >= first else None for index in range(layers))
    if len(kinds) != layers or not slides.keys() >= set(kinds):
        raise config.unsupported(
            f"layer_types is {quoted(kinds)}; each of the {layers} must be one of {list(slides)}"
        )
    return tuple(window if slides[kind] else None for kind in kinds)


def _rope(config: Settings, size: int, context: int) -> Rope:
    # transformers 5 writes the second. The first is what people add to it, to stretch a model.
    newer = config.section("rope_parameters")
    own = config.section("rope_scaling") if config.get("rope_scaling", dict, {}) else newer
    kind = own.choice("rope_type" if "rope_type" in own else "type", _ROPES, "default")
    own.refuse(set(map(str.lower, own.as_written)) - _EVERY_ROPE - _ROPES[kind], _NOT_BUILT)
    holder = next((each for each in (own, newer) if "rope_theta" in each), config)
    base = holder.positive("rope_theta", 1e4, above=1)
    if kind == "default":
        own.refuse(["factor"], {"factor": 1})
        return rope.linear(size, base)
    factor = own.positive("factor")
    if kind == "linear":
        return rope.linear(size, base, factor)
    holder = own if _TRAINED in own and kind != "dynamic" else config
    trained = holder.count(_TRAINED if _TRAINED in holder else "max_position_embeddings")
    if kind == "llama3":
        low = own.positive("low_freq_factor")
        laps = low, own.positive("high_freq_factor", above=low)
        return rope.llama3(size, base, factor, trained, laps)
    if kind == "yarn":
        return _yarn(own, size, base, factor, trained)
    if context > trained:
        raise config.unsupported(
            f"RoPE scaling is 'dynamic', which is not supported; it does nothing up to {trained} "
            f"tokens, so give a context of at most that, not {context}"
        )
    return rope.linear(size, base)


def _yarn(own: Settings, size: int, base: float, factor: float, trained: int) -> Rope:
    laps = own.positive("beta_slow", 1), own.positive("beta_fast", 32)
    made = rope.yarn(size, base, factor, trained, laps, own.get("truncate", bool, True))
    above, below = (own.get(key, float, 0) for key in ("mscale", "mscale_all_dim"))
    magnitude = made.magnitude
    if above and below:
        magnitude = rope.yarn_magnitude(factor, above) / rope.yarn_magnitude(factor, below)
    return made._replace(magnitude=own.positive("attention_factor", magnitude))
