"""Qwen3.5, gpt-oss and the Gemmas: their GGUFs, and their safetensors against transformers."""

import dataclasses
import json
import re
from functools import partial

import numpy as np
import pytest

import cuqmv
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.gguf_config import tensor_namer
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._models.architectures import ARCHITECTURES, check_architecture
from cuqmv._models.architectures.base import has_mtp, has_trunk
from cuqmv._models.opening import Source
from cuqmv._weights.appending import append_expert, as_expert
from cuqmv.testing import snr_db
from tests.support import families
from tests.support.checkpoint_files import gpt_oss, gptq, write
from tests.support.families import CONFIGS, FULL, SLIDING, split_experts, wrap, write_family
from tests.support.models import IDS, check_rows, logits_in_chunks, worst_db

GGUFS = "qwen35", "qwen35fused", "qwen35moe", "gptoss", "gemma3", "gemma4", "gemma4moe"


@pytest.fixture
def newer(data):
    return data / "models" / "newer"


def load(path, device="cpu", **options):
    return cuqmv.models.load(path, device=device, context=len(IDS), **options)


def check_alike(folder, right, **options):
    assert worst_db(load(folder, **options).forward(IDS), right) > 80


@pytest.mark.parametrize("name", GGUFS)
def test_logits_and_greedy_tokens(library, newer, name):
    model = cuqmv.models.load(newer / f"{name}.gguf", device=library)
    right = np.load(newer / f"{name}.npz")
    for cuts in [], range(1, 80), [1, 4, 21, 23, 32, 76]:
        logits = logits_in_chunks(model, right["ids"], cuts)
        check_rows(logits, right["logits"], model.device, median=32)
    tokens = model.generate(right["ids"][:8], max_tokens=16, stop=(), speculate=0)
    assert list(tokens) == right["greedy"].tolist()


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4moe"])
def test_a_step_on_the_kernels(kernels, newer, name):
    model = cuqmv.models.load(newer / f"{name}.gguf", device=kernels)
    right = np.load(newer / f"{name}.npz")
    logits = logits_in_chunks(model, right["ids"][:8], [4])
    check_rows(logits, right["logits"][:8], model.device, median=32)


@pytest.mark.parametrize("name", ["qwen35moe", "gptoss", "gemma4moe"])
def test_a_gguf_that_was_fused_and_saved_again(newer, tmp_path, name):
    tensors = cuqmv.load(newer / f"{name}.gguf", device="cpu", fuse=True, stack_experts=True)
    cuqmv.save(tmp_path / "saved.safetensors", tensors, metadata=tensors.metadata)
    right = np.load(newer / f"{name}.npz")
    assert worst_db(load(tmp_path).forward(right["ids"][:20]), right["logits"][:20]) > 80


def edited(source, folder, keys=(), edit=lambda tensors: None):
    """A copy of a GGUF. The keys lack their architecture's prefix, and None removes one."""
    old = cuqmv.load(source, device="cpu")
    prefix = old.metadata["general.architecture"]
    metadata = old.metadata | {f"{prefix}.{key}": value for key, value in dict(keys).items()}
    edit(tensors := dict(old))
    metadata = {key: value for key, value in metadata.items() if value is not None}
    cuqmv.save(path := folder / "edited.gguf", tensors, metadata=metadata)
    return path


def join_qkv(tensors):
    parts = [np.asarray(tensors.pop(f"blk.0.attn_{role}.weight")) for role in "qkv"]
    tensors["blk.0.attn_qkv.weight"] = np.vstack(parts)
    biases = [tensors.pop(f"blk.0.attn_{role}.bias") for role in "qkv"]
    tensors["blk.0.attn_qkv.bias"] = np.hstack(biases)


def drop_mtp(tensors):
    for name in [name for name in tensors if name.startswith("blk.2.")]:
        del tensors[name]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen35", {"keys": {"attention.recurrent_layers": None}, "edit": drop_mtp}),
        ("qwen35moe", {"keys": {"full_attention_interval": None}}),
        ("gptoss", {"keys": {"rope.scaling.yarn_truncate": None}, "edit": join_qkv}),
        ("gemma3", {"keys": {"attention.sliding_window_pattern": 6}}),
    ],
)
def test_ggufs_of_other_converters(newer, tmp_path, name, options):
    model = load(edited(newer / f"{name}.gguf", tmp_path, **options))
    right = np.load(newer / f"{name}.npz")
    least = 50 if name == "gptoss" else 80  # Its joined matrix is rounded to float16.
    assert worst_db(model.forward(right["ids"][:24]), right["logits"][:24]) > least


