"""Every setting that is read, against transformers; and those that are refused."""

import re

import numpy as np
import pytest

import cuqmv
from cuqmv._models.layers import rope
from tests.support.checkpoint_files import gptq
from tests.support.models import (
    IDS,
    check_logits,
    joined,
    reference_logits,
    worst_db,
    write_as_gguf,
    write_model,
)

TRAINED = {"original_max_position_embeddings": 16, "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"type": "yarn"} | TRAINED
WINDOW = {"sliding_window": 7, "use_sliding_window": True}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 3}
QWEN_MOE |= {"moe_intermediate_size": 160}
MODELS = {
    "llama 3": {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 80, "hidden_act": "gelu_new"},
    "mistral": {"model_type": "mistral", "sliding_window": 7},
    "qwen2": {"model_type": "qwen2", "max_window_layers": 1} | WINDOW,
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "rope_scaling": YARN},
    # In 16 bits a random router's near ties fall either way, so these choose all their experts.
    "mixtral": MIXTRAL | {"num_experts_per_tok": 4},
    "qwen3-moe": QWEN_MOE | {"num_experts_per_tok": 6},
}
SETTINGS = {
    "linear": {"rope_scaling": {"type": "linear", "factor": 2.5}},
    "dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "transformers 5": {"rope_theta": ..., "rope_parameters": LLAMA3 | {"rope_theta": 90.0}},
    "yarn's options": {
        "rope_scaling": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}
    },
    "yarn's scale": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "yarn's factor": {"rope_scaling": YARN | {"attention_factor": 1.5}},
    "no window": {"model_type": "qwen2", "sliding_window": 7, "max_window_layers": 0},
    "layer types": {"model_type": "qwen3", "layer_types": ["sliding_attention", "full_attention"]}
    | WINDOW,
    "a dense layer, and bare scores": QWEN_MOE | {"mlp_only_layers": [0]} | WINDOW,
    "scores that add up": QWEN_MOE | {"norm_topk_prob": True},
    "mixtral's window": MIXTRAL | {"sliding_window": 7},
    "defaults": {"rope_theta": ..., "rms_norm_eps": ..., "rope_interleaved": False},
}


def load(path, device="cpu", **options):
    return cuqmv.models.load(path, device=device, context=len(IDS), **options)


@pytest.mark.parametrize("name", MODELS)
def test_architectures(library, tmp_path, name):
    write_model(tmp_path, **MODELS[name])
    check_logits(load(tmp_path, library), reference_logits(tmp_path))


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(tmp_path, name):
    write_model(tmp_path, **SETTINGS[name])
    check_logits(load(tmp_path), reference_logits(tmp_path))


@pytest.mark.parametrize("format", [None, "bfloat16", "int8"])
def test_experts_joined_or_quantized(tmp_path, format):
    def join(tensors):
        for name in ("0.mlp.experts.gate_up_proj", "0.mlp.experts.down_proj"):
            tensors[f"model.layers.{name}"] = joined(tensors, f"model.layers.{name}")
        for name in [name for name in tensors if re.search(r"0\.mlp\.experts\.\d", name)]:
            del tensors[name]

    settings = MODELS["qwen3-moe"]  # It chooses all experts, so rounding cannot turn a near tie.
    right = reference_logits(write_model(tmp_path, **settings))
    logits = load(write_model(tmp_path, join, **settings), format=format).forward(IDS)
    assert worst_db(logits, right) > (25 if format else 80)


@pytest.mark.parametrize("spoilt", [1, 4, 39], ids=["steps", "a step of four", "the prompt"])
def test_one_wrong_row_is_noticed(tmp_path, monkeypatch, spoilt):
    right, forward = reference_logits(write_model(tmp_path)), cuqmv.models.Model.forward

    def with_a_random_row(model, ids):
        logits = forward(model, ids)
        if len(ids) == spoilt:
            logits[-1] = np.random.default_rng(0).standard_normal(logits.shape[1])
        return logits

    monkeypatch.setattr(cuqmv.models.Model, "forward", with_a_random_row)
    with pytest.raises(AssertionError):
        check_logits(load(tmp_path), right)


def test_a_wrong_window_is_noticed(tmp_path):
    right = reference_logits(write_model(tmp_path, model_type="mistral", sliding_window=40))
    with pytest.raises(AssertionError):
        check_logits(load(write_model(tmp_path, model_type="mistral", sliding_window=41)), right)


def test_a_residual_stream_beyond_float16(library, tmp_path):
    def enlarge(tensors):
        for name in tensors:
            if any(part in name for part in ("embed", "o_proj", "up_proj", "down_proj")):
                tensors[name] = tensors[name] * np.float16(2**9 if "mlp" in name else 2**15)

    write_model(tmp_path, enlarge)
    check_logits(load(tmp_path, library), reference_logits(tmp_path))


