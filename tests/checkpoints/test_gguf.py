"""GGUF files: good ones, split ones and damaged ones."""

import os
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import to_numpy
from cuqmv._cli import main
from cuqmv._formats.format import GGUF_FORMATS
from tests.support import check, gaussian, multiply
from tests.support import gguf_files as files
from tests.support.gguf_files import gguf, number, q8_0, string, words, write_split

TENSOR, DENSE = q8_0("w")
GOOD = gguf([TENSOR, ("b", (2,), files.F32, bytes(8))], [("tokens", words("a", "b"))])


def load_bytes(folder, content, device="cpu"):
    (folder / "model.gguf").write_bytes(content)
    return cuqmv.load(folder / "model.gguf", device=device)


TOP_BYTES = dict.fromkeys(["q4_1", "q5_1", "q4_k", "q5_k"], (1, 3)) | {
    "q2_k": (-1, -3),
    "nvfp4": (),
}
TOP_BYTES |= dict.fromkeys(["q6_k", "q3_k", "iq1_m", "tq1_0", "tq2_0"], (-1,))


@pytest.mark.parametrize(
    ("type", "values", "codes", "levels"),
    [(41, 128, 0b11000101, [1, -1, 1, -1, -1, -1, 1, 1]), (42, 64, 0b10110001, [0, -1, 2, 1])],
    ids=["Q1_0", "Q2_0"],
)
def test_types_that_the_gguf_package_cannot_decode(library, tmp_path, type, values, codes, levels):
    """A block is a float16 scale and 16 bytes, whose lowest bits come first. Here one is set."""
    blocks = b"".join(np.float16(s).tobytes() + bytes([0, codes, *[0] * 14]) for s in (0.5, -3))
    model = load_bytes(tmp_path, gguf([("w", (1, 2 * values), type, blocks)]), library)
    block = np.full(values, -1.0)
    block[len(levels) : 2 * len(levels)] = levels
    np.testing.assert_array_equal(
        to_numpy(cuqmv.dequantize(model["w"]))[0], [*block / 2, *block * -3]
    )
    if type == 42:
        pytest.importorskip("gguf")
        cuqmv.save(tmp_path / "again.gguf", model)
        assert blocks in (tmp_path / "again.gguf").read_bytes()


@pytest.mark.parametrize("format", [name for name in GGUF_FORMATS if name not in ("q1_0", "q2_0")])
def test_random_blocks_match_the_gguf_package(device, tmp_path, format):
    oracle = pytest.importorskip("gguf")
    type = oracle.GGMLQuantizationType[format.upper()]
    block, size = oracle.GGML_QUANT_SIZES[type]
    raw = np.random.default_rng(0).integers(0, 256, (19, 3, size), np.uint8)
    # Keeps the float16 fields finite; they may still be negative or subnormal.
    for top_byte in TOP_BYTES.get(format, [1]):
        raw[..., top_byte] &= 0xBF
    if format == "mxfp4":
        raw[..., 0] = raw[..., 0] % 16 + 120
    writer = oracle.GGUFWriter(tmp_path / "é x.gguf", "llama")
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("w", raw.reshape(19, -1), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    checkpoint = cuqmv.load(str(tmp_path / "é x.gguf"), device=device)
    assert checkpoint.metadata == {"general.architecture": "llama", "nested": [[1, 2], [3]]}
    dense = oracle.dequantize(raw.reshape(19, -1), type)
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(checkpoint["w"])), dense)
    x = gaussian((1, 3 * block))
    check(multiply(x, checkpoint["w"]), x, dense)


@pytest.mark.parametrize("format", ["MXFP4", "NVFP4"])
@np.errstate(over="ignore")
def test_every_scale_of_fp4(device, tmp_path, format):
    """MXFP4's reach from subnormal ones to 2**127, and NVFP4's NaN counts as 0."""
    oracle = pytest.importorskip("gguf")
    type = oracle.GGMLQuantizationType[format]
    block, size = oracle.GGML_QUANT_SIZES[type]
    raw = np.random.default_rng(0).integers(0, 256, (256, size), np.uint8)
    raw[:, 0] = np.arange(256)
    w = load_bytes(tmp_path, gguf([("w", (256, block), type, raw.tobytes())]), device)["w"]
    np.testing.assert_array_equal(to_numpy(cuqmv.dequantize(w)), oracle.dequantize(raw, type))


def nvfp4_file(factors):
    codes = np.random.default_rng(0).integers(0, 0x7F, (2 * 3, 36), np.uint8)
    tensors = [("a.weight", (2, 3, 64), files.NVFP4, codes.tobytes())]
    if factors is not None:
        tensors.append(("a.scale", factors.shape, files.F32, factors.tobytes()))
        tensors.append(("a.input_scale", (1,), files.F32, bytes(4)))
    return gguf(tensors)


