"""Models whose layers differ: in their settings, or in whether cuqmv can read them at all."""

import re
import time
from timeit import timeit

import numpy as np
import pytest

import cuqmv
from tests.support import FLOAT16, gaussian
from tests.support.checkpoint_files import auto_round, compressed, gptq, mlx, write


def load(folder, tensors, config):
    return cuqmv.load(write(folder, tensors, config), device="cpu")


def assert_weight(w, dense):
    np.testing.assert_array_equal(cuqmv.dequantize(w), dense)


def set_apart(tool, config, target, own):
    """Gives the layers that `target` names, or as a pattern matches, the settings of `own`."""
    settings, changes = (next(iter(c.values())) for c in (config, own))
    if tool is compressed:
        group = changes["config_groups"]["group_0"] | {"targets": [f"re:{target}"]}
        settings["config_groups"][f"group_{len(settings['config_groups'])}"] = group
        return
    changes = {key: changes[key] for key in ("bits", "group_size")}
    if tool is gptq:
        settings.setdefault("dynamic", {"-:head": {}})[f"+:{target}"] = changes
    elif tool is auto_round:
        settings.setdefault("extra_config", {"head": {"bits": 16}})[target] = changes
    else:
        settings[target] = changes


@pytest.mark.parametrize("tool", [gptq, auto_round, compressed, mlx])
def test_settings_that_differ_by_layer(tool, tmp_path):
    first, config, dense = tool("layers.0.up")
    second, own, other_dense = tool("layers.1.up", bits=8, group_size=16)
    set_apart(tool, config, "layers.1.up" if tool is mlx else r".*\.(1|2)\.up$", own)
    model = load(tmp_path, first | second, config)
    assert_weight(model["layers.0.up.weight"], dense)
    assert_weight(model["layers.1.up.weight"], other_dense)


@pytest.mark.parametrize("tool", [gptq, auto_round, compressed])
@pytest.mark.parametrize("stored", ["language_model.model.layers.0.up", "model.layers.0.up"])
def test_targets_that_name_modules_as_they_are_in_memory(tool, stored, tmp_path):
    (first, config, dense), (second, own, other) = tool("visual.up"), tool(stored, bits=8)
    set_apart(tool, config, r"model\.language_model\.layers\..*up$", own)
    model = load(tmp_path, first | second, config)
    assert_weight(model["visual.up.weight"], dense)
    assert_weight(model[f"{stored}.weight"], other)


def test_a_name_that_is_also_the_start_of_another(tmp_path):
    (first, own, _), (second, _, dense) = gptq("a.1", bits=8), gptq("a.10", bits=8)
    config = gptq()[1]
    set_apart(gptq, config, r"a\.1", own)
    assert_weight(load(tmp_path, first | second, config)["a.10.weight"], dense)


@pytest.mark.parametrize(
    ("own", "bits", "group_size"),
    [({"bits": 8}, 8, 64), ({"group_size": 128}, 4, 128), ({"bits": 8}, 8, 32), (True, 6, 32)],
)
def test_what_an_mlx_layer_leaves_out(own, bits, group_size, tmp_path):
    tensors, _, dense = mlx(bits=bits, group_size=group_size)
    config = {"quantization": {"bits": 6, "group_size": 32, "a": own}}
    assert_weight(load(tmp_path, tensors, config)["a.weight"], dense)


SPELLINGS = {"name": str, "escaped": lambda name: f".*{re.escape(name)}$"}
SPELLINGS["choice"] = lambda name: re.escape(name).replace("up", "(up|gate)")


@pytest.mark.parametrize(
    ("tool", "spelling"),
    [(mlx, "name"), (auto_round, "name"), (compressed, "escaped"), *((gptq, s) for s in SPELLINGS)],
)
def test_a_rule_for_each_layer_takes_linear_time(tool, spelling, tmp_path):
    def seconds(count):
        (one, own, _), tensors, config = tool("a", bits=8), {}, tool()[1]
        for name in (f"model.layers.{i // 50}.experts.{i % 50}.up" for i in range(count)):
            tensors |= {name + key[1:]: tensor for key, tensor in one.items()}
            set_apart(tool, config, SPELLINGS[spelling](name), own)
        write(tmp_path, tensors, config)
        assert cuqmv.load(tmp_path, device="cpu")[f"{name}.weight"].format == "int8"
        # timeit stops the garbage collector, whose time depends on what other tests have left.
        return timeit(lambda: cuqmv.load(tmp_path, device="cpu"), timer=time.thread_time, number=1)

    assert seconds(4000) < 64 * seconds(250)  # 16 if linear, 256 if quadratic.


