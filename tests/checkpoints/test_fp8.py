"""FP8 checkpoints. The folders in fp8/ come from their tools, as fp8/make.py says."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, float8_e5m2, float8_e8m0fnu

import cuqmv
import cuqmv.models
from cuqmv._arrays import FLOAT32, to_numpy
from tests.support import BFLOAT16, gaussian, gguf_files, models
from tests.support.checkpoint_files import modelopt, write

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("fp8/*/config.json"))
F8_E4M3 = 43


def layer(shape, grid, block, scales=FLOAT32):
    """Codes, scales of shape `grid`, and the dense weight."""
    codes = gaussian(shape, scale=30).astype(float8_e4m3fn)
    values = (2.0 ** np.random.default_rng(1).uniform(-12, -4, grid)).astype(scales)
    by_block = values.astype(FLOAT32).reshape((1,) * (len(shape) - len(grid)) + grid)
    rows, columns = (np.arange(n) // size for n, size in zip(shape[-2:], block, strict=True))
    return codes, values, codes.astype(FLOAT32) * by_block[..., rows, :][..., columns]


def load(folder, tensors, device="cpu", model_type="qwen3_moe", **settings):
    config = {"model_type": model_type, "quantization_config": {"quant_method": "fp8"} | settings}
    return cuqmv.load(write(folder, tensors, config), device=device, stack_experts=True)


def assert_equal(w, dense):
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense, strict=True)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_each_tool_gets_its_own_result(library, folder):
    model = cuqmv.load(folder, device=library)
    (w,) = model.values()  # The scales of activations and of the cache are left out.
    assert w.format == ("mxfp8" if folder.name.endswith("mx") else "fp8")
    dense = to_numpy(cuqmv.dequantize(w)) + np.float32(0)
    assert hashlib.sha256(dense.tobytes()).hexdigest() == model.metadata["digest"]


@pytest.mark.parametrize(
    ("block", "scale_fmt"), [((128, 128), "float"), ((32, 32), "ue8m0"), ((1, 32), "ue8m0")]
)
def test_transformers_gets_its_own_result(block, scale_fmt, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from safetensors.torch import save_file
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = transformers.FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    tool = FineGrainedFP8HfQuantizer(settings)
    dense = {"a.weight": gaussian((128, 384)), "experts.down_proj": gaussian((2, 256, 128))}
    tensors = Fp8Quantize(tool).convert({n: torch.from_numpy(t) ** 5 for n, t in dense.items()})
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings.to_dict()}))
    model = cuqmv.load(tmp_path, device="cpu")
    assert list(model) == list(dense)
    for name, w in model.items():
        pair = tensors[name], tensors[f"{name}_scale_inv"]
        assert_equal(w, Fp8Dequantize(tool)._dequantize_one(*pair, torch.float32).numpy())


@pytest.mark.parametrize(
    ("name", "grid", "block", "scales"),
    [
        ("weight_scale_inv", (2, 3), (128, 128), BFLOAT16),
        ("scale", (2, 3), (128, 128), float8_e8m0fnu),
        ("weight_scale_inv", (1, 2), (256, 256), FLOAT32),
        ("weight_scale_inv", (130, 10), (1, 32), float8_e8m0fnu),
        ("weight_scale", (), (999, 999), FLOAT32),
    ],
    ids=str,
)
def test_ragged_blocks_beside_other_tensors(library, name, grid, block, scales, tmp_path):
    codes, values, dense = layer((130, 300), grid, block, scales)
    floats = {"a.bias": gaussian(130), "attn.q_scale": gaussian(8), "head.weight": gaussian((2, 3))}
    unused = {"a.activation_scale": np.float32(1), "attn.k_scale": np.float32(1)}
    tensors = {"a.weight": codes, f"a.{name}": values} | floats | unused
    model = load(tmp_path, tensors, library, weight_block_size=block if grid else None)
    assert set(model) == {"a.weight", *floats}
    assert_equal(model["a.weight"], dense)
    cuqmv.save(tmp_path / "saved", model)
    assert_equal(cuqmv.load(tmp_path / "saved", device="cpu")["a.weight"], dense)


@pytest.mark.parametrize("way", ["blocks", "transposed", "by tensor"])
def test_stacked_experts(library, way, tmp_path):
    """By tensor, gate and up have a scale each, which must not be taken for blocks of columns."""
    shapes = {"gate_up_proj": (3, 96, 200), "down_proj": (3, 200, 48)}
    grids = {"gate_up_proj": ((3, 1, 2), (128, 128)), "down_proj": ((3, 2, 1), (128, 128))}
    if way == "by tensor":
        grids = {"gate_up_proj": ((3, 2, 1), (48, 200)), "down_proj": ((3, 1, 1), (200, 48))}
    tensors, dense = {}, {}
    for name, shape in shapes.items():
        *own, dense[name] = layer(shape, *grids[name])
        own = [array.swapaxes(1, 2) for array in own] if way == "transposed" else own
        tensors |= {f"experts.{name}": own[0], f"experts.{name}_scale_inv": own[1]}
        tensors[f"experts.{name}_activation_scale"] = gaussian(3)
    down, gate_up = (w for _, w in sorted(load(tmp_path, tensors, library).items()))
    assert_equal(down, dense["down_proj"])
    for part, half in zip(gate_up.parts, np.split(dense["gate_up_proj"], 2, 1), strict=True):
        assert_equal(part, half)


def test_modelopt_of_mixed_precision(tmp_path):
    tensors, _, dense = modelopt("a")
    codes, scales, fp8_dense = layer((5, 64), (5, 1), (1, 64))
    tensors |= {"b.weight": codes, "b.weight_scale": scales.ravel()}
    layers = {"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
    for listed in layers, {}:
        settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
        model = load(tmp_path, tensors, quant_method="modelopt", **settings)
        assert_equal(model["a.weight"], dense)
        assert_equal(model["b.weight"], fp8_dense)


def test_modelopt_by_channel_gives_each_expert_of_a_stack_one_scale(tmp_path):
    codes, scales, dense = layer((3, 5, 64), (3, 1, 1), (5, 64))
    tensors = {"experts.down_proj": codes, "experts.down_proj_weight_scale": scales.ravel()}
    settings = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    assert_equal(load(tmp_path, tensors, **settings)["experts.down_proj"], dense)


def with_nan(codes):
    codes = codes.copy()
    codes.view(np.uint8)[3, 70] = 0xFF
    return codes


CODES, SCALES, _ = layer((4, 256), (1, 2), (128, 128))
REFUSED = {
    "row 3 holds E4M3's NaN in column 70": {"a.weight": with_nan(CODES)},
    "'F8_E5M2'; of the 8-bit floats": {"a.weight": CODES.astype(FLOAT32).astype(float8_e5m2)},
    "E8M0's NaN": {"a.weight_scale_inv": np.uint8([[127, 255]])},
    r"blocks of 4 x 128 it must be \(1, 2\)": {"a.weight_scale_inv": SCALES.T},
    "no zero point": {"a.weight_zero_point": np.ones((1, 2), float8_e4m3fn)},
    "has no use for it": {"a.pre_quant_scale": gaussian(256)},
    "is 'BF16' of shape": {"a.weight": CODES.astype(BFLOAT16)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_their_cause(library, message, tmp_path):
    tensors = {"a.weight": CODES, "a.weight_scale_inv": SCALES} | REFUSED[message]
    with pytest.raises(cuqmv.CheckpointError, match=message):
        load(tmp_path, tensors, library)["a.weight"]


@pytest.mark.parametrize(
    ("block", "message"), [([128, 0], "two positive integers"), ([128, 200], "200 columns")]
)
def test_blocks_that_cannot_be_read(block, message, tmp_path):
    tensors = {"a.weight": CODES, "a.weight_scale_inv": SCALES}
    with pytest.raises(cuqmv.CheckpointError, match=message):
        load(tmp_path, tensors, weight_block_size=block)["a.weight"]


def load_gguf(folder, tensors, device="cpu"):
    (folder / "model.gguf").write_bytes(gguf_files.gguf(tensors))
    return cuqmv.load(folder / "model.gguf", device=device)


def test_gguf_takes_in_its_factors_and_gives_them_back(library, tmp_path):
    codes, factors, dense = layer((3, 5, 70), (3, 1, 1), (5, 70))
    tensors = [
        ("a.weight", codes.shape, F8_E4M3, codes.tobytes()),
        ("a.scale", (3,), gguf_files.F32, factors.tobytes()),
        ("a.input_scale", (3,), gguf_files.F32, factors.tobytes()),
        ("blk.0.attn_k.k_scale", (1,), gguf_files.F32, bytes(4)),
        ("bare.weight", (5, 70), F8_E4M3, codes[1].tobytes()),
    ]
    model = load_gguf(tmp_path, tensors, library)
    pytest.importorskip("gguf")
    cuqmv.save(tmp_path / "again.gguf", model)
    for each in model, cuqmv.load(tmp_path / "again.gguf", device="cpu"):
        assert list(each) == ["a.weight", "bare.weight"]
        assert_equal(each["a.weight"], dense)
        assert_equal(each["bare.weight"], codes[1].astype(FLOAT32))
    in_blocks = load(tmp_path / "blocks", {"a.weight": CODES, "a.weight_scale_inv": SCALES})
    with pytest.raises(ValueError, match="vary within a matrix"):
        cuqmv.save(tmp_path / "again.gguf", in_blocks)


@pytest.mark.parametrize(
    ("data", "message"),
    [(with_nan(CODES).tobytes(), "E4M3's NaN"), (bytes(1024 // 16 * 17), "a fork of llama.cpp")],
    ids=["NaN", "blocks with scales"],
)
def test_gguf_refusals(data, message, tmp_path):
    tensors = [("a", CODES.shape, F8_E4M3, data), ("b", (1,), gguf_files.F32, bytes(4))]
    with pytest.raises(cuqmv.CheckpointError, match=message):
        load_gguf(tmp_path, tensors)["a"]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_whole_models(name, tmp_path):
    extra = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
    config = models.CONFIG | {"model_type": name} | (extra if "moe" in name else {})
    tensors = models.random_tensors(config)
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        grid = tuple(-(-size // 128) for size in tensors[key].shape)
        tensors[key] = (tensors[key].astype(FLOAT32) * 256).astype(float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = (1 + gaussian(grid, scale=0.2)) / 256
    write(tmp_path, tensors, config | {"quantization_config": {"quant_method": "fp8"}})
    expected = models.reference_logits(tmp_path)
    models.check_logits(cuqmv.models.load(tmp_path, device="cpu"), expected)

    torch = pytest.importorskip("torch")
    model = pytest.importorskip("cuqmv.transformers").from_pretrained(
        tmp_path, device="cpu", dtype=torch.float32
    )
    assert model.model.layers[0].self_attn.o_proj.weight.format == "fp8"
    assert (
        models.worst_db(model(torch.tensor([models.IDS])).logits[0].detach().numpy(), expected) > 80
    )
