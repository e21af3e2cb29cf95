"""safetensors checkpoints as people have them, and the variants that must be refused."""

import json
import shutil

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, to_numpy
from tests.support import BFLOAT16, check, gaussian, multiply
from tests.support import checkpoint_files as files
from tests.support.checkpoint_files import auto_round, awq, compressed, gptq, hqq, mlx, quark, write

VARIANTS = {
    "gptq 8 bits": lambda: gptq(bits=8),
    "gptq_v2 8 bits": lambda: gptq(bits=8, variant="gptq_v2", sym=True),
    "gptq_p 5 bits, act-order": lambda: gptq(bits=5, variant="gptq_p", desc_act=True),
    "gptq_p 4 bits": lambda: gptq(variant="gptq_p"),
    "gptq short last group": lambda: gptq(n=40, k=200, group_size=128),
    "gptq short last group, act-order": lambda: gptq(k=200, group_size=64, desc_act=True),
    "gptq groups of 1024": lambda: gptq(k=1536, group_size=1024, desc_act=True),
    "gptq one long group": lambda: gptq(group_size=1024),
    "gptq zeros that wrap code by code": lambda: gptq(quantizer="auto_gptq:0.7.1"),
    "gptq 8-bit zeros that wrap code by code": lambda: gptq(n=512, bits=8, quantizer="optimum:1"),
    "auto-round": auto_round,
    "auto-round as gptq": lambda: auto_round(packing="auto_round:auto_gptq", bits=8),
    "auto-round as gptqmodel": lambda: auto_round(packing="auto_round:gptqmodel"),
    "auto-round as awq": lambda: auto_round(packing="auto_round:auto_awq"),
    "awq": awq,
    "awq symmetric": lambda: awq(symmetric=True),
    "awq from quark": lambda: quark("reorder", signed=False),
    "awq from quark, in plain order": lambda: quark("order", signed=False),
    "awq in slices": lambda: awq(n=1000, k=1408, group_size=128),
    "compressed-tensors short last group": compressed,
    "compressed-tensors by channel": lambda: compressed(bits=8, group_size=-1, symmetric=True),
    "compressed-tensors act-order": lambda: compressed(bits=6, shuffled=True),
    "mlx 8 bits": lambda: mlx(bits=8),
    "mlx experts": lambda: mlx(rows=(3, 5), bits=5),
    "gptq 2-bit zeros that borrow": lambda: gptq(bits=2),
    "gptq 3 bits, act-order": lambda: gptq(bits=3, desc_act=True),
    "gptq_v2 3 bits": lambda: gptq(bits=3, variant="gptq_v2"),
    "compressed-tensors 2 bits": lambda: compressed(bits=2),
    "compressed-tensors 3 bits": lambda: compressed(bits=3),
    "compressed-tensors nvfp4 with activations": files.compressed_nvfp4,
    "modelopt": files.modelopt,
    "mlx mxfp4 for one layer": files.mlx_mxfp4,
    "gpt-oss": files.gpt_oss,
    "bitsandbytes stored as floats": lambda: files.bitsandbytes(storage=BFLOAT16),
    "bitsandbytes blocks across rows": lambda: files.bitsandbytes(kind="fp4", k=80, nested=4),
    "bitsandbytes short blocks": lambda: files.bitsandbytes(block=32),
    "bitsandbytes long blocks": lambda: files.bitsandbytes(n=3, k=1024, block=2048),
    "hqq": hqq,
    "hqq with groups across rows": lambda: hqq(n=4, k=96, group_size=64),
    "hqq in slices": lambda: hqq(n=1501, k=1024, group_size=64),
}


def assert_weight(w, dense):
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), dense)


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(library, variant, tmp_path):
    tensors, config, dense = VARIANTS[variant]()
    floats = {
        "a.bias": gaussian(dense.shape[-2], BFLOAT16),
        "head.weight": gaussian((3, 5), FLOAT16),
    }
    model = cuqmv.load(write(tmp_path, tensors | floats, config), device=library.name)
    assert set(model) == {"a.weight", *floats}
    assert_weight(model["a.weight"], dense)
    for name, array in floats.items():
        np.testing.assert_array_equal(to_numpy(model[name]), array, strict=True)
    w, dense = (model["a.weight"], dense) if dense.ndim == 2 else (model["a.weight"][1], dense[1])
    x = gaussian((3, dense.shape[1]), FLOAT16)
    check(multiply(x, w), x, dense)