@pytest.mark.parametrize("factors", [[0.3], [0.3, 7e-5]], ids=["one", "each"])
def test_the_factor_of_nvfp4_joins_its_weight(library, tmp_path, factors):
    bare = cuqmv.dequantize(load_bytes(tmp_path, nvfp4_file(None))["a.weight"])
    model = load_bytes(tmp_path, nvfp4_file(np.float32(factors)), library)
    assert list(model) == ["a.weight"]
    dense = to_numpy(cuqmv.dequantize(model["a.weight"]))
    np.testing.assert_allclose(dense, bare * np.array(factors)[:, None, None], rtol=2e-7)

    pytest.importorskip("gguf")
    cuqmv.save(tmp_path / "again.gguf", model)
    again = cuqmv.load(tmp_path / "again.gguf", device="cpu")["a.weight"]
    np.testing.assert_array_equal(cuqmv.dequantize(again), dense)


@pytest.mark.parametrize(
    ("factors", "message"), [([1, 2, 3], "a factor for each matrix"), ([np.nan], "factor is nan")]
)
def test_a_factor_that_does_not_fit(tmp_path, factors, message):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        load_bytes(tmp_path, nvfp4_file(np.float32(factors)))["a.weight"]


def test_inspect_gives_the_size_of_a_widened_type(tmp_path, capsys):
    pytest.importorskip("gguf")
    model = load_bytes(tmp_path, gguf([("w", (1, 256), 16, bytes(66))]))
    assert (model["w"].format, model["w"].bits_per_weight) == ("iq2_xxs", 3.25)
    assert main(["inspect", str(tmp_path / "model.gguf")]) == 0
    assert "3.25 (file: 2.0625)" in capsys.readouterr().out
    with pytest.raises(ValueError, match="iq2_xxs, which was widened"):
        cuqmv.save(tmp_path / "again.gguf", model)


def test_the_mapping_is_lazy_and_caches_nothing(tmp_path):
    checkpoint = load_bytes(tmp_path, gguf([TENSOR, ("odd", (1, 256), files.Q8_K, bytes(292))]))
    assert (list(checkpoint), len(checkpoint), "odd" in checkpoint) == (["w", "odd"], 2, True)
    assert checkpoint["w"] is not checkpoint["w"]
    assert checkpoint.get("v") is None
    with pytest.raises(KeyError, match="no tensor 'od'; the closest is 'odd'"):
        checkpoint["od"]
    with pytest.raises(cuqmv.CheckpointError, match="'odd' has type Q8_K"):
        checkpoint["odd"]
    np.testing.assert_array_equal(cuqmv.dequantize(checkpoint["w"]), DENSE)


@pytest.mark.parametrize(("alignment", "version"), [(2, 3), (256, 2)])
def test_other_alignments_and_version_2(tmp_path, alignment, version):
    keys = [
        ("general.alignment", number(files.U32, alignment)),
        ("split.count", number(files.U16, 0)),
    ]
    content = gguf([q8_0("v", 1, 32)[0], TENSOR], keys, version, alignment)
    np.testing.assert_array_equal(cuqmv.dequantize(load_bytes(tmp_path, content)["w"]), DENSE)


@pytest.mark.parametrize("opened", [0, 2])
def test_a_split_model_opens_from_any_part(tmp_path, opened):
    paths = write_split(tmp_path, [[], [q8_0("v", scale=2)[0]], [TENSOR]])
    checkpoint = cuqmv.load(paths[opened], device="cpu")
    assert (list(checkpoint), checkpoint.metadata["tokens"]) == (["v", "w"], ["a", "é"])
    np.testing.assert_array_equal(cuqmv.dequantize(checkpoint["v"]), 4 * DENSE)
    np.testing.assert_array_equal(cuqmv.dequantize(checkpoint["w"]), DENSE)


def test_damaged_split_models(tmp_path):
    def refused(path, message):
        with pytest.raises(cuqmv.CheckpointError, match=message):
            cuqmv.load(path, device="cpu")

    refused(write_split(tmp_path, [[TENSOR], [TENSOR]])[0], "'w' appears twice")
    refused(write_split(tmp_path, [[], [TENSOR]], total=5)[0], "is 5, but the parts hold 1")
    first, second = write_split(tmp_path, [[], [TENSOR]])
    second.write_bytes(first.read_bytes())
    refused(first, r"are \(0, 2\); its name says \(1, 2\)")
    second.unlink()
    refused(first, "00002-of-00002.gguf': cannot read")
    refused(first.rename(tmp_path / "renamed.gguf"), "must keep a name like")


def sizes(*values):
    return struct.pack(f"<IIQ{len(values)}i", files.ARRAY, files.I32, len(values), *values)


