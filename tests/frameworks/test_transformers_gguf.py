"""from_pretrained on GGUF files, whose names, keys and rows are llama.cpp's."""

import json
import re

import gguf
import numpy as np
import pytest

import cuqmv
from cuqmv._runtime.device import CPU
from cuqmv.testing import assert_snr
from tests.frameworks.models import IDS, check_logits, dequantized, make, packed_names, torch
from tests.support.frameworks import torch_on

from cuqmv.transformers import from_pretrained, pipeline  # isort: skip


REAL = ["llama", "mistral", "qwen2", "qwen3", "qwen3moe"]
REAL += [f"newer/qwen35{kind}" for kind in ("", "fused", "moe")]
REAL += [f"newer/{name}" for name in ("gptoss", "gemma3", "gemma4", "gemma4moe")]


@pytest.mark.parametrize("name", REAL)
@pytest.mark.filterwarnings("error::UserWarning:cuqmv", "error:.*(not fused|stay dense)")
def test_real_files(library, data, name, tmp_path):
    torch_on(library)
    path, answers = data / "models" / f"{name}.gguf", np.load(data / "models" / f"{name}.npz")
    model = from_pretrained(path, device=library.name)
    ids = torch.tensor(answers["ids"][None], dtype=torch.long, device=model.device)
    logits = model(ids).logits[0].cpu()
    assert_snr(logits, answers["logits"], 80 if library is CPU else 30)
    assert model.generate(ids[:, :8], max_new_tokens=16)[0, 8:].tolist() == list(answers["greedy"])
    assert all("conv" in n or p.numel() < 3000 for n, p in model.named_parameters())
    if library is CPU:  # A GPU pads short rows.
        assert model.get_memory_footprint() < 1.05 * path.stat().st_size
    model.save_pretrained(tmp_path)
    assert from_pretrained(tmp_path, device=library.name)(ids).logits[0].cpu().equal(logits)


@pytest.mark.parametrize("name", REAL)
def test_a_pipeline_has_the_ids_of_llama_cpp(data, name):
    path = data / "models" / f"{name}.gguf"
    listed = json.loads((path.parent / "manifest.json").read_text())["models"]
    answers = next(own for own in listed if own["name"] == path.stem)
    model = from_pretrained(path.parent, gguf_file=path.name, device_map="cpu", fuse=False)
    run = pipeline(model=model)
    tokenizer, chat = run.tokenizer, answers["chat"]
    for text in answers["texts"]:
        assert tokenizer.encode(text["text"], add_special_tokens=False) == text["ids"]
    found = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True)
    assert found["input_ids"] == chat["ids"]
    ids = tokenizer("The river", return_tensors="pt").input_ids
    assert (ids[0, 0] == tokenizer.bos_token_id) == bool(re.match("llama|mistral|gemma", path.stem))
    greedy = {"max_new_tokens": 3, "do_sample": False}
    text = tokenizer.decode(model.generate(ids, **greedy)[0], skip_special_tokens=True)
    assert text.startswith("The river")
    assert run("The river", **greedy)[0]["generated_text"] == text


@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_a_qwen3_5_in_float(data, tmp_path):
    packed = cuqmv.load(data / "models/newer/qwen35fused.gguf", device="cpu")
    tensors, path = {name: np.asarray(packed[name]) for name in packed}, tmp_path / "model.gguf"
    answers = np.load(data / "models/newer/qwen35fused.npz")
    cuqmv.save(path, tensors, metadata=packed.metadata)
    for format, least in (None, 80), ("float16", 40), ("q8_0", 25):
        model = from_pretrained(path, format=format, device="cpu", fuse=False)
        assert_snr(model(torch.tensor(answers["ids"][None])).logits[0], answers["logits"], least)
    with pytest.raises(ValueError, match="q8_0 weight with act-order cannot be cut along K"):
        model.model.layers[0].linear_attn.out_proj.weight.shard(1, 0, 2)
    tensors["blk.0.ssm_a"] = np.tile(tensors["blk.0.ssm_a"], 2)
    cuqmv.save(path, tensors, metadata=packed.metadata)
    with pytest.raises(cuqmv.CheckpointError, match=r"'blk.0.ssm_a' has shape \(8,\)"):
        from_pretrained(path, device="cpu")


