"""Checkpoints written by each format's own tool, with that tool's answers."""

import hashlib
import json
import shutil

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._runtime.device import CPU
from cuqmv.testing import snr_db
from tests.support import DTYPES, PROMISED_DB, multiply


@pytest.fixture
def entries(data):
    manifest = json.loads((data / "checkpoints" / "manifest.json").read_text())
    found = [entry for entry in manifest if not entry["path"].endswith(".onnx")]
    assert len(found) >= 133
    more = json.loads((data / "checkpoints" / "more" / "manifest.json").read_text())
    assert len(more) >= 138
    return found + [e | {key: f"more/{e[key]}" for key in ("path", "expected")} for e in more]


def name_of(entry):
    is_whole = entry["format"] == "gguf" or "key" in entry
    return entry["tensor"] if is_whole else f"{entry['tensor']}.weight"


def format_of(entry):
    named = [name for name in ("nvfp4", "mxfp4", "nf4", "fp4") if name in entry["path"]]
    return entry.get("ggml_type", named[0] if named else f"int{entry['bits']}").lower()


def load(data, entry, device):
    return cuqmv.load(data / "checkpoints" / entry["path"], device=device)[name_of(entry)]


def test_weights_bit_for_bit(device, data, entries):
    for entry in entries:
        w = load(data, entry, device)
        assert w.shape[-2:] == (entry["N"], entry["K"])
        if entry["group_size"] is None:
            assert device.holds(w)
        else:
            assert w.format == format_of(entry)
            info = cuqmv.load(data / "checkpoints" / entry["path"], device="cpu").tensors[
                name_of(entry)
            ]
            in_file = 8 * info.nbytes / np.prod(w.shape)
            assert (
                w.bits_per_weight == info.widened_bits
                or w.bits_per_weight <= 1.03 * in_file
                or entry["K"] % 256
            )
            w = cuqmv.dequantize(w)
        digest = hashlib.sha256(to_numpy(w).astype(FLOAT32) + 0.0).hexdigest()
        assert digest == entry["w_sha256"], entry["tensor"]


def test_packed_weights_never_come_as_plain_numbers(data, tmp_path):
    """Without their settings, only those that describe themselves can be read."""
    folder = data / "checkpoints" / "more"
    for entry in json.loads((folder / "manifest.json").read_text()):
        if entry["format"] == "gguf":
            continue
        (bare := tmp_path / entry["path"]).mkdir(exist_ok=True)
        shutil.copyfile(folder / entry["path"] / "model.safetensors", bare / "model.safetensors")
        if entry["path"].startswith("bnb"):
            assert cuqmv.load(bare, device="cpu")[name_of(entry)].format == format_of(entry)
            continue
        with pytest.raises(cuqmv.CheckpointError):
            cuqmv.load(bare, device="cpu")[name_of(entry) + "_blocks" * ("key" in entry)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("repeats", [1, 2], ids=["16 tokens", "32 tokens"])
def test_real_activations_row_by_row(device, data, entries, dtype, repeats):
    """To save kernels, a format in more/ takes only one dtype for each number of tokens."""
    formats = sorted({format_of(entry) for entry in entries})
    for entry in entries:
        own = DTYPES[(formats.index(format_of(entry)) + repeats) % len(DTYPES)]
        is_spared = device is not CPU and entry["path"].startswith("more/") and dtype != own
        if entry["group_size"] is None or is_spared:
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
