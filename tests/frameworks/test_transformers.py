"""from_pretrained on safetensors, and what can be done with its models."""

import copy
import gc
import json
import pickle
import weakref
from functools import partial

import numpy as np
import pytest

import cuqmv
from cuqmv._cli import main
from cuqmv._runtime.device import CPU
from cuqmv.testing import assert_snr
from tests.frameworks.models import (
    IDS,
    SETTINGS,
    check_logits,
    dequantized,
    inputs_of,
    make,
    packed_names,
    torch,
    transformers,
)
from tests.support.checkpoint_files import gptq, write
from tests.support.frameworks import compile_options, counting_calls, torch_on
from tests.support.models import write_tokenizer

from cuqmv.torch import quantize_  # isort: skip
from cuqmv.transformers import from_pretrained, pipeline  # isort: skip

GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
# In one forward: for each layer, and for embeddings and the head.
CALLS = {"llama": 2 * 6 + 2, "qwen3": 2 * 6 + 2, "gemma3_text": 6 * 6 + 2, "gpt2": 2 * 4 + 3}
CALLS |= {"whisper": 2 * (6 + 10) + 3}


def load(kind, folder, device=CPU, **options):
    """A packed model, and transformers' own with the same weights."""
    torch_on(device)
    (dense := make(kind)).save_pretrained(folder)
    model = from_pretrained(folder, **{"format": "q8_0", "device": device.name} | options)
    return model, dequantized(model, dense)


def generate(model, **options):
    inputs = inputs_of(model, IDS[:, :4])
    inputs.pop("decoder_input_ids", None)
    return model.generate(**inputs, **GREEDY, **options).tolist()


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.filterwarnings("error::UserWarning:cuqmv", "error:.*(not fused|stay dense)")
def test_architectures(library, kind, tmp_path):
    model, reference = load(kind, tmp_path / "float", library)
    assert type(model) is type(reference)
    check_logits(model, reference)
    for which in {}, {"exclude_embeddings": True}:
        assert model.num_parameters(**which) == reference.num_parameters(**which)
    dense = {name for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name}
    assert all(any(w in n for w in ("conv", "router", "gate.", "positions")) for n in dense), dense
    if library is CPU:
        assert generate(model) == generate(reference)
    if kind != "llama4_text":  # transformers 5.17 has no static cache for it.
        static = {"cache_implementation": "static", "disable_compile": True}
        assert generate(model, **static) == generate(model)
    if kind in CALLS:
        with counting_calls() as calls:
            model(**inputs_of(model))
        assert len(calls) == CALLS[kind]

    model.save_pretrained(tmp_path / "packed")
    again = from_pretrained(tmp_path / "packed", device=library.name, fuse=False)
    assert packed_names(again) == packed_names(model)
    assert again.get_memory_footprint() == model.get_memory_footprint()
    check_logits(again, reference)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore")
def test_compiled_generation(library, kind, tmp_path):
    model, _ = load(kind, tmp_path, library)
    options = transformers.CompileConfig(**compile_options(library))
    options._compile_all_devices = True
    wanted = {"cache_implementation": "static", "return_dict_in_generate": True}
    wanted |= {"input_ids": IDS.to(model.device), "output_logits": True, **GREEDY}
    found = model.generate(**wanted, compile_config=options).logits
    assert hasattr(model, "_compiled_call")
    expected = model.generate(**wanted, disable_compile=True).logits
    assert_snr(torch.stack(found), torch.stack(expected), 45)


def test_moving_copying_and_counting(library, tmp_path):
    torch_on(library)
    model, reference = load("qwen3", tmp_path)
    state = {id(value): value.nbytes for value in model.state_dict(keep_vars=True).values()}
    assert 0 <= model.get_memory_footprint() - sum(state.values()) < 1000
    model.to(library.name)
    for own in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert own.lm_head.weight is own.model.embed_tokens.weight
        check_logits(own, reference)
    logits = model.to(torch.bfloat16)(IDS.to(model.device)).logits
    assert logits.dtype == torch.bfloat16
    assert_snr(logits.cpu(), reference(IDS).logits, 25)


def test_hooks_and_hidden_states(tmp_path):
    seen = []
    for model in load("llama", tmp_path):
        seen.append(own := {})
        for name, module in model.model.layers.named_modules():
            if not [*module.children()]:
                module.register_forward_hook(lambda _, x, y, n=name, d=own: d.update({n: y}))
        own["states"] = torch.stack(model(IDS, output_hidden_states=True).hidden_states)
    assert seen[0].keys() == seen[1].keys()
    for name in seen[0]:
        assert_snr(seen[0][name], seen[1][name], 80)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