def with_pattern(pattern, folder):
    tensors, config, _ = gptq("model.layers.12.mlp.experts.7.up_proj", bits=8)
    config["quantization_config"] |= {"bits": 4, "dynamic": {pattern: {"bits": 8}}}
    return load(folder, tensors, config)


@pytest.mark.parametrize(
    "pattern",
    [
        r".*\.layers\.\d+\.mlp\.experts\.\d+\.(?:gate|up|down)_proj.*",
        rf".*?\.({'|'.join(map(str, range(80)))})\..*(gate|up)_proj.*",
        "|".join(f".*layers.{i}.*up.*" for i in range(20)),
        r"(?i)(.*q.*|.*k.*|.*UP.*)[*+(]?",
        r"(\w+\.)+up_proj",
        r".*layers.*mlp.*experts.*up.*proj.*",
        r"model.layers.1.*",
    ],
)
def test_patterns_as_people_write_them(pattern, tmp_path):
    assert [w.format for w in with_pattern(pattern, tmp_path).values()] == ["int8"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [(r"(.|.|\w)+\d\d", "too long to match"), ("((a{999}){999}){999}", "too many repeats")],
)
def test_patterns_that_would_take_for_ever(pattern, message, tmp_path):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        with_pattern(pattern, tmp_path)


def int8_layer(config):
    group = {"targets": ["b"], "format": "int-quantized", "input_activations": {"num_bits": 8}}
    config["quantization_config"]["config_groups"]["group_1"] = group
    weight = np.ones((4, 8), np.int8)
    return {"b.weight": weight, "b.weight_scale": np.ones((4, 1), FLOAT16)}


def seven_bit_layer(config):
    tensors, own, _ = mlx("b", bits=7)
    config["quantization"]["b"] = own["quantization"]
    return tensors


def nvfp4_layer(config):
    config["quantization"]["b"] = {"mode": "nvfp4", "bits": 4, "group_size": 32}
    return {"b.weight": np.ones((4, 4), np.uint32), "b.scales": np.ones((4, 1), np.uint8)}


def incomplete_layer(config):
    return {name: t for name, t in gptq("b")[0].items() if name != "b.scales"}


ODD_LAYERS = {
    "fits no whole layer": (compressed, int8_layer),
    "has 7 bits": (mlx, seven_bit_layer),
    "mode is 'nvfp4'": (mlx, nvfp4_layer),
    "lacks its tensor 'scales'": (gptq, incomplete_layer),
    "is 'I8' and belongs": (gptq, lambda _: {"b.weight": np.ones((4, 8), np.int8)}),
}


@pytest.mark.parametrize("message", ODD_LAYERS)
def test_one_unsupported_layer_leaves_the_others(message, tmp_path):
    tool, odd_layer = ODD_LAYERS[message]
    tensors, config, dense = tool("a")
    model = load(tmp_path, tensors | odd_layer(config) | {"b.bias": gaussian(4)}, config)
    assert list(model) == ["a.weight", "b.bias", "b.weight"]
    assert_weight(model["a.weight"], dense)
    with pytest.raises(cuqmv.CheckpointError, match=message):
        model["b.weight"]


def test_floats_open_though_no_layer_is_supported(tmp_path):
    tensors, config, _ = mlx(bits=7)
    assert load(tmp_path, tensors | {"norm": gaussian(4)}, config)["norm"].shape == (4,)


@pytest.mark.parametrize(
    "names",
    [
        ["weight", "SCB"],
        ["weight", "weight.quant_map"],
        ["weight._data", "weight._scale"],
        ["down_blocks", "down_scales"],
        ["q_weight"],
    ],
    ids=str,
)
def test_packed_tensors_of_other_tools_are_not_handed_out(names, tmp_path):
    tensors = {f"b.{name}": np.ones((4, 8), np.uint8) for name in names}
    with pytest.raises(cuqmv.CheckpointError, match="belongs to a quantized layer"):
        load(tmp_path, tensors, None)


def test_ordinary_integers_are_handed_out(tmp_path):
    tensors, config, _ = gptq()
    integers = {"embeddings.position_ids": np.arange(8)[None], "attn.bias": np.eye(4, dtype="u1")}
    model = load(tmp_path, tensors | integers, config)
    for name, array in integers.items():
        np.testing.assert_array_equal(model[name], array, strict=True)
