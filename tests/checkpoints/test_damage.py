"""Damaged files get a CheckpointError, soon, and without a large allocation."""

import itertools
import json
import os
import pickle
import random
import re
import sys
import time
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import cuqmv
from tests.support import gaussian, gguf_files
from tests.support.checkpoint_files import (
    auto_round,
    awq,
    compressed,
    gptq,
    hqq,
    mlx,
    safetensors,
    write,
)

TENSORS = {"a": gaussian((2, 3)), "b": gaussian(4)}
GOOD = safetensors(TENSORS)


@contextmanager
def within_limits():
    """Bounds the memory and the work. Work is counted in Python's calls, which no load changes."""
    calls = itertools.count()
    tracemalloc.start()
    sys.setprofile(lambda *_: next(calls))
    try:
        yield
        assert next(calls) < 200_000
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def edited(**changes):
    return safetensors(TENSORS, lambda header: header["a"].update(changes))


def with_header(text):
    return len(text).to_bytes(8, "little") + text


def index(*shards):
    return json.dumps({"weight_map": dict(zip("abc", shards, strict=False))}).encode()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
INDEX = "model.safetensors.index.json"
DAMAGED = {
    "it starts with b''": {"model.safetensors": b""},
    "header claims": {"model.safetensors": GOOD[:30]},
    "header claims 1152921504606846976": {"m.safetensors": (2**60).to_bytes(8, "little") + b"{}"},
    "truncated": {"model.safetensors": GOOD[:-1]},
    "Git LFS pointer": {"model.safetensors": LFS_POINTER},
    "JSON is damaged": {"model.safetensors": with_header(b'{"a": ')},
    "appears twice": {"model.safetensors": with_header(b'{"a": 1, "a": 2}')},
    "nested too deeply": {"model.safetensors": with_header(b'{"a":' + b"[" * 100_000)},
    "too many values": {"model.safetensors": with_header(b'{"a":[' + b"0," * 2_000_000)},
    "takes 4398046511104": {"model.safetensors": edited(shape=[2**20, 2**20])},
    "shape of up to": {"model.safetensors": edited(shape=[0, 2**70])},
    r"\[-2, -3\]": {"model.safetensors": edited(shape=[-2, -3])},
    "inside another": {"model.safetensors": edited(data_offsets=[4, 28])},
    "8 bytes belong to no tensor": {"model.safetensors": GOOD[:-16] + GOOD[-24:]},
    "24 bytes belong to no tensor": {"m.safetensors": safetensors(TENSORS, lambda h: h.pop("a"))},
    "reaches byte": {"model.safetensors": edited(data_offsets=[2**50, 2**50 + 24])},
    "'F8_E4M3', which is not supported": {"model.safetensors": edited(dtype="F8_E4M3")},
    "config.json.*JSON is damaged": {"model.safetensors": GOOD, "config.json": b"{,"},
    "config.json.*Git LFS": {"model.safetensors": GOOD, "config.json": LFS_POINTER},
    "__metadata__ is 1": {"model.safetensors": with_header(b'{"__metadata__": 1}')},
    "names 10001 shards": {
        INDEX: json.dumps({"weight_map": {i: str(i) for i in range(10_001)}}).encode()
    },
    "not a safetensors file": {INDEX: index("x"), "x": b"GGUF"},
    "gone.safetensors.*cannot read": {INDEX: index("x", "gone.safetensors"), "x": GOOD},
    "00002-of-00002.*cannot read": {"m-00001-of-00002.safetensors": GOOD},
    "puts 'c' in 'x', which lacks it": {INDEX: index("x", "x", "x"), "x": GOOD},
    "is also in 'x'": {INDEX: b'{"weight_map": {"a": "x", "c": "y"}}', "x": GOOD, "y": GOOD},
    r"'../outside', which is outside": {INDEX: index("../outside"), "../outside": GOOD},
    "'/outside', which is outside": {INDEX: index("/outside")},
    r"'..\\\\outside', which is outside": {INDEX: index("..\\outside")},
    "a shard is a file's name": {INDEX: index(["x"])},
    "no 'weight_map'": {INDEX: b"{}"},
    "several models": {"a.gguf": b"", "b.gguf": b""},
    "'pytorch_model.bin' is a pickle": {"pytorch_model.bin": pickle.dumps({})},
    "it is a pickle": {INDEX: index("x.bin"), "x.bin": pickle.dumps({})},
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_folders(message, tmp_path):
    (folder := tmp_path / "model").mkdir()
    for name, content in DAMAGED[message].items():
        (folder / name).write_bytes(content)
    with within_limits(), pytest.raises(cuqmv.CheckpointError, match=message):
        dict(cuqmv.load(folder, device="cpu"))


@pytest.mark.parametrize("how", ["renamed over", "written in place"])
def test_a_file_replaced_by_one_of_the_same_size_and_time(how, tmp_path):
    (path := tmp_path / "model.safetensors").write_bytes(GOOD)
    model, before = cuqmv.load(path, device="cpu"), path.stat()
    time.sleep(0.05)  # Files' clocks tick slowly.
    new = path if how == "written in place" else tmp_path / "new"
    new.write_bytes(safetensors({name: -array for name, array in TENSORS.items()}))
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    new.replace(path)
    with pytest.raises(cuqmv.CheckpointError, match="has changed since"):
        model["a"]


def mutations(good, count, reach):
    """Cut short, or with a few changes in the first `reach` bytes."""
    dice = random.Random(0)
    numbers = [value.to_bytes(8, "little") for value in (0, 1, 2**31, 2**32 - 1, 2**64 - 1)]
    for _ in range(count):
        data = bytearray(good[: dice.randrange(len(good))] if dice.random() < 0.1 else good)
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(reach)
            new = dice.choice([dice.randbytes(1), b"%d" % dice.randrange(10), dice.choice(numbers)])
            data[at : at + len(new)] = new
        yield bytes(data)


def changed_numbers(good, count):
    """Most changes only spoil JSON, so these keep it whole."""
    dice = random.Random(0)
    digits = [
        m.start() for m in re.finditer(rb"\d", good[: 8 + int.from_bytes(good[:8], "little")])
    ]
    for at in dice.choices(digits, k=count):
        yield good[:at] + b"%d" % dice.randrange(10) + good[at + 1 :]


def fuzz(path, variants):
    """Each must load whole, or get a CheckpointError; both must happen."""
    loaded = tried = 0
    for tried, variant in enumerate(variants, 1):  # noqa: B007
        path.write_bytes(variant)
        with within_limits(), suppress(cuqmv.CheckpointError):
            dict(cuqmv.load(path.parent, device="cpu"))
            loaded += 1
    assert 0 < loaded < tried


def test_fuzzing_gguf(tmp_path):
    tensors = [gguf_files.q8_0("w")[0], ("b", (2,), gguf_files.F32, bytes(8))]
    keys = [("general.alignment", gguf_files.number(gguf_files.U32, 32))]
    keys += [
        ("split.count", gguf_files.number(gguf_files.U16, 1)),
        ("t", gguf_files.words("a", "b")),
    ]
    good = gguf_files.gguf(tensors, keys)
    fuzz(tmp_path / "model.gguf", mutations(good, 2000, len(good) - 160))


@pytest.mark.parametrize("tool", [gptq, compressed, mlx, hqq, None], ids=lambda t: t and t.__name__)
def test_fuzzing_safetensors(tool, tmp_path):
    if tool:
        good = (write(tmp_path, *tool()[:2]) / "model.safetensors").read_bytes()
    else:
        good = (Path(__file__).parent / "version-1.safetensors").read_bytes()
    reach = len(good) if tool is hqq else 8 + int.from_bytes(good[:8], "little")
    fuzz(
        tmp_path / "model.safetensors", [*mutations(good, 150, reach), *changed_numbers(good, 150)]
    )


@pytest.mark.parametrize("tool", [gptq, awq, auto_round, compressed, mlx])
def test_any_value_in_any_place_of_a_config(tool, tmp_path):
    tensors, config, _ = tool()

    def variants(value):
        yield from [None, True, -1, 0, 2**70, 1.5, "x", [], [1], {}, {"x": 1}]
        if isinstance(value, dict):
            for key in value:
                yield from (value | {key: each} for each in variants(value[key]))

    path = write(tmp_path, tensors) / "config.json"
    fuzz(path, (json.dumps(each).encode() for each in [config, *variants(config)]))