@pytest.mark.filterwarnings("ignore")
def test_a_lora_adapter(library, kind, tmp_path):
    peft = pytest.importorskip("peft")
    model, reference = load(kind, tmp_path / "model", library)
    before = reference(IDS).logits
    options = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(reference, options).eval()
    reference.save_pretrained(tmp_path / "adapter")
    model = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    check_logits(model, reference)
    with model.disable_adapter():
        assert_snr(model(IDS.to(model.device)).logits.cpu(), before, 45)
    assert cuqmv.testing.snr_db(reference(IDS).logits.detach(), before) < 30


def test_every_tools_layout(library, data):
    torch_on(library)
    folders = [path.parent for path in sorted(data.glob("checkpoints/*/config.json"))]
    assert len(folders) >= 15
    for folder in folders:
        model = from_pretrained(folder, device=library.name, dtype=torch.float32)
        settings = json.loads((folder / "config.json").read_text())
        del settings["quantization_config"]
        config = transformers.AutoConfig.for_model(**settings)
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        file = cuqmv.load(folder, device="cpu")
        state = {name: torch.tensor(np.asarray(file[name], np.float32)) for name in file}
        assert set(reference.load_state_dict(state, strict=False).missing_keys) <= {
            "lm_head.weight"
        }
        assert packed_names(model) >= {name for name, t in file.tensors.items() if t.quantized}
        check_logits(model, reference.eval())


def test_gptq_experts_and_biases_of_zeros(library, tmp_path):
    torch_on(library)
    make("qwen3_moe").save_pretrained(tmp_path / "float")
    tensors, floats = {}, dict(cuqmv.load(tmp_path / "float", device="cpu"))
    for seed, (name, value) in enumerate(floats.items()):
        if name.endswith("_proj.weight"):
            layer, (n, k) = name.removesuffix(".weight"), value.shape
            own, config, floats[name] = gptq(layer, n=n, k=k, group_size=32, seed=seed)
            tensors |= own | {f"{layer}.bias": np.zeros(n, np.float16)}
        else:
            tensors[name] = value
    settings = json.loads((tmp_path / "float" / "config.json").read_text())
    model = from_pretrained(
        write(tmp_path / "gptq", tensors, settings | config), device=library.name
    )
    write(tmp_path / "float", {n: np.float32(v) for n, v in floats.items()})
    assert "model.layers.1.mlp.experts.gate_up_proj" in packed_names(model)
    check_logits(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float"))


def test_files_of_cuqmvs_own(tmp_path):
    model, reference = load("qwen3", tmp_path / "float")
    fused = cuqmv.load(tmp_path / "float", device="cpu", format="q8_0", fuse=True)
    cuqmv.save(tmp_path / "fused", fused)
    cuqmv.save(tmp_path / "state", model.state_dict(), metadata=model.config.to_dict())
    for name in "fused", "state":
        again = from_pretrained(tmp_path / name, device="cpu")
        assert again.lm_head.weight is again.model.embed_tokens.weight
        check_logits(again, reference)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_saving_never_replaces_float_weights(tmp_path):
    model, _ = load("llama", tmp_path / "float")
    (tmp_path / "link").symlink_to(tmp_path / "float")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "model.safetensors").symlink_to("../float/model.safetensors")
    make("llama").save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    (tmp_path / "pickled").mkdir()
    (tmp_path / "pickled" / "pytorch_model.bin").write_text("weights")
    from_pretrained(tmp_path / "float", device="cpu").save_pretrained(tmp_path / "dense")
    quantize_(make("llama"), "q8_0").save_pretrained(tmp_path / "float embedding")
    before = files_of(tmp_path)
    for folder in *tmp_path.iterdir(), tmp_path / "shards/../float", tmp_path / "new/../float":
        with pytest.raises(ValueError, match="choose another folder"):
            model.save_pretrained(folder)
    assert files_of(tmp_path) == before


def test_saving_over_an_earlier_save(tmp_path):
    model, reference = load("llama", tmp_path / "float")
    model.save_pretrained(folder := tmp_path / "packed")
    (folder / "cuqmv.safetensors").rename(folder / "model.safetensors")  # As release 0.1.0 had it.
    (folder / "config.json").rename(blob := tmp_path / "blob")
    (folder / "config.json").symlink_to(blob)
    before = blob.read_bytes()
    again = from_pretrained(folder, device="cpu")
    again.config.use_cache = False
    again.save_pretrained(folder)
    assert blob.read_bytes() == before != (folder / "config.json").read_bytes()
    check_logits(from_pretrained(folder, device="cpu"), reference)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_a_model_can_be_saved_as_it_is_dropped(tmp_path):
    model, reference = load("llama", tmp_path / "float")
    gc.disable()
    try:
        for name in "copy", "original":
            own = pickle.loads(pickle.dumps(model)) if name == "copy" else model
            model = model if name == "copy" else None
            save, head = own.save_pretrained, weakref.ref(own.lm_head)
            del own
            save(tmp_path / name)
            del save
            assert head() is None  # No cycle keeps its memory.
    finally:
        gc.enable()
    for name in "copy", "original":
        check_logits(from_pretrained(tmp_path / name, device="cpu"), reference)


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])
def test_saving_after_quantize_(kind, tmp_path):
    model = quantize_(make(kind), "q8_0", experts=True)
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path, device="cpu")
    assert packed_names(again) == packed_names(model)
    check_logits(again, model)