@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_a_gemma_4_with_inputs_for_each_layer_and_shared_caches(tmp_path):
    slides = [True, False] * 2
    settings = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 96}
    settings |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "global_head_dim": 32}
    settings |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "rms_norm_eps": 1e-5}
    dense = make("gemma4_text", num_hidden_layers=4, attention_k_eq_v=False, **settings)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 4)
    tensors = {
        names.get_name(name.removesuffix(".weight")) + ".weight": value
        for name, value in dense.state_dict().items()
        if name != "lm_head.weight"
    }
    tensors["blk.3.attn_k.weight"] = tensors["blk.1.attn_k.weight"]  # Files keep the unused ones.
    tensors["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    keys = DECODER | {"block_count": 4, "feed_forward_length": [96, 96, 192, 192]}
    keys |= {"attention.sliding_window": 4, "attention.sliding_window_pattern": slides}
    keys |= {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32}
    keys |= {"attention.key_length_swa": 32, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    metadata = {"general.architecture": "gemma4"} | {f"gemma4.{k}": v for k, v in keys.items()}
    cuqmv.save(path := tmp_path / "model.gguf", tensors, metadata=metadata)
    check_logits(from_pretrained(path, device="cpu"), dense)
    model = from_pretrained(path, device="cpu", format="q8_0")
    assert "model.embed_tokens_per_layer.weight" in packed_names(model)
    check_logits(model, dequantized(model, dense))


NAMES = {
    r"^(model|transformer)\.": "",
    r"^(layers|h)\.": "blk.",
    "embed_tokens|wte": "token_embd",
    "wpe": "position_embd",
    "^(norm|ln_f)": "output_norm",
    "lm_head": "output",
    "input_layernorm|ln_1": "attn_norm",
    "pre_feedforward_layernorm|ln_2": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj|attn.c_proj": "attn_output",
    r"self_attn.([qkv])(_proj|(_norm))": r"attn_\1\3",
    "self_attn.sinks": "attn_sinks.weight",
    "attn.c_attn": "attn_qkv",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
    r"mlp.(gate|up|down)_proj": r"ffn_\1",
    r"mlp.(router|gate)\.": "ffn_gate_inp.",
    r"mlp.experts.(\w+)_proj$": r"ffn_\1_exps.weight",
    r"mlp.experts.(\w+)_proj_bias": r"ffn_\1_exps.bias",
}
DECODER = {"block_count": 2, "embedding_length": 64, "feed_forward_length": 96}
DECODER |= {"attention.head_count": 4, "attention.head_count_kv": 2, "context_length": 4096}
DECODER |= {"attention.key_length": 32, "attention.value_length": 32}
DECODER |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}
ROUTED = {"expert_count": 4, "expert_used_count": 2}
LINEAR = {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
YARN |= {"rope.scaling.original_context_length": 1024}
ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
# For each model: its architecture, its keys, and the same as transformers' settings.
FILES = {
    "gemma3_text": (
        "gemma3",
        DECODER | LINEAR | {"block_count": 6, "attention.sliding_window": 4},
        {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gpt_oss": (
        "gpt-oss",
        DECODER | ROUTED | YARN | {"expert_feed_forward_length": 64, "attention.sliding_window": 4},
        {"rope_scaling": ROPE | {"truncate": False}},
    ),
    "mixtral": ("llama", DECODER | ROUTED, {}),
    "qwen3": ("qwen3", DECODER | YARN, {"rope_scaling": ROPE}),
    "gpt2": (
        "gpt2",
        {"block_count": 2, "embedding_length": 64, "feed_forward_length": 256}
        | {"attention.head_count": 2, "context_length": 32, "attention.layer_norm_epsilon": 1e-5},
        None,
    ),
}


def convert(kind, path, extra=(), **changes):
    """Writes a float GGUF as llama.cpp's converter would, and gives its model."""
    architecture, keys, settings = FILES[kind]
    shared = {"rope_theta": 500.0, "rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    model = make(kind) if settings is None else make(kind, **shared, **settings)
    post = "ffn_norm" if architecture in ("llama", "qwen3") else "post_attention_norm"
    tensors = dict(extra)
    for name, value in model.named_parameters():
        if "_proj" in name[-5:] and kind == "gpt_oss" or re.search(r"\.c_\w+.weight", name):  # noqa: RUF021
            value = value.mT
        for pattern, own in (NAMES | {"post_attention_layernorm": post}).items():
            name = re.sub(pattern, own, name)
        if kind == "gemma3_text" and "norm" in name:
            value = value + 1
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            value = value.view(-1, 2, 16, 64).transpose(1, 2).reshape(value.shape)
        if "gate_up" in name:
            halves = (value[:, ::2], value[:, 1::2]) if kind == "gpt_oss" else value.chunk(2, 1)
            tensors[name.replace("gate_up", "gate")], value = halves
        tensors[name.replace("gate_up", "up")] = value
    metadata = {f"{architecture}.{key}": value for key, value in (keys | changes).items()}
    cuqmv.save(path, tensors, metadata={"general.architecture": architecture} | metadata)
    return model


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_architectures(kind, tmp_path):
    dense = convert(kind, path := tmp_path / "model.gguf")
    check_logits(from_pretrained(path, device="cpu"), dense)
    model = from_pretrained(path, format="q8_0", device="cpu")
    large = {name for name, p in dense.named_parameters() if p.numel() > 2000}
    # In a GGUF a table of positions stays in float, as llama.cpp needs it.
    assert packed_names(model) >= {name for name in large if not re.search("bias|wpe", name)}
    check_logits(model, dequantized(model, dense))


@pytest.mark.parametrize("kind", ["qwen3", "mixtral"])
@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_a_factor_does_nothing_where_the_scaling_is_none(kind, tmp_path):
    """Mixtral's keys begin with "llama", and not with its model_type."""
    convert(kind, path := tmp_path / "model.gguf", **LINEAR | {"rope.scaling.type": "none"})
    assert from_pretrained(path, device="cpu").config.rope_parameters["rope_type"] == "default"


@pytest.mark.parametrize(
    ("divisors", "kind"),
    [
        ([1] * 9 + [32] * 7, "llama3"),
        ([1] * 9 + [3] + [8] * 6, "llama3"),
        (np.linspace(3, 1, 16), "longrope"),
    ],
)
def test_any_divisors_of_rope_are_kept(divisors, kind, tmp_path):
    extra = {"rope_freqs.weight": np.float32(divisors)}
    dense = convert("mixtral", path := tmp_path / "model.gguf", extra)
    model = from_pretrained(path, format="q8_0", device="cpu")
    assert model.config.rope_parameters["rope_type"] == kind
    dense.model.rotary_emb.inv_freq /= torch.tensor(extra["rope_freqs.weight"])
    check_logits(model, dequantized(model, dense))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention.clamp_kqv": 8.0}, "'qwen3.attention.clamp_kqv' is 8.0"),
        ({"attention.sliding_window": 4}, "qwen3.attention.sliding_window is 4"),
        ({"final_logit_softcapping": 4.0}, "'qwen3.final_logit_softcapping'"),
        ({"rope.dimension_count": 16}, "rope.dimension_count"),
        ({"rope.scaling.type": "new"}, "rope.scaling.type is 'new'"),
        ({"block_count": 3}, "lacks 11 tensors"),
        ({"block_count": 1}, "11 tensors that would be ignored"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(keys, message, tmp_path):
    convert("qwen3", path := tmp_path / "model.gguf", **keys)
    with pytest.raises(cuqmv.CheckpointError, match=message):
        from_pretrained(path, device="cpu")


def check_saved_folder_opens_in_models(path, folder, **options):
    model = from_pretrained(path, device="cpu", **options)
    model.save_pretrained(folder)
    logits = cuqmv.models.load(folder, device="cpu", context=12).forward(IDS[0].tolist())
    # Without a format, cuqmv.models rounds float32 matrices to float16.
    assert_snr(logits, model(IDS).logits[0].detach(), 80 if options else 45)


@pytest.mark.parametrize("options", [{}, {"format": "q8_0"}])
@pytest.mark.parametrize("source", ["mixtral", "qwen3_moe", "gguf"])
@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_a_saved_mixture_opens_in_models(source, options, tmp_path):
    if source == "gguf":  # No named scaling gives these divisors.
        extra = {"rope_freqs.weight": np.linspace(3, 1, 16, dtype=np.float32)}
        convert("mixtral", path := tmp_path / "model.gguf", extra)
    else:
        make(source).save_pretrained(path := tmp_path / "floats")
    check_saved_folder_opens_in_models(path, tmp_path / "saved", **options)


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "newer/gptoss", "newer/qwen35moe"])
def test_a_real_file_that_was_saved_opens_in_models(data, name, tmp_path):
    check_saved_folder_opens_in_models(data / "models" / f"{name}.gguf", tmp_path, fuse=True)
