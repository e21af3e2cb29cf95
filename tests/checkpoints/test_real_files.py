"""Checkpoints written by each format's own tool, with that tool's answers."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv.testing import snr_db
from tests.support import DTYPES, PROMISED_DB, multiply


@pytest.fixture
def entries(data):
    manifest = json.loads((data / "checkpoints" / "manifest.json").read_text())
    found = [entry for entry in manifest if not entry["path"].endswith(".onnx")]
    assert len(found) >= 133
    more = json.loads((data / "checkpoints" / "more" / "manifest.json").read_text())
    rounded = [e for e in more if e["path"].startswith("autoround") and e["bits"] == 4]
    assert len({entry["packing_format"] for entry in rounded}) == 3
    return found + [e | {key: f"more/{e[key]}" for key in ("path", "expected")} for e in rounded]


def load(data, entry, device):
    name = entry["tensor"] if entry["format"] == "gguf" else f"{entry['tensor']}.weight"
    return cuqmv.load(data / "checkpoints" / entry["path"], device=device)[name]


def test_weights_bit_for_bit(device, data, entries):
    for entry in entries:
        if entry.get("unsupported"):
            with pytest.raises(cuqmv.CheckpointError, match=entry["ggml_type"]):
                load(data, entry, device)
            continue
        w = load(data, entry, device)
        assert w.shape[-2:] == (entry["N"], entry["K"])
        if entry["group_size"] is None:
            assert device.holds(w)
        else:
            assert w.format == entry.get("ggml_type", f"int{entry['bits']}").lower()
            w = cuqmv.dequantize(w)
        digest = hashlib.sha256(to_numpy(w).astype(FLOAT32) + 0.0).hexdigest()
        assert digest == entry["w_sha256"], entry["tensor"]


def test_other_formats_never_come_as_plain_numbers(data, tmp_path):
    """With their settings or without them."""
    folder = data / "checkpoints" / "more"
    for entry in json.loads((folder / "manifest.json").read_text()):
        if entry["format"] == "gguf" or entry["path"].startswith("autoround"):
            continue
        (bare := tmp_path / entry["path"]).mkdir(exist_ok=True)
        shutil.copyfile(folder / entry["path"] / "model.safetensors", bare / "model.safetensors")
        name = f"{entry['key']}_blocks" if "key" in entry else f"{entry['tensor']}.weight"
        for path in folder / entry["path"], bare:
            with pytest.raises(cuqmv.CheckpointError):
                cuqmv.load(path, device="cpu")[name]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("repeats", [1, 2], ids=["16 tokens", "32 tokens"])
def test_real_activations_row_by_row(device, data, entries, dtype, repeats):
    for entry in entries:
        if entry.get("unsupported") or entry["group_size"] is None:
            continue
        with np.load(data / "checkpoints" / entry["expected"]) as answers:
            x, expected = answers[entry["keys"]["x"]].astype(dtype), answers[entry["keys"]["y"]]
        w = load(data, entry, device)
        if "experts" in entry:
            w, expected = w[-1], expected[-1]
        if dtype not in (FLOAT16, FLOAT32):
            expected = x.astype(float) @ to_numpy(cuqmv.dequantize(w)).T
        y = multiply(np.tile(x, (repeats, 1)), w)[-16:]
        rows = [snr_db(*row) for row in zip(y, expected, strict=True)]
        assert np.median(rows) >= PROMISED_DB[dtype] - 5, entry["tensor"]
        assert np.min(rows) >= PROMISED_DB[dtype] - 10, entry["tensor"]