def test_what_the_command_writes_of_experts_in_one_tensor_runs(tmp_path):
    (dense := make("qwen3_moe")).save_pretrained(tmp_path / "float", save_original_format=False)
    assert main(["quantize", f"{tmp_path}/float", f"{tmp_path}/packed", "--format=q8_0"]) == 0
    model = from_pretrained(tmp_path / "packed", device="cpu")
    assert "model.layers.1.mlp.experts.gate_up_proj" in packed_names(model)
    check_logits(model, reference := dequantized(model, dense))
    for name, format in ("float", "q8_0"), ("packed", None):
        own = cuqmv.models.load(tmp_path / name, format=format, device="cpu", context=32)
        assert_snr(own.forward(IDS[0].tolist()), reference(IDS).logits[0], 80)


def test_a_matrix_that_stays_dense_is_not_rounded(tmp_path):
    (dense := make("whisper")).save_pretrained(tmp_path)
    state = from_pretrained(tmp_path, format="int4", device="cpu", fuse=False).state_dict()
    name = "model.decoder.embed_positions.weight"
    assert state[name].equal(dense.state_dict()[name])


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "qwen3_5_text", "gpt2", "gemma4_text"])
def test_a_mix_is_the_same_on_every_way_in(kind, tmp_path):
    wide = {"n_embd": 256} if kind == "gpt2" else {"hidden_size": 256, "intermediate_size": 256}
    if kind == "gemma4_text":  # Its router is a plain linear layer.
        wide |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        wide |= {"moe_intermediate_size": 32}
    (dense := make(kind, **wide)).save_pretrained(tmp_path)
    models = [from_pretrained(tmp_path, format="q4_k_m", device="cpu", fuse=False)]
    models.append(quantize_(dense, "q4_k_m", embeddings=True, conv1d=True, experts=True))
    assert packed_names(models[0]) == packed_names(models[1])
    for model in models:
        state = model.state_dict()
        finer = {n for n in packed_names(model) if getattr(state[n], "format", "") == "q6_k"}
        finer -= {"model.embed_tokens.weight", "transformer.wte.weight"}
        # They are the head, and V and down of the last layer.
        assert len(finer) == 3, finer
        assert all(".1." in name for name in finer - {"lm_head.weight"})
        is_tied = model.get_input_embeddings().weight is model.lm_head.weight
        assert is_tied == model.config.tie_word_embeddings


def test_the_arguments_of_transformers(tmp_path):
    make("llama").to(torch.bfloat16).save_pretrained(tmp_path)
    usual = {"revision": "main", "token": False, "cache_dir": tmp_path, "trust_remote_code": True}
    usual |= {"low_cpu_mem_usage": True, "use_safetensors": True, "quantization_config": None}
    open_ = partial(from_pretrained, tmp_path, format="int4", fuse=False, device_map={"": "cpu"})
    model = open_(
        dtype="auto", group_size=32, attn_implementation="eager", use_cache=False, **usual
    )
    assert (model.dtype, model.device.type) == (torch.bfloat16, "cpu")
    assert (model.lm_head.weight.group_size, model.config.use_cache) == (32, False)
    assert model(IDS, output_attentions=True).attentions[0].shape == (1, 4, 12, 12)
    assert open_(torch_dtype=torch.float16, device_map="auto").dtype == torch.float16
    for error, message, options in (
        (ValueError, "on one device", {"device_map": {"model": 0, "lm_head": "cpu"}}),
        (ValueError, "give only one", {"device": "cpu"}),
        (ValueError, "give only one", {"dtype": "float16", "torch_dtype": torch.float32}),
        (TypeError, "give format=", {"load_in_4bit": True}),
        (TypeError, "'max_memory' is no argument", {"max_memory": {}}),
    ):
        with pytest.raises(error, match=message):
            open_(**options)