@pytest.mark.parametrize("family", CONFIGS)
def test_safetensors(library, tmp_path, family):
    right = write_family(tmp_path, family)
    logits = logits_in_chunks(model := load(tmp_path, library), IDS, [-6, -2, -1])
    check_rows(logits, right, model.device, median=32)


def qwen_as_published(tensors, config):
    split_experts(tensors, "experts.{expert}.{role}")
    tensors["mtp.layers.1.unknown.weight"] = np.ones(4, np.float16)
    wrap(tensors, config)


def qwen_of_mlx(tensors, config):
    for name, tensor in tensors.items():
        if "conv1d" in name:
            tensors[name] = tensor.swapaxes(1, 2)
        elif "norm" in name and "linear_attn" not in name:
            tensors[name] = np.float32(tensor) + 1
    split_experts(tensors, "switch_mlp.{role}")
    wrap(tensors, config, "language_model.model.", "vision_tower")


def gemma_of_mlx(tensors, config):
    split_experts(tensors, "experts.switch_glu.{role}")
    wrap(tensors, config, "language_model.model.", "embed_vision")


def gpt_oss_of_mlx(tensors, config):
    for name in [name for name in tensors if ".experts." in name]:
        tensor, kind = tensors.pop(name), "bias" if name.endswith("_bias") else "weight"
        layer = name.rpartition(".")[0]
        pieces = {"gate": tensor[..., ::2], "up": tensor[..., 1::2]}
        for role, piece in (pieces if "gate_up" in name else {"down": tensor}).items():
            tensors[f"{layer}.{role}_proj.{kind}"] = piece.swapaxes(1, -1)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen moe", qwen_as_published),
        ("qwen moe", qwen_of_mlx),
        ("gpt-oss", gpt_oss_of_mlx),
        ("gemma 3", partial(wrap, prefix="language_model.model.", tower="multi_modal_projector")),
        ("gemma 4", partial(wrap, tower="model.vision_tower")),
        ("gemma 4 moe", gemma_of_mlx),
    ],
)
def test_layouts(tmp_path, family, layout):
    check_alike(tmp_path, write_family(tmp_path, family, layout))


@pytest.mark.parametrize("family", ["qwen moe", "gpt-oss", "gemma 4 moe"])
def test_a_format(tmp_path, family):
    right = write_family(tmp_path, family)
    assert 22 < worst_db(load(tmp_path, format="q8_0").forward(IDS), right) < 60


def test_mxfp4_experts(tmp_path):
    model, dense = families.build(config := CONFIGS["gpt-oss"]), {}
    tensors = families.tensors_of(model)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        count, k, n = tensors.pop(name).shape
        packed, settings, weight = gpt_oss(name, (count, n, k))
        tensors, dense[name] = tensors | packed, weight.swapaxes(1, 2)
    check_alike(write(tmp_path, tensors, config | settings), families.logits_of(model, **dense))


@pytest.mark.parametrize("is_shared_packed", [True, False])
def test_gptq_experts(tmp_path, is_shared_packed):
    """A shared expert in floats cannot join the others."""

    def quantize(tensors, config):
        qwen_as_published(tensors, config)
        pattern = r"expert(s\.\d)?\.\w+_proj" if is_shared_packed else r"experts\.\d"
        for seed, name in enumerate([name for name in tensors if re.search(pattern, name)]):
            n, k = tensors.pop(name).shape
            packed, settings, _ = gptq(name.removesuffix(".weight"), n, k, group_size=32, seed=seed)
            tensors |= packed
        config |= settings

    write_family(tmp_path, "qwen moe", quantize)
    dense = {n: np.asarray(t, np.float32) for n, t in cuqmv.load(tmp_path, device="cpu").items()}
    families.rename(dense, "language_model.", "")
    for layer in "model.layers.0.mlp.experts", "model.layers.1.mlp.experts":
        gate, up, dense[f"{layer}.down_proj"] = (
            np.stack([dense[f"{layer}.{expert}.{role}_proj.weight"] for expert in range(4)])
            for role in ("gate", "up", "down")
        )
        dense[f"{layer}.gate_up_proj"] = np.hstack([gate, up])
    check_alike(tmp_path, families.logits_of(families.build(CONFIGS["qwen moe"]), **dense))


