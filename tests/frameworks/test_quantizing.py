"""The options of quantize_, on the kinds of layer that transformers has."""

import copy
import warnings

import pytest

import cuqmv
from cuqmv._runtime.device import CPU
from tests.frameworks.models import check_logits, dequantized, make, packed_names, torch
from tests.support.frameworks import compile_options, torch_on

nn = torch.nn
EVERYTHING = {"embeddings": True, "conv1d": True, "experts": True}

from cuqmv.torch import Linear, quantize_  # noqa: E402


@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "qwen3_moe", "gpt_oss", "whisper"])
def test_every_kind_of_layer(library, kind):
    torch_on(library)
    dense = make(kind)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = quantize_(copy.deepcopy(dense), "int8", device=library.name, **EVERYTHING)
    check_logits(model, dequantized(model, dense))
    if library.name == "cpu":  # A GPU pads such short rows to whole tiles.
        assert model.get_memory_footprint() < 0.7 * dense.get_memory_footprint()
    if dense.config.tie_word_embeddings:
        model.half().tie_weights()
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_model_compiles_whole():
    model = quantize_(make("gemma3_text", num_hidden_layers=1), "int8", **EVERYTHING)
    compiled = torch.compile(model, **compile_options(CPU, backend="eager"))
    check_logits(compiled, model)


def test_a_gate_that_moe_does_not_have():
    dense = make("gpt_oss")
    for layer in dense.model.layers:
        layer.mlp.experts.limit = 0.5
    model = quantize_(copy.deepcopy(dense), "int8", experts=True)
    check_logits(model, dequantized(model, dense))


@pytest.mark.parametrize(("kind", "largest"), [("gpt2", "c_fc"), ("gpt_oss", "gate_up_proj")])
def test_the_default_warns_of_what_it_leaves(kind, largest):
    with pytest.warns(UserWarning, match=f"% of the model's weights stay dense.*{largest}"):
        model = quantize_(make(kind), "int4")
    assert all(type(model.get_submodule(n[:-7])) is Linear for n in packed_names(model))


@pytest.mark.filterwarnings("ignore")
def test_patterns_and_stand_in_formats():
    model = make("llama", hidden_size=256, intermediate_size=40)
    with pytest.raises(ValueError, match="K is 128"):
        quantize_(model, "q4_k", **EVERYTHING)
    with pytest.raises(ValueError, match=r"skip names '\*\.gate'"):
        quantize_(model, "int4", skip=["*.gate"])
    with pytest.raises(TypeError, match="experts is 'all'; it must be True or False"):
        quantize_(model, "int4", experts="all")
    assert not packed_names(model)
    quantize_(model, "q4_k", skip=["*.[kv]_proj", "*.layers.1", "lm_head"], fallback=True)
    formats = {name.split(".")[-2]: model.state_dict()[name].format for name in packed_names(model)}
    wanted = dict.fromkeys(["q_proj", "gate_proj", "up_proj"], "q4_k")
    assert formats == wanted | {"o_proj": "q5_0", "down_proj": "int5"}
    assert not any(".1." in name for name in packed_names(model))


def test_adapters_stay_dense():
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(r=32, target_modules=["q_proj"], init_lora_weights=False)
    dense = peft.get_peft_model(make("llama"), options).eval()
    model = quantize_(copy.deepcopy(dense), "int8")
    assert {n.split(".")[-2] for n in packed_names(model) if "q_proj" in n} == {"base_layer"}
    check_logits(model, dequantized(model, dense))


def test_a_weight_reads_like_a_tensor(library):
    torch_on(library)
    w = cuqmv.quantize(torch.randn(8, 64), "int4")
    assert Linear(w).weight is w
    weight = Linear(w).to(library.name, torch.bfloat16).weight
    like = torch.empty(8, 64, dtype=torch.bfloat16, device=library.name)
    for read in (
        lambda t: (t.dtype, t.requires_grad, t.is_cuda, t.device.type, t.device.index, t.device),
        lambda t: (t.size(), t.size(-1), t.dim(), t.numel(), t.is_floating_point()),
    ):
        assert read(weight) == read(like)
    assert (w.dtype, weight.device) == (torch.float32, library.name)
    with pytest.raises(AttributeError, match="packed and immutable, and has no attribute 'data'"):
        weight.data  # noqa: B018

    torch.compiler.reset()
    layer = Linear(weight)
    cast = lambda x: x.to(layer.weight.device, layer.weight.dtype)  # noqa: E731
    assert torch.compile(cast, fullgraph=True, backend="eager")(torch.ones(1)).dtype == like.dtype
