"""load(stack_experts=True)"""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import to_numpy
from tests.support import gaussian
from tests.support.checkpoint_files import write

SHAPES = {"gate_proj": (20, 64), "up_proj": (20, 64), "down_proj": (64, 20)}


def one_by_one(experts=11):
    tensors = {"m.gate.weight": gaussian((experts, 64))}
    for expert in range(experts):
        for seed, (role, shape) in enumerate(SHAPES.items(), 3 * expert):
            tensors[f"m.experts.{expert}.{role}.weight"] = gaussian(shape, seed=seed)
            tensors[f"m.experts.{expert}.{role}.bias"] = gaussian(shape[0], seed=seed)
    return tensors


def dense(w):
    return to_numpy(cuqmv.dequantize(w))


def test_experts_stored_one_by_one(library, tmp_path):
    path = write(tmp_path, one_by_one(), {})
    apart = cuqmv.load(path, device=library, format="int4")
    stacked = cuqmv.load(path, device=library, format="int4", fuse=True, stack_experts=True)
    assert stacked.tensors["m.experts.gate_up_proj.weight"].shape == (11, 40, 64)
    (gate_up, gate_up_bias), (down, down_bias) = (
        [stacked[f"m.experts.{role}_proj.{kind}"] for kind in ("weight", "bias")]
        for role in ("gate_up", "down")
    )
    assert len(stacked) == 5
    for role, w, bias in zip(
        SHAPES, [*gate_up.parts, down], [*gate_up_bias, down_bias], strict=True
    ):
        each = [f"m.experts.{expert}.{role}" for expert in range(11)]
        np.testing.assert_array_equal(dense(w), [dense(apart[f"{e}.weight"]) for e in each])
        np.testing.assert_array_equal(to_numpy(bias), [to_numpy(apart[f"{e}.bias"]) for e in each])
    assert "m.experts.0.gate_up_proj.weight" in cuqmv.load(path, format="int4", fuse=True)
    assert set(cuqmv.load(path, stack_experts=True)) == set(apart)


def test_the_experts_of_a_gguf(data):
    path = data / "models" / "qwen3moe.gguf"
    apart, stacked = (cuqmv.load(path, device="cpu", fuse=True, stack_experts=s) for s in (0, 1))
    up = stacked["blk.1.ffn_gate_up_exps.weight"].parts[1]
    np.testing.assert_array_equal(dense(up), dense(apart["blk.1.ffn_up_exps.weight"]))
    assert len(stacked) == len(apart) - 2


@pytest.mark.parametrize(
    ("model", "up"), [("gpt_oss", slice(1, None, 2)), ("mixtral", slice(20, None)), ("other", None)]
)
def test_a_gate_and_an_up_in_one_array(tmp_path, model, up):
    joined, bias = cuqmv.quantize(gaussian((3, 40, 64)), "int4"), gaussian((3, 40))
    tensors = {"experts.gate_up_proj": joined, "experts.gate_up_proj_bias": bias}
    tensors["experts.down_proj"] = cuqmv.quantize(gaussian((3, 64, 20)), "int4")
    cuqmv.save(path := tmp_path / "a.safetensors", tensors, metadata={"model_type": model})
    stacked = cuqmv.load(path, device="cpu", stack_experts=True)
    if not up:
        assert set(stacked) == set(tensors)
        return
    found = stacked["experts.gate_up_proj.weight"].parts[1], stacked["experts.gate_up_proj.bias"][1]
    np.testing.assert_array_equal(dense(found[0]), dense(joined)[:, up])
    np.testing.assert_array_equal(found[1], bias[:, up])


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (None, "expert 2 of 3 is missing"),
        (("int4", (21, 64)), r"they have the shapes \[\(20, 64\), \(21, 64\)\]"),
        (("int5", (20, 64)), "weight 2 has the format int5"),
    ],
)
def test_experts_that_cannot_be_stacked(tmp_path, last, message):
    tensors = {n: cuqmv.quantize(t, "int4") for n, t in one_by_one(3).items() if t.ndim == 2}
    del tensors[name := "m.experts.2.up_proj.weight"]
    if last:
        tensors[name] = cuqmv.quantize(gaussian(last[1]), last[0])
    cuqmv.save(tmp_path / "a.safetensors", tensors)
    stacked = cuqmv.load(tmp_path, device="cpu", stack_experts=True)
    with pytest.raises(cuqmv.CheckpointError, match=f"'m.experts.up_proj.weight'.*{message}"):
        stacked["m.experts.gate_up_proj.weight"]


@pytest.mark.parametrize(
    ("model", "is_transposed", "up"),
    [
        ("gemma4", False, slice(32, None)),
        ("qwen3_vl_moe", True, slice(32, None)),
        ("gpt_oss", True, slice(1, None, 2)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_float_experts_in_one_tensor_are_quantized(library, tmp_path, model, is_transposed, up):
    """The joined matrices are square, so that a wrong way round has the right shape."""
    floats = {"gate_up_proj": gaussian((3, 64, 64)), "down_proj": gaussian((3, 64, 32), seed=1)}
    tensors = {f"m.experts.{n}": t.mT.copy() if is_transposed else t for n, t in floats.items()}
    path = write(tmp_path, tensors, {"model_type": model})
    stacked = cuqmv.load(path, device=library, format="q8_0", stack_experts=True)
    found = stacked["m.experts.gate_up_proj.weight"].parts[1], stacked["m.experts.down_proj.weight"]
    for w, wanted in zip(found, (floats["gate_up_proj"][:, up], floats["down_proj"]), strict=True):
        assert w.format == "q8_0"
        cuqmv.testing.assert_snr(dense(w), wanted, 40)


def test_experts_of_an_unknown_layout_get_a_warning(tmp_path):
    path = write(tmp_path, {"m.experts.w": gaussian((3, 4, 32)), "a.weight": gaussian((4, 32))})
    with pytest.warns(UserWarning, match=r"'m\.experts\.w' stays in float"):
        cuqmv.load(path, device="cpu", format="q8_0")
