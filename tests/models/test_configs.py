"""A folder means what transformers makes of it, key by key, and a GGUF what llama.cpp does."""

import contextlib
import dataclasses
import json
import warnings

import numpy as np
import pytest

import cuqmv
from cuqmv._models.architectures import ARCHITECTURES
from cuqmv.testing import snr_db
from tests.support.models import IDS, write_as_gguf, write_model

LLAMAS = [name for name, kind in ARCHITECTURES.items() if issubclass(kind, ARCHITECTURES["llama"])]
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GGUF_YARN = {"rope__scaling__type": "yarn", "rope__scaling__factor": 4.0}
GGUF_YARN |= {"rope__scaling__original_context_length": 32}
WINDOW = {"sliding_window": 7, "use_sliding_window": True}
OWN = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 3},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 160},
}


def write(folder, model_type="llama", **changes):
    return write_model(folder, model_type=model_type, **OWN.get(model_type, {}) | changes)


def logits_of(path):
    return cuqmv.models.load(path, device="cpu", context=len(IDS)).forward(IDS)


def logits_of_transformers(folder):
    """None if it refuses the folder, or fills in weights that the folder lacks."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
    except Exception:  # Its errors have no common base.
        return None
    with torch.no_grad():
        return None if report["missing_keys"] else model(torch.tensor([IDS])).logits[0].numpy()


def check_alike(found, expected):
    assert expected is not None
    assert min(map(snr_db, found, expected)) > 70


@pytest.mark.parametrize("model_type", LLAMAS)
def test_the_defaults_are_those_of_transformers(model_type):
    """Every field of its config class is a default here, or is known to leave the logits alone."""
    kind = pytest.importorskip("transformers").CONFIG_MAPPING[model_type]
    theirs = {field.name: field.default for field in dataclasses.fields(kind)}
    theirs = {kind.attribute_map.get(key, key): value for key, value in theirs.items()}
    theirs["rope_theta"] = kind().rope_parameters["rope_theta"]
    ours = ARCHITECTURES[model_type].DEFAULTS
    assert ours == {key: theirs[key] for key in ours}
    harmless = {"vocab_size", "initializer_range", "use_cache", "pretraining_tp", "return_dict"}
    harmless |= {"bos_token_id", "eos_token_id", "router_aux_loss_coef"}
    assert {key for key, value in theirs.items() if value} - harmless <= ours.keys()


KEYS = "num_key_value_heads head_dim rms_norm_eps rope_theta tie_word_embeddings hidden_act"
KEYS += " max_position_embeddings sliding_window use_sliding_window max_window_layers"
KEYS += " num_experts_per_tok norm_topk_prob"


@pytest.mark.parametrize("model_type", LLAMAS)
def test_each_key_absent_or_null(tmp_path, model_type):
    """Each starts from a value that is not its default. The tensors are for a tied head."""

    def shrink(tensors):  # The norms' epsilon then shows.
        tensors["model.embed_tokens.weight"] /= np.float16(16)

    given = {"hidden_act": "gelu", "tie_word_embeddings": True, "num_key_value_heads": 2}
    if model_type != "llama":
        given |= WINDOW | {"max_window_layers": 1, "norm_topk_prob": True}
    path = write(tmp_path, model_type, edit=shrink, **given) / "config.json"
    config, compared = json.loads(path.read_text()), 0
    # The code for Ministral in transformers fails without these two, though its config allows it.
    needed = {"head_dim", "sliding_window"} if model_type == "ministral" else set()
    for key in sorted((config.keys() & KEYS.split()) - needed):
        for is_null in False, True:
            without = {other: value for other, value in config.items() if other != key}
            path.write_text(json.dumps(without | ({key: None} if is_null else {})))
            if (right := logits_of_transformers(tmp_path)) is not None:
                assert min(map(snr_db, logits_of(tmp_path), right)) > 70, (key, is_null)
                compared += 1
            elif not is_null:  # transformers takes most nulls for errors, and cuqmv for absent.
                with pytest.raises(cuqmv.CheckpointError, match=f"{key} is|has shape"):
                    logits_of(tmp_path)
    assert compared >= 6


LAYER_TYPES = WINDOW | {"layer_types": ["full_attention", "sliding_attention"]}
SETTINGS = {
    **{f"{kind}'s layer types": {"model_type": kind} | LAYER_TYPES for kind in LLAMAS[1:]},
    "layer types over the first windowed layer": {"model_type": "qwen2", "max_window_layers": 0}
    | LAYER_TYPES,
    "mixtral always normalizes": {"model_type": "mixtral", "norm_topk_prob": False},
    "mixtral's other name": {"model_type": "mixtral", "num_local_experts": None, "num_experts": 8},
    "qwen3's biases": {"model_type": "qwen3", "attention_bias": True},
    "the section's base": {"rope_parameters": {"rope_type": "default", "rope_theta": 90.0}},
    "the base at the top": {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mixtral's base under yarn": {"model_type": "mixtral", "rope_theta": ..., "rope_scaling": YARN},
    "an empty rope_scaling": {"rope_scaling": {}, "rope_parameters": YARN},
    "both names of the type": {"rope_scaling": YARN | {"type": "linear"}},
    "yarn's length at the top": {"rope_scaling": YARN, ORIGINAL: 256},
    "llama 3's length at the top": {"rope_parameters": LLAMA3, ORIGINAL: 32},
    "no original length": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}},
    "dynamic has no original length": {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
    | {ORIGINAL: 16},
    "yarn's nulls": {
        "rope_scaling": YARN
        | dict.fromkeys(("factor", "truncate", "beta_fast", "attention_factor", "mscale"))
        | {"beta_slow": 0}
    },
    "yarn with one mscale": {"rope_scaling": YARN | {"mscale": 2.0}},
    "attn_factor": {"rope_scaling": YARN | {"attn_factor": 0.8}, "warns": "attn_factor"},
    "both sections": {"rope_theta": ..., "rope_scaling": YARN, "warns": "10000.0, and not 90.0"}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 90.0}},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_in_two_places_or_of_one_family(tmp_path, name):
    settings = dict(SETTINGS[name])
    message = settings.pop("warns", None)
    path = write(tmp_path, **settings) / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps({key: v for key, v in config.items() if v is not None}))
    with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
        logits = logits_of(tmp_path)
    check_alike(logits, logits_of_transformers(tmp_path))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2"])
def test_a_bias_that_transformers_would_drop_must_be_zero(tmp_path, model_type):
    name = "model.layers.1.self_attn.o_proj.bias"
    settings = {"attention_bias": model_type != "llama"}  # The other two have no such setting.

    def written(value):
        write(tmp_path, model_type, edit=lambda t: t.update({name: np.full(128, value, "f2")}))
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return tmp_path

    check_alike(logits_of(written(0)), logits_of_transformers(tmp_path))
    with pytest.raises(cuqmv.CheckpointError, match=f"a bias '{name}'"):
        logits_of(written(1))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[(key, value) for key in ("beta_fast", "beta_slow") for value in (1e-320, -1, 1e308)],
        *[("factor", value) for value in (1e-320, 0, float("nan"), 10**400)],
        *[(key, value) for key in ("mscale", "mscale_all_dim") for value in (-7.2, 1e308)],
        *[("attention_factor", value) for value in (0, 1e20, "big")],
        (ORIGINAL, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_absurd_yarn_values_are_refused(tmp_path, key, value):
    scaling = YARN | {"mscale": 1, "mscale_all_dim": 1, key: value}
    with pytest.raises(cuqmv.CheckpointError, match=f"{key} is"):
        logits_of(write(tmp_path, rope_scaling=scaling))


def written(tmp_path, settings):
    if "architecture" in settings:
        return write_as_gguf(tmp_path / "model.gguf", **settings)
    return write(tmp_path, **settings)


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({}, 64),
        ({"max_position_embeddings": ...}, 2048),
        ({"rope_scaling": YARN | {ORIGINAL: 48}}, 192),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, 128),
        ({"rope_scaling": LLAMA3 | {"factor": 32.0}}, 64),
        ({"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, 64),
        ({"architecture": "llama"}, 64),
        ({"architecture": "qwen3"} | GGUF_YARN, 128),
    ],
)
def test_the_context_is_the_trained_length_and_a_longer_one_warns(tmp_path, settings, length):
    path = written(tmp_path, settings)
    with warnings.catch_warnings(action="error"):
        for context in None, length:
            assert cuqmv.models.load(path, device="cpu", context=context).context == length
    with pytest.warns(UserWarning, match=f"is {length + 1}.*trained for {length} tokens") as caught:
        assert cuqmv.models.load(path, device="cpu", context=length + 1).context == length + 1
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, 64),
        ({"sliding_window": 20}, 20),
        ({"architecture": "qwen2", "attention__sliding_window": 30}, 30),
    ],
)
def test_the_default_context_ends_where_support_does(tmp_path, settings, length):
    path = written(tmp_path, settings)
    assert cuqmv.models.load(path, device="cpu", context=None).context == length
    with pytest.raises(cuqmv.CheckpointError, match=f"up to {length} tokens.*not {length + 1}"):
        cuqmv.models.load(path, device="cpu", context=length + 1)


def test_a_bad_setting_is_refused_before_any_layer_is_read(tmp_path):
    reports = []
    write(tmp_path, "qwen3_moe", mlp_only_layers=[0], num_experts_per_tok=9)
    with pytest.raises(cuqmv.CheckpointError, match="num_experts_per_tok is 9"):
        cuqmv.models.load(tmp_path, device="cpu", progress=lambda *report: reports.append(report))
    assert not reports


MAGNITUDE = 1 + 0.1 * np.log(4)


@pytest.mark.parametrize(
    ("keys", "settings", "message"),
    [
        # llama.cpp's base is 1e4 for every architecture, and these keys change nothing.
        (
            {"expert_count": 8, "expert_used_count": 3, "rope__freq_base": None}
            | {"expert_shared_count": 0, "expert_gating_func": 1},
            {"model_type": "mixtral", "rope_theta": 1e4},
            None,
        ),
        # With no key for it, a head's size is the width over the heads, and not Qwen3's 128.
        ({"architecture": "qwen3"}, {"model_type": "qwen3"}, None),
        (
            GGUF_YARN | {"rope__scaling__attn_factor": 1.25},
            {"rope_scaling": YARN | {ORIGINAL: 32, "attention_factor": 1.25 * MAGNITUDE}},
            None,
        ),
        (
            GGUF_YARN | {"rope__scaling__yarn_attn_factor": 0.75},
            {"rope_scaling": YARN | {ORIGINAL: 32}},
            "llama.rope.scaling.yarn_attn_factor is 0.75, but llama.cpp ignores",
        ),
        ({"rope__scaling__factor": 0.0, "rope__scale_linear": 2.0}, {}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_a_gguf_means_the_same_to_models_and_to_transformers(tmp_path, keys, settings, message):
    right = logits_of_transformers(write(tmp_path / "folder", **settings))
    given = {key: value for key, value in keys.items() if value is not None}
    tensors = cuqmv.load(write_as_gguf(tmp_path / "all.gguf", **given), device="cpu")
    absent = {f"llama.{key.replace('__', '.')}" for key in keys.keys() - given.keys()}
    metadata = {key: value for key, value in tensors.metadata.items() if key not in absent}
    stacked = {name: tensors[name] for name in tensors if not name[-8].isdigit()}
    for name in (name for name in tensors if name.endswith(".0.weight")):
        each = [tensors[name.replace(".0.weight", f".{i}.weight")] for i in range(8)]
        stacked[name.replace(".0.weight", "_exps.weight")] = np.stack(each)
    cuqmv.save(path := tmp_path / "model.gguf", stacked, metadata=metadata)

    import torch

    from cuqmv.transformers import from_pretrained

    def through_transformers(path):
        model = from_pretrained(path, device="cpu", fuse=False)
        return model(torch.tensor([IDS])).logits[0].detach().numpy()

    for run in logits_of, through_transformers:
        with pytest.warns(UserWarning, match=message) if message else contextlib.nullcontext():
            check_alike(run(path), right)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention__head_count_kv": 3}, "llama.attention.head_count_kv is 3; it must divide"),
        ({"attention__key_length": 1024}, "llama.attention.key_length, the size of a head"),
        ({"rope__freq_base": 0.5}, "llama.rope.freq_base is 0.5"),
        ({"block_count": 1000}, "llama.block_count is 1000"),
        (GGUF_YARN | {"rope__scaling__factor": 1e-20}, "llama.rope.scaling.factor is"),
        (GGUF_YARN | {"rope__scaling__attn_factor": 1e9}, "llama.rope.scaling.attn_factor is"),
        ({"extra": [("rope_freqs.weight", np.ones(8))]}, r"'rope_freqs.weight' has shape \(8,\)"),
        ({"extra": [("rope_freqs.weight", np.zeros(16))]}, "rope_freqs.weight holds 0.0"),
    ],
)
def test_messages_name_the_key_of_the_gguf(tmp_path, keys, message):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        logits_of(write_as_gguf(tmp_path / "model.gguf", **keys))