def test_gptq_with_act_order(device, tmp_path):
    def quantize(tensors):
        for seed, name in enumerate([name for name in tensors if "_proj" in name]):
            n, k = tensors.pop(name).shape
            layer = gptq(name.removesuffix(".weight"), n, k, sym=True, desc_act=True, seed=seed)[0]
            tensors |= {key: t / 2 if "scales" in key else t for key, t in layer.items()}

    write_model(tmp_path, quantize, **gptq(sym=True, desc_act=True)[1])
    check_logits(load(tmp_path, device), reference_logits(tmp_path))


def test_a_format(tmp_path):
    saved = write_model(tmp_path / "saved") / "model.safetensors"
    cuqmv.save(saved, cuqmv.load(write_model(tmp_path), device="cpu", format="q5_0"))
    check_logits(load(tmp_path, format="q5_0"), reference_logits(saved.parent))


DIVISORS = rope.plain(32, 500) / rope.llama3(32, 500, 4, 16, (1, 4))
GGUF_YARN = {"rope__scaling__type": "yarn", "rope__scaling__original_context_length": 16}


@pytest.mark.parametrize(
    ("keys", "settings"),
    [
        ({"extra": [("rope_freqs.weight", DIVISORS)]}, {"rope_scaling": LLAMA3}),
        ({"expert_count": 4, "expert_used_count": 2}, MIXTRAL),
        ({"rope__scale_linear": 2.5, "expert_count": 0}, SETTINGS["linear"]),
        ({"attention__sliding_window": 7}, MODELS["mistral"]),
        (
            {"architecture": "qwen3", "rope__scaling__factor": 4.0} | GGUF_YARN,
            {"model_type": "qwen3", "rope_scaling": YARN},
        ),
    ],
)
def test_gguf_keys(tmp_path, keys, settings):
    right = reference_logits(write_model(tmp_path, **settings))
    check_logits(load(write_as_gguf(tmp_path / "model.gguf", **keys)), right)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"num_experts": 4}, "'num_experts' is 4"),
        (QWEN_MOE | {"moe_intermediate_size": 64}, r"gate_up_proj.weight' has shape"),
        (QWEN_MOE | {"decoder_sparse_step": 2}, "no tensor 'model.layers.0.mlp.gate_proj"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' is 0.5"),
        ({"attn_logit_softcapping": 50}, "'attn_logit_softcapping' is 50"),
        ({"rope_scaling": {"type": "longrope"}}, "type is 'longrope'"),
        ({"rope_scaling": YARN | {"mrope_section": [1]}}, "'mrope_section' is"),
        ({"rope_scaling": {"factor": 8}}, "'factor' is 8"),
        (SETTINGS["dynamic"] | {"max_position_embeddings": 32}, "'dynamic'.*at most that, not 45"),
        ({"sliding_window": 7}, "sliding_window is 7"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types is"),
        ({"head_dim": 514}, "head_dim, the size of a head, is 514"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3; it must divide"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is 'small'; it must be a number"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "9 tensors that .* would be ignored.*layers.1"),
        ({"intermediate_size": 64}, r"gate_proj.weight' has shape \(160, 128\).*\(64, 128\)"),
        ({"edit": lambda tensors: tensors.pop("lm_head.weight")}, "no tensor 'lm_head.weight'"),
    ],
)
def test_refusals_name_the_setting(tmp_path, changes, message):
    with pytest.raises(cuqmv.CheckpointError, match=rf"config\.json.*{message}"):
        load(write_model(tmp_path, **changes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"architecture": "phi3"}, "general.architecture is 'phi3'"),
        ({"architecture": "qwen2", "expert_count": 8}, "'qwen2.expert_count' is 8"),
        ({"expert_count": 4, "expert_used_count": 5}, "expert_used_count is 5"),
        ({"expert_count": 4, "expert_used_count": 2, "expert_shared_count": 1}, "shared_count"),
        ({"attention__max_alibi_bias": 8.0}, "max_alibi_bias"),
        ({"rope__dimension_count": 16}, "rope.dimension_count is 16"),
        ({"rope__scaling__type": "longrope"}, "type is 'longrope'"),
        ({"architecture": "qwen2", "attention__sliding_window": 7}, "sliding_window is 7"),
        ({"extra": [("rope_factors_long.weight", DIVISORS)]}, "ignored.*rope_factors_long"),
    ],
)
def test_refusals_name_the_key(tmp_path, keys, message):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        load(write_as_gguf(tmp_path / "model.gguf", **keys))