def test_gptq_may_leave_out_what_follows_from_its_settings(tmp_path):
    tensors, config, dense = gptq(sym=True)
    del tensors["a.qzeros"], tensors["a.g_idx"]
    settings = {k: config["quantization_config"][k] for k in ("bits", "group_size", "sym")}
    (write(tmp_path, tensors) / "quantize_config.json").write_text(json.dumps(settings))
    assert_weight(cuqmv.load(tmp_path, device="cpu")["a.weight"], dense)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("tool", [gptq, awq, compressed])
def test_a_config_from_another_editor(tool, encoding, tmp_path):
    tensors, config, dense = tool()
    text = json.dumps(config, indent=2).replace("\n", "\r\n").replace(": 4,", ": 4.0,")
    for word in "gptq", "awq", "gemm", "pack-quantized", "group_size":
        text = text.replace(word, word.upper())
    (write(tmp_path, tensors) / "Config.JSON").write_bytes(text.encode(encoding))
    assert_weight(cuqmv.load(tmp_path, device="cpu")["a.weight"], dense)


def test_shards_behind_links_as_in_a_hugging_face_cache(tmp_path):
    tensors, config, dense = gptq()
    names = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    shard_of = {name: names[i % 2] for i, name in enumerate(tensors)}
    contents = {
        s: files.safetensors({n: tensors[n] for n in tensors if shard_of[n] == s}) for s in names
    }
    contents["config.json"] = json.dumps(config).encode()
    contents["model.safetensors.index.json"] = json.dumps({"weight_map": shard_of}).encode()
    snapshot = tmp_path / "modèle [1] *" / "snapshot"
    snapshot.mkdir(parents=True)
    for number, (name, content) in enumerate(contents.items()):
        (tmp_path / f"blob{number}").write_bytes(content)
        (snapshot / name).symlink_to(f"../../blob{number}")

    for path in snapshot, snapshot / "model.safetensors.index.json":
        model = cuqmv.load(str(path), device="cpu")
        assert model.metadata == config
        assert_weight(model["a.weight"], dense)
    with pytest.raises(cuqmv.CheckpointError, match="lacks its tensor"):
        cuqmv.load(snapshot / names[0])
    (snapshot / "model.safetensors.index.json").unlink()
    assert_weight(cuqmv.load(snapshot, device="cpu")["a.weight"], dense)


def test_a_folder_with_a_gguf(tmp_path, data):
    shutil.copy(data / "checkpoints" / "gguf" / "types.gguf", tmp_path)
    assert "blk.0.attn_q.weight" in cuqmv.load(tmp_path, device="cpu")


def scheme(settings):
    return settings["config_groups"]["group_0"]


