"""GGUFs from `save` and `cuqmv quantize`, as the gguf package reads them."""

import numpy as np
import pytest

import cuqmv
from cuqmv._checkpoints import quantizing
from cuqmv._checkpoints.containers import gguf_header
from cuqmv._cli import main
from cuqmv._formats.format import GGML_FORMATS, nvfp4
from tests.support import BFLOAT16, gaussian, random_weight

gguf = pytest.importorskip("gguf")


def write_source(path, tensors, add_keys=lambda writer: None):
    """A tensor is an array, or blocks with their type."""
    writer = gguf.GGUFWriter(path, "llama")
    add_keys(writer)
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_keys_of_every_type(writer):
    writer.add_custom_alignment(64)
    for kind in gguf.GGUFValueType:
        value = {"STRING": b"\xff\xc3\xa9", "BOOL": True, "FLOAT64": 0.1}.get(kind.name, 3)
        if kind != gguf.GGUFValueType.ARRAY:
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}s", [value] * 2, gguf.GGUFValueType.ARRAY, kind)


@pytest.mark.parametrize("format", [*GGML_FORMATS, "mxfp4", "nvfp4", "tq2_0"])
def test_a_file_comes_back_byte_for_byte(library, format, tmp_path):
    type = gguf.GGMLQuantizationType[format.upper()]
    size = gguf.GGML_QUANT_SIZES[type][1]
    blocks = np.random.default_rng(0).integers(0, 256, (2, 19, 3 * size), np.uint8)
    blocks[blocks == 0x7F] = 0x7F * (format != "nvfp4")  # Its NaN would come back as 0.
    tensors = {"experts": (blocks, type), "matrix": (blocks[1], type), "norm": gaussian(5)}
    source = write_source(tmp_path / "in.gguf", tensors, add_keys_of_every_type)
    model = cuqmv.load(source, device=library)
    for mapping, metadata in (model, None), (dict(model), model.metadata):
        cuqmv.save(tmp_path / "out.GGUF", mapping, metadata=metadata)
        assert (tmp_path / "out.GGUF").read_bytes() == source.read_bytes()


def test_new_weights_arrays_and_keys(tmp_path):
    dense = gaussian((6, 256))
    weights = {f: cuqmv.quantize(dense, f) for f in (*GGML_FORMATS, "float16", "bfloat16")}
    arrays = {"flipped": dense.T, "brain": dense.astype(BFLOAT16), "ids": np.int8([-1, 2])}
    keys = {"count": 2, "less": -2, "eps": 1e-5, "types": [1, 3], "scores": [0, 0.5], "on": False}
    cuqmv.save(tmp_path / "m.gguf", weights | arrays, metadata=keys | {"split.count": 3})
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    assert [tensor.name for tensor in reader.tensors] == [*weights, *arrays]
    for tensor in reader.tensors:
        found = (
            tensor.data
            if tensor.name == "ids"
            else gguf.dequantize(tensor.data, tensor.tensor_type)
        )
        np.testing.assert_array_equal(
            found, np.asarray((weights | arrays)[tensor.name], np.float32)
        )
    types = [field.types[-1].name for key, field in reader.fields.items() if key[:5] != "GGUF."]
    assert types == ["UINT32", "INT32", "FLOAT32", "INT32", "FLOAT32", "BOOL"]