def test_tensors_that_a_converter_folded(tmp_path):
    floats, (folded, dense) = gaussian((4, 2, 1, 8, 8)), q8_0("q", 2, 256)
    tensors = [("f", (2, 256), files.F32, floats.tobytes()), folded]
    tensors += [q8_0(name, 2, 256)[0] for name in ("crossing", "wrong")]
    tensors.append(("five axes", floats.shape, files.F32, floats.tobytes()))
    shapes = {"f": floats.shape, "q": (8, 64), "crossing": (32, 16), "wrong": (8, 32)}
    keys = [(f"comfy.gguf.orig_shape.{name}", sizes(*shape)) for name, shape in shapes.items()]
    model = load_bytes(tmp_path, gguf(tensors, keys))
    for name in "f", "five axes":
        np.testing.assert_array_equal(model[name], floats, strict=True)
    np.testing.assert_array_equal(cuqmv.dequantize(model["q"]), dense.reshape(8, 64))
    for name, message in ("crossing", "blocks cross rows"), ("wrong", r"says \[8, 32\]"):
        with pytest.raises(cuqmv.CheckpointError, match=message):
            model[name]


@pytest.mark.parametrize(
    ("name", "key", "kind"),
    [
        ("mmproj-F16.gguf", "general.name", "x"),
        ("a-vision.gguf", "general.architecture", "clip"),
        ("imatrix.gguf", "general.type", "imatrix"),
    ],
)
def test_a_companion_beside_the_only_model(tmp_path, name, key, kind):
    (tmp_path / name).write_bytes(gguf(keys=[(key, struct.pack("<I", 8) + string(kind))]))
    assert not cuqmv.load(tmp_path, device="cpu")
    write_split(tmp_path, [[], [TENSOR]], "tiny")
    assert list(cuqmv.load(tmp_path, device="cpu")) == ["w"]


DAMAGED = {
    "starts with b''": b"",
    "starts with b'PK": b"PK\x03\x04" + bytes(40),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "version is 1": gguf(version=1),
    "big-endian": gguf(version=3 << 24),
    f"{2**60} tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "metadata values": gguf(keys=[("a", struct.pack("<IIQ", files.ARRAY, 0, 2**40))]),
    "truncated or damaged": gguf(keys=[("a", struct.pack("<IQ", files.STRING, 2**63))]),
    "nested arrays": gguf(keys=[("a", struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000)]),
    "has type 13": gguf(keys=[("a", struct.pack("<IQ", 13, 0))]),
    "key 'a' appears twice": gguf(keys=[("a", words())] * 2),
    "alignment is 0": gguf(keys=[("general.alignment", number(files.U32, 0))]),
    "alignment is 'x'": gguf(keys=[("general.alignment", struct.pack("<I", 8) + string("x"))]),
    "9 dimensions": gguf([("w", (1,) * 9, files.F32, bytes(4))]),
    "values in 'w'": gguf([("w", (2**30, 2**30, 2**30, 0), files.F32, b"")]),
    "64 bytes follow its last tensor": GOOD[:-64] + GOOD[-128:],
    "4096 bytes follow": gguf([("w", (1, 256), files.Q8_K, bytes(292 + 4096))]),
    "along an axis": gguf([("w", (2**62, 0), files.F32, b"")]),
    "a multiple of 32": gguf([("w", (1, 33), files.Q8_0, bytes(68))]),
    "has offset 3": gguf([(*TENSOR, 3)]),
    "inside another": gguf([TENSOR, (*q8_0("v")[0], 32)]),
    r"'\\x1b\[2J\\n' reaches byte": gguf([("\x1b[2J\n", (9,), files.F32, b"")]),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_files(tmp_path, message):
    with pytest.raises(cuqmv.CheckpointError, match=message) as error:
        load_bytes(tmp_path, DAMAGED[message])
    assert str(error.value).isprintable()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    for size in range(len(GOOD)):
        with pytest.raises(cuqmv.CheckpointError):
            load_bytes(tmp_path, GOOD[:size])


@settings(max_examples=500)
@given(st.dictionaries(st.integers(0, 159), st.integers(0, 255), min_size=1, max_size=4))
def test_a_corrupted_header_gives_tensors_or_a_checkpoint_error(tmp_path, changes):
    content = bytes(changes.get(i, byte) for i, byte in enumerate(GOOD))
    try:
        tensors = list(load_bytes(tmp_path, content).values())
    except cuqmv.CheckpointError:
        return
    assert sum(tensor.nbytes for tensor in tensors) <= len(content)


def test_paths_that_are_not_the_file_any_more(tmp_path):
    checkpoint = load_bytes(tmp_path, GOOD)
    (tmp_path / "model.gguf").write_bytes(GOOD[:-1])
    with pytest.raises(cuqmv.CheckpointError, match="has changed since"):
        checkpoint["w"]
    with pytest.raises(cuqmv.CheckpointError, match="No such file"):
        cuqmv.load(tmp_path / "absent.gguf")
    with pytest.raises(cuqmv.CheckpointError, match="a folder or a device"):
        cuqmv.load(os.devnull)
