"""What load(format=) quantizes and load(fuse=True) fuses, which they tell from names and shapes."""

import numpy as np
import pytest

import cuqmv
from cuqmv.testing import assert_snr
from tests.support import BFLOAT16, gaussian
from tests.support.checkpoint_files import write


def load(folder, shapes, config=None, **options):
    tensors = {name: gaussian(shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    return tensors, cuqmv.load(write(folder, tensors, config), device="cpu", **options)


def test_floats_are_quantized_and_fused_on_request(tmp_path):
    shapes = {"q_proj": (8, 256), "k_proj": (4, 256), "v_proj": (4, 256), "o_proj": (8, 96)}
    shapes |= {"odd": (8, 50), "norm": (256,), "mlp.gate": (4, 256)}
    tensors = {f"m.{name}.weight": gaussian(shape, BFLOAT16) for name, shape in shapes.items()}
    model = cuqmv.load(write(tmp_path, tensors), device="cpu", fuse=True, format="Q4_K")
    assert [part.format for part in model["m.qkv_proj.weight"].parts] == ["q4_k"] * 3
    assert [model[f"m.{name}.weight"].format for name in ("o_proj", "odd")] == ["q5_0", "int5"]
    assert [model[f"m.{name}.weight"].dtype for name in ("norm", "mlp.gate")] == [BFLOAT16] * 2


KEPT = """
l.router.proj.weight l.mlp.gate.wg.weight l.moe.router.layer.weight blk.0.ffn_gate_inp_shexp.weight
l.ffn.picker.weight blk.0.ssm_a blk.0.ssm_conv1d.weight blk.0.shortconv.conv.weight l.mixer.A_log
blk.0.time_mix_first.weight l.attn.q_norm.weight l.attn.relative_attention_bias.weight
l.attn.time_faaaa l.dense.kernel clip.text_projection
"""
QUANTIZED = """
l.mlp.gate_proj.weight blk.0.ffn_gate.weight blk.0.ssm_in.weight l.mixer.dt_proj.weight
blk.0.time_mix_gate.weight l.conv.in_proj.weight l.attn.in_proj_weight embed_tokens.weight w
l.ffn.experts.3.w1.weight l.ffn.shared_expert.up.weight
"""


def test_routers_and_tables_stay_in_float(tmp_path):
    shapes = dict.fromkeys(KEPT.split() + QUANTIZED.split(), (4, 32))
    _, model = load(tmp_path, shapes, format="q4_0")
    assert {name for name in model if isinstance(model[name], np.ndarray)} == set(KEPT.split())


@pytest.mark.parametrize("is_conv1d", [True, False])
@pytest.mark.parametrize("sign", ["biases", "shapes", "model_type"])
def test_conv1d_comes_as_n_by_k(is_conv1d, sign, tmp_path):
    layers = {"attn.c_proj": (32, 32)}
    layers |= {"biases": {"mlp.c_proj": (32, 128)}, "shapes": {"attn.c_attn": (96, 32)}}.get(
        sign, {}
    )
    shapes = {f"h.0.{n}.weight": shape[::-1] if is_conv1d else shape for n, shape in layers.items()}
    if sign == "biases":
        shapes |= {f"h.0.{name}.bias": shape[:1] for name, shape in layers.items()}
    config = {"model_type": "gpt2" if is_conv1d else "gpt_bigcode"} if sign == "model_type" else {}
    tensors, model = load(tmp_path, shapes | {"wte.weight": (8, 32)}, config, format="q8_0")
    for name, dense in tensors.items():
        if name.endswith("weight"):
            flipped = is_conv1d and name != "wte.weight"
            assert_snr(cuqmv.dequantize(model[name]), dense.T if flipped else dense, 40)


@pytest.mark.filterwarnings("ignore:.*no float matrix")
def test_a_matrix_that_may_be_k_by_n_stays_in_float(tmp_path):
    shapes = {"a.c_proj.weight": (32, 32), "b.weight": (32, 64), "b.bias": (64,)}
    tensors, model = load(tmp_path, shapes, format="q8_0")
    for name, dense in tensors.items():
        np.testing.assert_array_equal(model[name], dense)


@pytest.mark.parametrize(
    ("module", "model_type", "is_fused"),
    [
        ("decoder.0.self_attn", "whisper", True),
        ("encoder.1.attention", "wav2vec2", True),
        ("cross_encoder.1.self_attn", "llama", True),
        ("decoder.1.encoder_attn", "whisper", False),
        ("decoder.1.cross_attn", "mllama", False),
        ("decoder.0.second", "other", False),
        ("perceiver_resampler.1.self_attn", "idefics2", False),
        ("encoder.1.self_attn", "detr", False),
    ],
)
def test_only_projections_of_one_input_are_fused(module, model_type, is_fused, tmp_path):
    names = [f"{m}.{p}_proj.weight" for m in (module, "decoder.0.self_attn") for p in "qkv"]
    shapes, config = dict.fromkeys(names, (4, 32)), {"model_type": model_type}
    _, model = load(tmp_path, shapes, config, format="q4_0", fuse=True)
    assert (f"{module}.qkv_proj.weight" in model, names[0] in model) == (is_fused, not is_fused)


def test_the_listing_and_the_options_of_a_format(tmp_path):
    shapes = {"a.weight": (4, 64), "a.bias": (4,)}
    _, model = load(tmp_path, shapes, {"layers": 1}, format="int5", group_size=16, symmetric=True)
    assert isinstance(model, cuqmv.Checkpoint)
    assert model.tensors == {
        "a.bias": ((4,), "float32", 16, False, None, None),
        "a.weight": ((4, 64), "int5", 1024, True, None, None),
    }
    assert model.files == {tmp_path / "model.safetensors", tmp_path / "config.json"}
    assert model["a.weight"].bits_per_weight == 6
    with pytest.raises(ValueError, match="without a format"):
        cuqmv.load(tmp_path, group_size=16)


def test_a_format_with_nothing_to_quantize_gets_a_warning(tmp_path):
    cuqmv.save(tmp_path / "m", {"a.weight": cuqmv.quantize(gaussian((4, 32)), "q8_0")})
    with pytest.warns(UserWarning, match=r"format is 'q4_0', but .* no float matrix"):
        assert cuqmv.load(tmp_path / "m", device="cpu", format="q4_0")["a.weight"].format == "q8_0"


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    write(tmp_path, {"a.weight": gaussian((4, 32))})
    cuqmv.save(tmp_path / "adapter_model.safetensors", {"a.lora_A.weight": gaussian((2, 32))})
    (tmp_path / "adapter_config.json").write_text("{}")
    for load_model in cuqmv.load, cuqmv.models.load:
        with pytest.raises(cuqmv.CheckpointError, match=r"LoRA adapter \('adapter_config"):
            load_model(tmp_path, device="cpu")
    assert list(cuqmv.load(tmp_path / "model.safetensors", device="cpu")) == ["a.weight"]
    (tmp_path / "model.safetensors").unlink()
    assert list(cuqmv.load(tmp_path, device="cpu")) == ["a.lora_A.weight"]