W = cuqmv.quantize(gaussian((2, 32)), "q8_0")
REFUSED = {
    "'a' is in int8, but a GGUF holds weights": (
        {"a": cuqmv.quantize(gaussian((2, 32)), "int8")},
        {},
    ),
    "'a' is in uint8, but a GGUF holds arrays": ({"a": np.uint8([1])}, {}),
    "K = 48; in a GGUF, nvfp4 needs": ({"a": random_weight(nvfp4(0), (2, 48))}, {}),
    "divided by a factor": ({"a": random_weight(nvfp4(-1), (2, 64))}, {}),
    "needs the name 'a.scale'": (
        {"a.weight": random_weight(nvfp4(1), (2, 64)), "a.scale": gaussian(1)},
        {},
    ),
    "not fused": ({"a": cuqmv.fuse(W, W)}, {}),
    "63 bytes": ({"é" * 32: W}, {}),
    "up to 4 axes": ({"a": gaussian((1,) * 5)}, {}),
    "'rope' is {": ({"a": W}, {"rope": {"theta": 1}}),
    "'mixed' is": ({"a": W}, {"mixed": [1, "one"]}),
    "'huge' is": ({"a": W}, {"huge": 1 << 64}),
    "general.alignment is 24": ({"a": W}, {"general.alignment": 24}),
    "load would refuse it: the header claims 65537 ": ({"a": W}, {"long": [0] * 65536}),
    "load would refuse it: tensor 'a' has shape": ({"a": W}, {"comfy.gguf.orig_shape.a": [3]}),
    "'a.input_scale' would be taken for a part": (
        {"a.weight": random_weight(nvfp4(0), (2, 64)), "a.input_scale": gaussian(1)},
        {},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_a_gguf_cannot_hold(tmp_path, message, monkeypatch):
    monkeypatch.setattr(gguf_header, "MAX_VALUES", 65536)
    (path := tmp_path / "m.gguf").write_text("old")
    mapping, metadata = REFUSED[message]
    with pytest.raises((TypeError, ValueError), match=message):
        cuqmv.save(path, mapping, metadata=metadata)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_it_is_refused_before_any_work(tmp_path, monkeypatch, capsys):
    source = write_source(
        tmp_path / "i.gguf", {"a.weight": gaussian((4, 32)), "z" * 64: gaussian(4)}
    )
    monkeypatch.setattr(quantizing, "quantize", lambda *_: pytest.fail("it has begun"))
    assert main(["quantize", str(source), str(tmp_path / "m.gguf"), "--format", "q4_0"]) == 1
    assert "63 bytes" in capsys.readouterr().err


@pytest.mark.parametrize("tied", [False, True])
def test_the_command_writes_a_mix(tmp_path, tied):
    names = ["token_embd", *([] if tied else ["output"])]
    names += [f"blk.{i}.{own}" for i in range(16) for own in ("attn_q", "attn_v", "ffn_down")]
    tensors = {f"{name}.weight": gaussian((2, 256)) for name in names}
    tensors |= {"blk.0.ffn_up.weight": gaussian((2, 64)), "blk.1.ffn_up.weight": gaussian((2, 40))}
    source = write_source(tmp_path / "in.gguf", tensors, lambda w: w.add_uint64("llama.big", 7))
    target = tmp_path / "out.gguf"
    assert main(["quantize", str(source), str(target), "--format=Q4_K_M", "--device=cpu"]) == 0

    reader = gguf.GGUFReader(target)
    finer = {
        f"blk.{i}.{own}" for i in (0, 1, 4, 7, 10, 13, 14, 15) for own in ("attn_v", "ffn_down")
    }
    finer.add("token_embd" if tied else "output")
    expected = ["Q6_K" if name in finer else "Q4_K" for name in names]
    assert [tensor.tensor_type.name for tensor in reader.tensors] == [*expected, "Q5_0", "F32"]
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    assert reader.fields["llama.big"].types == [gguf.GGUFValueType.UINT64]


def test_a_mix_of_eight_experts_spends_more_on_attention(tmp_path):
    """As llama-quantize does."""
    names = [f"blk.0.attn_{own}.weight" for own in ("q", "k", "v", "output")]
    tensors = dict.fromkeys(names, gaussian((2, 256)))
    for count, expected in (8, "q4_k q8_0 q8_0 q5_k"), (4, "q4_k q4_k q6_k q4_k"):
        cuqmv.save(
            tmp_path / "m.gguf",
            tensors,
            metadata={"general.architecture": "llama", "llama.expert_count": count},
        )
        model = cuqmv.load(tmp_path / "m.gguf", device="cpu", format="q4_k_m")
        assert [tensor.format for tensor in model.tensors.values()] == expected.split()
    with pytest.raises(ValueError, match=r"format is 'q4_k_l'.* q4_k_m, q5_k_m"):
        cuqmv.load(tmp_path / "m.gguf", device="cpu", format="q4_k_l")


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([i for i in range(12) if i % 6 != 5], "6446446466"),
        (range(80), "6" * 10 + "556" * 20 + "6" * 10),
    ],
    ids=["Gemma 4", "70B"],
)
def test_a_mix_counts_the_layers_that_have_a_v(tmp_path, layers, expected):
    tensors = {f"blk.{i}.attn_v.weight": gaussian((2, 256)) for i in layers}
    cuqmv.save(tmp_path / "m.gguf", tensors, metadata={"general.architecture": "llama"})
    model = cuqmv.load(tmp_path / "m.gguf", device="cpu", format="q4_k_m")
    assert "".join(model.tensors[name].format[1] for name in tensors) == expected


@pytest.mark.parametrize(("format", "stand_in"), [("iq4_xs", "IQ4_NL"), ("q2_k", "Q4_0")])
def test_rows_that_fill_no_block(tmp_path, format, stand_in):
    tensors = {f"{k}.weight": gaussian((2, k)) for k in (256, 64, 40)}
    source, target = write_source(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert main(["quantize", str(source), str(target), "--format", format, "--device=cpu"]) == 0
    types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(target).tensors]
    assert types == [format.upper(), stand_in, "F32"]


def test_what_llama_cpp_needs_in_float_stays_so(tmp_path):
    kept = "token_types position_embd v.position_embd per_layer_model_proj blk.0.laurel_l"
    kept += " blk.0.altup_correct_coef v.blk.0.rel_pos_h blk.0.indexer.k_proj mm.patch_merger"
    names = [f"{name}.weight" for name in (*kept.split(), "token_embd", "blk.0.attn_q")]
    tensors = dict.fromkeys(["table", *names], gaussian((2, 32)))
    source, target = write_source(tmp_path / "in.gguf", tensors), tmp_path / "out.gguf"
    assert main(["quantize", str(source), str(target), "--format=q8_0", "--device=cpu"]) == 0
    types = [tensor.tensor_type.name for tensor in gguf.GGUFReader(target).tensors]
    assert types == ["F32"] * 10 + ["Q8_0"] * 2


def test_a_float_key_stays_a_float(tmp_path):
    source = write_source(tmp_path / "in.gguf", {"a": gaussian(2)}, add_keys_of_every_type)
    model = cuqmv.load(source, device="cpu")
    changes = {"FLOAT32": 5, "FLOAT64s": [1, 2], "UINT8": 0.5, "llama.rope.freq_base": 500_000}
    cuqmv.save(tmp_path / "out.gguf", model, metadata=model.metadata | changes)
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert {key: fields[key].contents() for key in changes} == changes
    types = [fields[key].types[-1].name for key in changes]
    assert types == ["FLOAT32", "FLOAT64", "FLOAT32", "FLOAT32"]
