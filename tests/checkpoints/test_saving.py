"""save, and the files of earlier releases."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, to_numpy
from cuqmv._checkpoints.containers import json_text
from cuqmv._formats.act_order import Order
from cuqmv._formats.format import FORMATS
from cuqmv._runtime.device import CPU
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import wrap
from tests.support import (
    BFLOAT16,
    SCHEMES,
    gaussian,
    pack_arguments,
    random_plain,
    random_weight,
)
from tests.support.checkpoint_files import gptq, write
from tests.support.formats import READ_ONLY

VERSION_1 = Path(__file__).parent / "version-1.safetensors"
VERSION_1_DIGEST = "fa69f1d2c9c87250235ddd566bef58346bf37a8508f5bb891f4e1b27d73dbe8f"
VERSION_2 = Path(__file__).parent / "version-2.safetensors"
VERSION_2_DIGEST = "1f5bfa1fe878446dfbcaaa6fcd3606cf60736a5a2a2928e283abfee663a1fd2a"
VERSION_3 = Path(__file__).parent / "version-3.safetensors"
VERSION_3_DIGEST = "068c0c0889cda368ae54337696da3a4aec65152c2b3cb2f0c8091cf738463c72"
VERSION_4 = Path(__file__).parent / "version-4.safetensors"
VERSION_4_DIGEST = "e2a212639dbed8f12513e19f53d0efe5c75664beb1a3c9ab9a9e977a59fb457e"
VERSIONS = {b"1": VERSION_1, b"2": VERSION_2, b"3": VERSION_3, b"4": VERSION_4}


def everything(folder):
    """A value of each kind that a file can hold."""
    values = {name: cuqmv.quantize(gaussian((2, 256), scale=0.1), name) for name in FORMATS}
    values |= {name: random_weight(format, (2, 256)) for name, format in READ_ONLY.items()}
    values["nf4 in groups of 16"] = random_weight(replace(READ_ONLY["nf4"], group_size=16), (2, 48))
    values["packed in 3 bits"] = cuqmv.pack(**pack_arguments(3, 41, 3, 16, "integer zero"))
    values |= {f"packed {s}": cuqmv.pack(**pack_arguments(3, 40, 5, 32, s)) for s in SCHEMES}
    values["whole rows"] = cuqmv.pack(**pack_arguments(3, 40, 4, -1, "integer zero"))
    values["experts é"] = cuqmv.quantize(gaussian((2, 3, 32)), "q4_0")
    values["act-order"] = cuqmv.load(
        write(folder, *gptq(n=8, k=64, desc_act=True)[:2]), device="cpu"
    )["a.weight"]
    data, steps = np.arange(64, dtype=np.uint8).reshape(2, 32), np.float16([[0.5], [0.25]])
    small = data[:, :2]
    values["stepped"] = cuqmv.from_executorch(
        data, small, scale_step=steps, zero=small, zero_step=steps
    )
    values["signed steps"] = cuqmv.from_executorch(data, small, qh=data[:, :16], scale_step=steps)
    values["fused"] = cuqmv.fuse(values["q4_k"], values["int6"])
    values["fused floats"] = cuqmv.fuse(values["bfloat16"], values["q4_k"], values["float16"])
    values["float experts"] = cuqmv.quantize(gaussian((2, 3, 5)), "float16")
    values["biases"] = None, gaussian(2, FLOAT16)
    values |= {"norm": gaussian((3, 2), BFLOAT16).T, "step": np.array(7), "none": gaussian((0, 2))}
    return values


def contents(value):
    if isinstance(value, cuqmv.FusedWeight):
        return "fused", contents(value.parts)
    if isinstance(value, tuple):
        return [None if part is None else contents(part) for part in value]
    if isinstance(value, cuqmv.QuantizedWeight):
        stored = handle(value).stored  # A GPU holds the scale of a block once for 16 rows.
        bits = stored.format.by_row.row_bits(stored.shape[-1]) / value.shape[-1]
        return value.format, bits, contents(cuqmv.dequantize(value) + 0.0)
    return value.dtype.name, value.shape, to_numpy(value).tobytes().hex()


def all_contents(mapping):
    return {name: contents(value) for name, value in mapping.items()}


def test_a_round_trip_through_each_device(library, tmp_path):
    values, path = everything(tmp_path / "gptq"), tmp_path / "model.safetensors"
    cuqmv.save(path, values)
    first = path.read_bytes()
    model = cuqmv.load(path, device=library.name)
    assert list(model) == list(values)
    assert all_contents(model) == all_contents(values)
    cuqmv.save(path, model)  # Over the file that it reads.
    assert path.read_bytes() == first


@pytest.mark.parametrize(
    ("path", "digest"),
    [
        (VERSION_1, VERSION_1_DIGEST),
        (VERSION_2, VERSION_2_DIGEST),
        (VERSION_3, VERSION_3_DIGEST),
        (VERSION_4, VERSION_4_DIGEST),
    ],
    ids="1234",
)
def test_every_version_still_opens(library, path, digest):
    found = json.dumps(all_contents(cuqmv.load(path, device=library.name)))
    assert hashlib.sha256(found.encode()).hexdigest() == digest


@pytest.mark.parametrize("version", VERSIONS)
def test_a_file_takes_the_oldest_version_that_holds_it(tmp_path, version):
    cuqmv.save(tmp_path / "m", cuqmv.load(VERSIONS[version], device="cpu"))
    assert b'"cuqmv.version":"%s"' % version in (tmp_path / "m").read_bytes()


@pytest.mark.parametrize("format", ["int2", "int3", "q2_k", "iq4_nl"])
def test_no_older_release_is_given_a_format_that_it_lacks(tmp_path, format):
    cuqmv.save(tmp_path / "m", {"w": cuqmv.quantize(gaussian((1, 256)), format)})
    assert b'"cuqmv.version":"3"' in (tmp_path / "m").read_bytes()


def test_a_named_format_keeps_its_order(tmp_path):
    plain = replace(random_plain(READ_ONLY["nf4"], (2, 64)), order=Order.of(np.arange(64)[::-1]))
    cuqmv.save(tmp_path / "m", {"w": (w := wrap(plain, CPU))})
    assert b'"cuqmv.version":"4"' in (tmp_path / "m").read_bytes()
    assert contents(cuqmv.load(tmp_path / "m", device="cpu")["w"]) == contents(w)


def test_the_safetensors_package_reads_it(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    values = {"w": cuqmv.pack(np.uint8([[1, 2, 3]]), np.float16([[2]])), "b": gaussian(3)}
    cuqmv.save(tmp_path / "m", values)
    with safetensors.safe_open(tmp_path / "m", "numpy") as file:
        assert file.metadata()["cuqmv.version"] == "1"
        assert file.get_tensor("w:codes").tolist() == [[0x21, 0x03]]
        np.testing.assert_array_equal(file.get_tensor("b"), values["b"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'version":"1"', b'version":"5"', "version is '5'.* a newer cuqmv"),
        (b"uint8*step", b"X>;//*step", "damaged"),
        (b"q4_k:codes", b"q4_k:other", "'q4_k:codes' must be U8"),
    ],
)
def test_a_newer_or_a_damaged_file(tmp_path, old, new, message):
    (tmp_path / "m").write_bytes(VERSION_1.read_bytes().replace(old, new))
    with pytest.raises(cuqmv.CheckpointError, match=message):
        cuqmv.load(tmp_path / "m")


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path, w = tmp_path / "model.safetensors", cuqmv.quantize(gaussian((2, 32)), "q4_0")
    path.write_bytes(b"old")
    path.chmod(0o640)
    with pytest.raises(TypeError, match="'b' is a list"):
        cuqmv.save(path, {"a": w, "b": [1.0]})
    with pytest.raises(ValueError, match="'a:codes', which is taken"):
        cuqmv.save(path, {"a": w, "a:codes": gaussian(1)})
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        with pytest.raises(OSError, match="Bad file descriptor"):
            cuqmv.save(path, {"a": w})
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")
    cuqmv.save(path, {"a": w, "long": np.arange(1 << 20)})
    assert path.stat().st_mode & 0o777 == 0o640
    np.testing.assert_array_equal(cuqmv.load(path, device="cpu")["long"], np.arange(1 << 20))


@pytest.mark.parametrize(
    ("name", "mapping", "error", "message"),
    [
        ("m", [], TypeError, "mapping is a list"),
        ("m", {1: gaussian(1)}, TypeError, "a name is 1"),
        ("m", {"__metadata__": gaussian(1)}, ValueError, "keeps for itself"),
        ("m", {"a": np.array(["text"])}, TypeError, "'a' is <U4"),
        (".", {}, ValueError, "path is the folder"),
        (os.devnull, {}, ValueError, "a device, pipe or socket"),
        ("gone/m", {}, FileNotFoundError, "gone' does not exist"),
    ],
)
def test_bad_arguments(tmp_path, name, mapping, error, message):
    with pytest.raises(error, match=message):
        cuqmv.save(tmp_path / name, mapping)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["m.gguf", "m.json", "m.bin"])
def test_a_file_opens_by_its_content(tmp_path, name):
    (tmp_path / name).write_bytes(VERSION_1.read_bytes())
    assert list(cuqmv.load(tmp_path / name, device="cpu")) == list(cuqmv.load(VERSION_1))


def test_metadata_of_ones_own(tmp_path):
    cuqmv.save(tmp_path / "m", {}, metadata={"layers": [1]})
    for bad, error in ({"a": object()}, TypeError), ([], TypeError), ({1: 1, "1": 2}, ValueError):
        with pytest.raises(error, match="metadata"):
            cuqmv.save(tmp_path / "m", {}, metadata=bad)
    assert cuqmv.load(tmp_path / "m", device="cpu").metadata == {"layers": [1]}


def test_a_header_beyond_the_limits_of_other_files(tmp_path, monkeypatch):
    """The usual limit is lowered, since 44,718 matrices would be needed to pass it."""
    assert json_text.SAVED.values >= 32 * json_text.USUAL.values
    monkeypatch.setattr(json_text, "USUAL", json_text.USUAL._replace(values=100))
    with pytest.raises(cuqmv.CheckpointError, match="too many values"):
        cuqmv.load(write(tmp_path / "other", {str(i): gaussian(1) for i in range(100)}))
    w = cuqmv.quantize(gaussian((1, 256)), "q4_k")
    cuqmv.save(tmp_path / "m", {f"experts.{i}.weight": w for i in range(100)})
    assert contents(cuqmv.load(tmp_path / "m", device="cpu")["experts.99.weight"]) == contents(w)


def test_a_torch_model_comes_back(tmp_path):
    torch = pytest.importorskip("torch")
    from cuqmv.torch import quantize_

    first, second = (quantize_(torch.nn.Sequential(torch.nn.Linear(64, 8)), "int4") for _ in "ab")
    cuqmv.save(tmp_path / "m", first.state_dict())
    second.load_state_dict(cuqmv.load(tmp_path / "m", device="cpu"))
    assert first(torch.ones(64)).equal(second(torch.ones(64)))