@pytest.mark.parametrize("larger", [0, 1])
def test_an_appended_expert_keeps_its_range(kernels, larger):
    """In float16 the GEMM scales weights by a gain, which must fit the largest of all experts."""
    random = np.random.default_rng(0)
    dense = [np.float32(random.standard_normal(s)) for s in ((2, 24, 256), (24, 256))]
    dense[larger] *= 64
    experts, last = (cuqmv.quantize(each, "q4_k").to(kernels) for each in dense)
    both = append_expert(experts, as_expert(last))
    right = np.vstack([np.asarray(experts.to("cpu")), np.asarray(last.to("cpu"))[None]])
    assert np.array_equal(np.asarray(both.to("cpu")), right)
    x = np.float16(random.standard_normal((32, 256)))
    y = kernels.download(cuqmv.linear(kernels.upload(x), both[2 * larger]))
    assert snr_db(y, np.float32(x) @ right[2 * larger].T) > 55


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
BY_KIND = {SLIDING: {"rope_type": "default", "rope_theta": 70.0}}
BY_KIND |= {FULL: {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0}}
NO_GLOBAL_KEYS = {"global_head_dim": ..., "num_global_key_value_heads": ...}
SETTINGS = {
    "qwen's defaults": ("qwen", {"rope_parameters": ..., "rms_norm_eps": ...}),
    "qwen's interval": ("qwen", {"layer_types": ..., "full_attention_interval": 2}),
    "qwen's yarn": ("qwen", {"rope_parameters": CONFIGS["qwen"]["rope_parameters"] | YARN}),
    "qwen's biases": ("qwen", {"attention_bias": True, "tie_word_embeddings": True}),
    "a larger shared expert": (
        "qwen moe",
        {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 96},
    ),
    "two choices and a shared expert": ("qwen moe", {"num_experts_per_tok": 2}),
    "gpt-oss's settings": (
        "gpt-oss",
        {"num_experts_per_tok": 2, "attention_bias": False, "layer_types": [FULL, SLIDING]}
        | {"rope_scaling": YARN, "rope_theta": 500},
    ),
    "gemma 3's pattern": ("gemma 3", {"layer_types": ..., "sliding_window_pattern": 2}),
    "gemma 3's defaults": (
        "gemma 3",
        dict.fromkeys(("rope_theta", "rope_local_base_freq", "query_pre_attn_scalar"), ...),
    ),
    "gemma 3 in transformers 5": (
        "gemma 3",
        {"rope_scaling": ..., "rope_parameters": BY_KIND, "final_logit_softcapping": 2.0},
    ),
    "gemma 4's own values": ("gemma 4", {"attention_k_eq_v": False, "rope_parameters": BY_KIND}),
    "gemma 4 ends globally": ("gemma 4", {"layer_types": ...}),
    "gemma 4 by layer": (
        "gemma 4",
        NO_GLOBAL_KEYS | {"per_layer_config": {"01": {"head_dim": 96, "num_key_value_heads": 4}}},
    ),
    "gemma 4's two choices": ("gemma 4 moe", {"top_k_experts": 2}),
    "gemma 4 unified": (
        "gemma 4",
        {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": ...},
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(tmp_path, name):
    family, changes = SETTINGS[name]
    model = families.build(config := families.configure(family, **changes))
    check_alike(write(tmp_path, families.tensors_of(model), config), families.logits_of(model))


@pytest.mark.parametrize(
    "model_type", [name for name in ARCHITECTURES if name.endswith(("_text", "oss"))]
)
def test_the_defaults_are_those_of_transformers(model_type):
    """`test_settings` covers those that are no plain fields of their config class."""
    kind = pytest.importorskip("transformers").CONFIG_MAPPING[model_type]
    theirs = {field.name: field.default for field in dataclasses.fields(kind) if field.default}
    if "num_experts" in theirs:
        theirs["num_local_experts"] = theirs.pop("num_experts")
    unread = {"vocab_size", "initializer_range", "use_cache", "return_dict", "router_aux_loss_coef"}
    unread |= {"bos_token_id", "eos_token_id", "vocab_size_per_layer_input"}
    unread |= {"hidden_act"} if model_type == "gpt_oss" else set()
    ours = ARCHITECTURES[model_type].DEFAULTS
    assert {key: ours.get(key) for key in theirs.keys() - unread}.items() <= theirs.items()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen", {"layer_types": [SLIDING, FULL]}, "layer_types is"),
        ("qwen", {"linear_num_key_heads": 4}, "6 value heads"),
        ("qwen", {"rope_parameters": {"partial_rotary_factor": 0.1}}, "turn 3 of a head's 32"),
        ("qwen", {"num_experts": 4}, "'num_experts' is 4"),
        ("gpt-oss", {"swiglu_limit": 10}, "swiglu_limit is 10"),
        ("gpt-oss", {"sliding_window": None}, "sliding_window is missing"),
        ("gemma 3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma 3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma 3", {"rope_parameters": {"rope_theta": 9.0}}, "'rope_theta' is 9.0"),
        ("gemma 4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma 4", {"hidden_size_per_layer_input": ...}, "is 256, but the small Gemma 4"),
        ("gemma 4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "'sliding_window' is 3"),
        ("gemma 4 moe", {"top_k_experts": 5}, "top_k_experts is 5"),
        ("gemma 4 moe", {"enable_moe_block": False}, "would be ignored.*experts"),
    ],
)
def test_refusals_name_the_setting(tmp_path, family, changes, message):
    write_family(tmp_path, family)
    (tmp_path / "config.json").write_text(json.dumps(families.configure(family, **changes)))
    with pytest.raises(cuqmv.CheckpointError, match=rf"config\.json.*{message}"):
        load(tmp_path)


def keep_mtp(tensors):
    for name in [name for name in tensors if re.match(r"blk\.[01]\.", name)]:
        del tensors[name]


def numbers_in(thing):
    """Every array and weight that it holds, dense and in a fixed order."""
    if isinstance(thing, np.ndarray | cuqmv.QuantizedWeight):
        return [np.asarray(thing)]
    inside = thing if isinstance(thing, tuple) else getattr(thing, "__dict__", {}).values()
    return [array for each in inside for array in numbers_in(each)]


def test_an_mtp_head_is_the_same_from_any_file(newer, tmp_path):
    whole = cuqmv.load(path := newer / "qwen35.gguf", device="cpu")
    gguf_name = tensor_namer("qwen3_5_text", 2)
    block = [f"self_attn.{role}_proj" for role in "qkvo"] + [f"self_attn.{r}_norm" for r in "qk"]
    block += [f"mlp.{role}_proj" for role in ("gate", "up", "down")]
    block += ["input_layernorm", "post_attention_layernorm"]
    names = ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    tensors = {}
    for name in [f"mtp.{name}" for name in (*names, *(f"layers.0.{name}" for name in block))]:
        tensor = whole[f"{gguf_name(name)}.weight"]
        tensors[f"{name}.weight"] = tensor - 1 if "norm" in name else tensor
    cuqmv.save(tmp_path / "head.safetensors", tensors)

    architecture = Source(path, device="cpu").architecture()
    right = numbers_in(architecture.read_mtp(whole))
    assert len(right) == len(tensors)
    for head in edited(path, tmp_path, edit=keep_mtp), tmp_path / "head.safetensors":
        checkpoint = cuqmv.load(head, device="cpu")
        assert (has_mtp(checkpoint), has_trunk(checkpoint)) == (True, False)
        for found, expected in zip(
            numbers_in(architecture.read_mtp(checkpoint)), right, strict=True
        ):
            assert np.allclose(found, expected, atol=1e-6)
    assert architecture.read_mtp(cuqmv.load(newer / "qwen35fused.gguf", device="cpu")) is None


def slow_a_pair(tensors):
    tensors["rope_freqs.weight"][3] = 2


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen35", {"edit": keep_mtp}, "only an MTP head"),
        ("qwen35", {"keys": {"nextn_predict_layers": 3}}, "nextn_predict_layers is 3"),
        ("qwen35", {"keys": {"attention.recurrent_layers": [True]}}, "each of 3 layers"),
        ("qwen35", {"keys": {"ssm.inner_size": 256}}, "ssm.inner_size is 256"),
        ("qwen35", {"keys": {"rope.dimension_count": 63}}, "dimension_count makes RoPE turn 63"),
        ("gptoss", {"keys": {"rope.freq_base_swa": 10.0}}, "freq_base_swa is 10"),
        ("gemma4", {"keys": {"rope.dimension_count_swa": 64}}, "dimension_count_swa is 64"),
        ("gemma4", {"keys": {"feed_forward_length": [128, 256]}}, "feed_forward_length"),
        ("gemma4", {"edit": slow_a_pair}, "RoPE's divisors must be"),
    ],
)
def test_refusals_name_the_key(newer, tmp_path, name, options, message):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        load(edited(newer / f"{name}.gguf", tmp_path, **options))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "phi3"}, "model_type is 'phi3'.*qwen3_5, .*cuqmv.transformers"),
        ({"general.architecture": "gemma2"}, "is 'gemma2'.*qwen35, .*try cuqmv.transformers"),
        ({"general.architecture": "rwkv7"}, "is 'rwkv7'.*gemma4$"),
        ({"model_type": "gemma4", "text_config": {"num_kv_shared_layers": 18}}, "small Gemma 4"),
        (
            {"general.architecture": "gemma4", "gemma4.embedding_length_per_layer_input": 256},
            "embedding_length_per_layer_input is 256, but the small Gemma 4",
        ),
    ],
)
def test_an_architecture_is_refused_from_its_keys_alone(tmp_path, keys, message):
    (path := tmp_path / "keys").touch()
    with pytest.raises(cuqmv.CheckpointError, match=message):
        check_architecture(Settings(File(path), keys))