def test_a_pipeline_finds_the_tokenizer_of_a_folder(tmp_path):
    make("llama", vocab_size=320).save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    model = from_pretrained(tmp_path, format="q8_0", device="cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = model.generate(tokenizer("One", return_tensors="pt").input_ids, **GREEDY)
    found = pipeline("text-generation", model=model)("One", return_tensors=True, **GREEDY)
    assert found[0]["generated_token_ids"] == ids[0].tolist()
    model.save_pretrained(tmp_path / "packed")
    assert str(tmp_path) not in (tmp_path / "packed" / "config.json").read_text()


def test_a_head_that_differs_is_not_tied(tmp_path):
    dense = make("llama")
    dense.save_pretrained(tmp_path)
    write(
        tmp_path,
        dict(cuqmv.load(tmp_path, device="cpu")),
        dense.config.to_dict() | {"tie_word_embeddings": True},
    )
    model = from_pretrained(tmp_path, format="q8_0", device="cpu")
    check_logits(model, dequantized(model, dense))


BAD = {
    "lacks 1 tensors.*up_proj": lambda t, c: t.pop("model.layers.1.mlp.up_proj.weight"),
    "lacks 1 tensors.*lm_head": lambda t, c: t.pop("lm_head.weight"),
    r"would be ignored.*\\x1b": lambda t, c: t.update({"\x1b": np.ones(2, np.float32)}),
    "would be ignored.*lm_head.bias": lambda t, c: t.update({"lm_head.bias": np.ones(96, "f4")}),
    "9 tensors that would be ignored": lambda t, c: c.update(num_hidden_layers=1),
    "more than one tensor": lambda t, c: t.update({"norm.weight": t["model.norm.weight"]}),
    "has shape.*settings call for": lambda t, c: c.update(intermediate_size=32),
    "must hold floats": lambda t, c: t.update({"model.norm.weight": np.ones(64, np.int32)}),
    "model_type is 'new'.*never run": lambda t, c: c.update(model_type="new"),
    "no config.json": lambda t, c: c.clear(),
    "refuses its settings": lambda t, c: c.update(hidden_size="wide"),
}


@pytest.mark.parametrize("message", BAD)
def test_a_file_that_does_not_fit_is_refused(message, tmp_path):
    dense = make("llama")
    tensors, config = {n: p.numpy() for n, p in dense.state_dict().items()}, dense.config.to_dict()
    BAD[message](tensors, config)
    with pytest.raises(cuqmv.CheckpointError, match=message):
        from_pretrained(write(tmp_path, tensors, config), format="int4", device="cpu")


def test_bad_arguments_and_a_model_that_stays_dense(tmp_path):
    (dense := make("mixtral")).save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="dtype is"):
        from_pretrained(tmp_path, dtype=torch.int8)
    with pytest.raises(ValueError, match="format is 'q9'"):
        from_pretrained(tmp_path, format="q9")
    with pytest.warns(UserWarning, match="100% of the model's weights stay dense"):
        check_logits(from_pretrained(tmp_path, device="cpu"), dense)


@pytest.mark.gpu
def test_loading_holds_little_beside_the_result(one_gpu, tmp_path, monkeypatch):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 32768}
    config = transformers.AutoConfig.for_model("llama", **SETTINGS["llama"] | shape)
    with torch.device("cuda"):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    dense.save_pretrained(tmp_path)
    largest, pool, pooled = dense.lm_head.weight.nbytes, one_gpu.xp.get_default_memory_pool(), []
    del dense
    # CuPy's pool holds all that is temporary, and only grows until it is emptied.
    empty = one_gpu.free_idle_memory
    empty()
    before, torchs = pool.total_bytes(), torch.cuda.memory_allocated()
    monkeypatch.setattr(
        one_gpu, "free_idle_memory", lambda: pooled.append(pool.total_bytes()) or empty()
    )
    model = from_pretrained(tmp_path, format="q4_k", device="cuda", fuse=False)
    assert largest <= max(pooled) - before <= 2 * largest
    assert torch.cuda.memory_allocated() - torchs < 1 << 20
    assert model.get_memory_footprint() < 1.1 * largest


def test_whisper_tinys_tokens(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(
            "openai/whisper-tiny", allow_patterns=["*.json", "*.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"openai/whisper-tiny cannot be fetched: {error}")
    model = from_pretrained(folder, format="q8_0", device="cpu")
    reference = dequantized(model, type(model).from_pretrained(folder).requires_grad_(False))
    time = np.arange(32000) / 16000
    sound = np.sin(2 * np.pi * 220 * time * (1 + time)) * np.sin(7 * time)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    features = extractor(sound, sampling_rate=16000, return_tensors="pt").input_features
    found, expected = (
        own.generate(features, language="en", **GREEDY) for own in (model, reference)
    )
    assert found.tolist() == expected.tolist()
    assert len(set(expected[0].tolist())) > 1
    assert pipeline("automatic-speech-recognition", model).feature_extractor.feature_size == 80