# Each changes the settings s or the tensors t of a good checkpoint.
REFUSED = {
    "'marlin', which is not": (gptq, lambda s, t: s.update(checkpoint_format="marlin")),
    "is_marlin_format is True": (gptq, lambda s, t: s.update(is_marlin_format=True)),
    "quant_method is 'aqlm'": (gptq, lambda s, t: s.update(quant_method="aqlm")),
    "quant_method is missing": (gptq, lambda s, t: s.pop("quant_method")),
    "with bits 8 and group_size 32": (gptq, lambda s, t: s.update(bits=8)),
    "group_size 64 it must be": (gptq, lambda s, t: s.update(group_size=64)),
    "group_size 0": (gptq, lambda s, t: s.update(group_size=0)),
    "bits is '4'": (gptq, lambda s, t: s.update(bits="4")),
    "with sym it must be 8": (gptq, lambda s, t: s.update(sym=True)),
    "zero point of 9 when read as checkpoint_format 'gptq'": (
        lambda: gptq(sym=True, variant="gptq_v2"),
        lambda s, t: s.update(checkpoint_format="gptq"),
    ),
    "lacks its tensor 'qzeros'": (gptq, lambda s, t: t.pop("a.qzeros")),
    "fits no whole layer of gptq": (gptq, lambda s, t: t.pop("a.qweight")),
    "lacks its tensor 'g_idx'": (lambda: gptq(desc_act=True), lambda s, t: t.pop("a.g_idx")),
    "desc_act is false": (lambda: gptq(desc_act=True), lambda s, t: s.update(desc_act=False)),
    "no shuffle": (lambda: gptq(desc_act=True), lambda s, t: t["a.g_idx"].put(0, 99)),
    "need checkpoint_format 'gptq_p'": (lambda: gptq(bits=5, variant="gptq_v2"), None),
    "has group_size 48": (lambda: gptq(k=96, group_size=48), None),
    "scales holds nan": (gptq, lambda s, t: t["a.scales"].fill(np.nan)),
    "both quantized and not": (gptq, lambda s, t: t.update({"a.weight": gaussian(2)})),
    "leaves it out": (gptq, lambda s, t: s.update(dynamic={"-:a": {}})),
    "'a\\(' is damaged": (gptq, lambda s, t: s.update(dynamic={"a(": {}})),
    "has a rotation": (gptq, lambda s, t: s.update(rotation="hadamard")),
    "'llm-awq'": (awq, lambda s, t: s.update(backend="llm-awq")),
    "transform_config": (compressed, lambda s, t: s.update(transform_config={"u": {}})),
    "settings leave it out": (mlx, lambda s, t: s.update(a=False)),
    "no whole row with bits 6": (mlx, lambda s, t: s.update(bits=6)),
    "name of 257 characters": (lambda: gptq("a" * 257), None),
    "version is 'gemv'": (awq, lambda s, t: s.update(version="gemv")),
    "version is 'Marlin'": (awq, lambda s, t: s.update(version="Marlin")),
    "zero_point is False": (awq, lambda s, t: s.update(zero_point=False)),
    "may hold signed codes": (lambda: quark("reorder", signed=True), None),
    "pack_method is 'other'": (awq, lambda s, t: s.update(pack_method="other")),
    "packing_format is missing": (auto_round, lambda s, t: s.pop("packing_format")),
    "packing_format is 'fp8'": (auto_round, lambda s, t: s.update(packing_format="fp8")),
    "data_type is 'mx_fp'": (auto_round, lambda s, t: s.update(data_type="mx_fp")),
    "act_bits is below 16": (auto_round, lambda s, t: s.update(act_bits=8)),
    "with version 'gemm'": (awq, lambda s, t: t.update({"a.qweight": t["a.qweight"].T})),
    "'float-quantized'": (compressed, lambda s, t: s.update(format="float-quantized")),
    "input_activations": (compressed, lambda s, t: scheme(s).update(input_activations={})),
    "strategy is 'block'": (compressed, lambda s, t: scheme(s)["weights"].update(strategy="block")),
    "say symmetric": (compressed, lambda s, t: scheme(s)["weights"].update(symmetric=True)),
    "none of the targets": (compressed, lambda s, t: scheme(s).update(targets=["b"])),
    "'ignore' lists 'a'": (compressed, lambda s, t: s.update(ignore=["a"])),
    "weight_shape": (compressed, lambda s, t: t["a.weight_shape"].fill(2**62)),
    "mode is 'nvfp4'": (mlx, lambda s, t: s.update(mode="nvfp4")),
    "it must be U8": (mlx, lambda s, t: s.update(mode="mxfp4")),
    "has 7 bits": (lambda: mlx(bits=7), None),
    "3 bits in 'gptq_p'": (lambda: gptq(bits=3, variant="gptq_p"), None),
    "'a.biases' belongs": (files.mlx_mxfp4, lambda s, t: t.update({"a.biases": gaussian(2)})),
    "quant_algo is 'FP8'": (files.modelopt, lambda s, t: s.update(quant_algo="FP8")),
    "quant_algo is 'W8A16'": (files.modelopt, lambda s, t: s.update(quant_algo="W8A16")),
    "'a.pre_quant_scale' belongs": (
        files.modelopt,
        lambda s, t: t.update({"a.pre_quant_scale": gaussian(304)}),
    ),
    "neither negative nor NaN": (files.modelopt, lambda s, t: t["a.weight_scale"].put(3, -1)),
    "factor is 0": (files.compressed_nvfp4, lambda s, t: t["a.weight_global_scale"].fill(0)),
    "with groups of 32": (
        files.gpt_oss,
        lambda s, t: t.update({"a.weight_scales": t["a.weight_scales"].transpose(0, 2, 1)}),
    ),
    "multiples of 16": (lambda: files.bitsandbytes(n=8, k=72), None),
    "quant_map that is not": (files.bitsandbytes, lambda s, t: t["a.weight.quant_map"].put(1, 0)),
    "absmax holds inf": (files.bitsandbytes, lambda s, t: t["a.weight.absmax"].put(1, np.inf)),
    "has 319 bytes": (files.bitsandbytes, lambda s, t: t.update({"a.weight": t["a.weight"][1:]})),
    "with bits 8": (mlx, lambda s, t: s.update(bits=8)),
    "has axis 0": (lambda: hqq(axis=0), None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_by_name(message, tmp_path):
    tool, change = REFUSED[message]
    tensors, config, _ = tool()
    if change:
        change(next(iter(config.values())), tensors)
    with pytest.raises(cuqmv.CheckpointError, match=message):
        dict(cuqmv.load(write(tmp_path, tensors, config), device="cpu"))


@pytest.mark.parametrize("place", ["compression_config", "text_config.quantization_config"])
def test_settings_elsewhere_in_the_config(place, tmp_path):
    tensors, config, dense = compressed()
    config = config["quantization_config"]
    for key in reversed(place.split(".")):
        config = {key: config}
    assert_weight(cuqmv.load(write(tmp_path, tensors, config), device="cpu")["a.weight"], dense)


def test_the_settings_of_early_modelopt(tmp_path):
    tensors, _, dense = files.modelopt()
    settings = {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (write(tmp_path, tensors, {}) / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_weight(cuqmv.load(tmp_path, device="cpu")["a.weight"], dense)


def test_the_settings_of_early_autoawq(tmp_path):
    tensors, _, dense = awq()
    settings = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    (write(tmp_path, tensors) / "quant_config.json").write_text(json.dumps(settings))
    assert_weight(cuqmv.load(tmp_path, device="cpu")["a.weight"], dense)


@pytest.mark.parametrize("tool", [gptq, awq, compressed, mlx])
def test_packed_tensors_need_their_settings(tool, tmp_path):
    with pytest.raises(cuqmv.CheckpointError, match=r"no config\.json"):
        cuqmv.load(write(tmp_path, tool()[0]))


def test_two_configs_that_disagree(tmp_path):
    tensors, config, _ = gptq()
    other = config["quantization_config"] | {"checkpoint_format": "gptq_v2"}
    (write(tmp_path, tensors, config) / "quantize_config.json").write_text(json.dumps(other))
    with pytest.raises(cuqmv.CheckpointError, match=r"quantize_config\.json says 'gptq_v2'"):
        cuqmv.load(tmp_path)


def test_gptqmodel_may_sign_either_config(tmp_path):
    tensors, config, dense = gptq()
    signed = dict(config["quantization_config"])
    config["quantization_config"]["meta"] = {"quantizer": "optimum:2.0"}
    (write(tmp_path, tensors, config) / "quantize_config.json").write_text(json.dumps(signed))
    assert_weight(cuqmv.load(tmp_path, device="cpu")["a.weight"], dense)


@pytest.mark.parametrize("symmetric", [True, False])
def test_early_compressed_tensors(symmetric, tmp_path):
    tensors, config, dense = compressed(n=4, k=64, symmetric=True)
    zeros = np.int8([[0, 0]] * 4 if symmetric else [[-8, 7], [0, 1], [-1, 3], [2, 2]])
    tensors |= {"a.weight_zero_point": zeros, "a.weight_g_idx": np.full(64, -1, np.int32)}
    scheme(config["quantization_config"])["weights"]["symmetric"] = symmetric
    dense = dense - (zeros * tensors["a.weight_scale"].astype(np.float32)).repeat(32, 1)
    assert_weight(cuqmv.load(write(tmp_path, tensors, config), device="cpu")["a.weight"], dense)


def write_shards(folder, shards, listed, config):
    for name, tensors in shards.items():
        (folder / name).write_bytes(files.safetensors(tensors))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))


@pytest.mark.parametrize("count", [1, 2])
def test_an_index_that_was_copied_from_the_float_model(count, tmp_path):
    (a, config, dense), (b, _, _) = mlx("a"), mlx("b")
    names = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    shards = {"model.safetensors": a | b} if count == 1 else dict(zip(names, (b, a), strict=True))
    write_shards(tmp_path, shards, {"a.weight": "model-00001-of-00009.safetensors"}, config)
    for path in tmp_path, tmp_path / "model.safetensors.index.json":
        assert_weight(cuqmv.load(path, device="cpu")["a.weight"], dense)


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_says_which_tensors_count(overlay, tmp_path):
    (old, _, _), (new, config, dense) = gptq("o", seed=1), gptq("o", seed=2)
    other, _, other_dense = gptq("q")
    shards = {"base.safetensors": old | other | {"o.weight": gaussian((2, 2))}, overlay: new}
    listed = dict.fromkeys(other, "base.safetensors") | dict.fromkeys(new, overlay)
    write_shards(tmp_path, shards, dict(sorted(listed.items(), key=lambda item: item[1])), config)
    model = cuqmv.load(tmp_path, device="cpu")
    assert_weight(model["o.weight"], dense)
    assert_weight(model["q.weight"], other_dense)
