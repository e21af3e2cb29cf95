"""The command, from a checkout and from a wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

import cuqmv
from cuqmv._cli import main
from tests.conftest import ROOT
from tests.support import gaussian
from tests.support.checkpoint_files import write
from tests.support.gguf_files import F32, Q8_K, gguf, q8_0


def python(folder, path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(path)}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def check_demo(output, weights):
    rows = re.findall(r" ([1-4]) +(\d+\.\d) +(\d+\.\d) *$", output, re.MULTILINE)
    assert [tokens for tokens, _, _ in rows] == list("1234" * weights)
    assert all(float(snr) > 50 and float(time) > 0 for _, snr, time in rows)


def test_the_demo_from_a_bare_checkout(library, tmp_path, monkeypatch):
    if library.name == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    output = python(tmp_path, ROOT, "-m", "cuqmv", "demo")
    check_demo(output, weights=4)
    assert output.startswith("No GPU" if library.name == "cpu" else "Running on cuda:0")


@pytest.mark.parametrize(("name", "shown"), [("[red]:x:", "[red]:x:"), ("a\x1b[2J", r"a\x1b[2J")])
def test_the_demo_prints_names_as_plain_text(tmp_path, capsys, name, shown):
    (tmp_path / "model.gguf").write_bytes(gguf([q8_0(name, 256)[0]]))
    assert main(["demo", str(tmp_path / "model.gguf")]) == 0
    output = capsys.readouterr().out
    check_demo(output, weights=1)
    assert shown in output


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"text", "starts with"), (gguf([("b", (1,), F32, bytes(4))]), "its types are: float32")],
)
def test_a_bad_file_gives_one_line(tmp_path, capsys, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    assert main(["demo", str(tmp_path / "model.gguf")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_wheel_is_complete(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    python(source, "", "-c", "from setuptools import build_meta; build_meta.build_wheel('..')")
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert (site / "cuqmv" / "py.typed").exists()
    program = (
        "import cuqmv._cli, cuqmv._runtime.jit as jit; cuqmv.load; "
        "print(jit.FOLDER, len(jit.read('matvec/matvec.cuh')))"
    )
    folder, size = python(tmp_path, site, "-c", program).rsplit(maxsplit=1)
    for pattern in "cuqmv/**/*.py", "kernels_cu/**/*.cuh":
        root = site if pattern.startswith("cuqmv") else site / "cuqmv"
        assert all((root / path.relative_to(ROOT)).exists() for path in ROOT.glob(pattern))
    assert (Path(folder), int(size) > 10_000) == (site / "cuqmv" / "kernels_cu", True)


def test_importing_loads_no_gpu_library(tmp_path):
    modules = python(tmp_path, ROOT, "-c", "import sys, cuqmv; print(*sys.modules)").split()
    assert not {"cupy", "cuda.bindings", "torch", "jax", "rich", "ml_dtypes"} & set(modules)
    assert "cuqmv._checkpoints" not in modules


def test_names_that_are_imported_late_look_like_the_others():
    assert set(cuqmv.__all__) <= set(dir(cuqmv))
    assert all(getattr(cuqmv, name) for name in cuqmv.__all__)
    with pytest.raises(AttributeError, match="'cuqmv' has no attribute 'gguf'"):
        cuqmv.gguf  # noqa: B018


def test_inspect(tmp_path, capsys):
    tensors = [q8_0("[red]a\x1b[2J")[0], ("odd", (1, 256), Q8_K, bytes(292))]
    (path := tmp_path / "model.gguf").write_bytes(gguf(tensors))
    assert main(["inspect", str(path)]) == 0
    output = capsys.readouterr().out
    assert re.search(r"\[red\]a\\x1b\[2J +2 x 64 +q8_0 +8.5\b", output)
    assert "Unsupported: " in output
    assert main(["inspect", str(path), "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["tensors"]
    assert (first["shape"], first["bits_per_weight"], first["unsupported"]) == ([2, 64], 8.5, None)
    assert "Q8_K" in second["unsupported"]


def test_quantize(library, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "1000")  # Or the length of the path decides where lines break.
    floats = {"a.weight": gaussian((8, 256)), "b.weight": gaussian((8, 64)), "norm": gaussian(8)}
    source, target = write(tmp_path / "in", floats, {"layers": 2}), tmp_path / "out.safetensors"
    assert (
        main(["quantize", str(source), str(target), "--format", "Q6_K", "--device", library.name])
        == 0
    )
    printed = capsys.readouterr()
    assert "1 in q6_k, 1 in q8_0, 1 unchanged" in printed.out
    assert "100%" in printed.err
    model = cuqmv.load(target, device="cpu")
    assert model.metadata == {"layers": 2}
    cuqmv.testing.assert_snr(cuqmv.dequantize(model["a.weight"]), floats["a.weight"], 34)
    assert (model["norm"] == floats["norm"]).all()


def write_model(folder):
    """generation_config.json overrides the end token of its config."""
    write(folder, {"a.weight": gaussian((8, 32))}, {"model_type": "llama", "eos_token_id": 3})
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7], "top_k": 3}')
    (folder / "additional_chat_templates").mkdir()
    for name in "tokenizer_config.json", "chat_template.jinja", "additional_chat_templates/a.jinja":
        (folder / name).write_text("{}")
    return folder


def quantize(source, target, format="q8_0"):
    return main(["quantize", str(source), str(target), "--format", format, "--device=cpu"])


def test_quantize_into_a_folder(tmp_path, capsys):
    source, target = write_model(tmp_path / "in"), tmp_path / "model-0.5B"
    wanted = tree(source)
    del wanted["model.safetensors"]
    for format in "q8_0", "q4_0":  # The second replaces the first.
        assert quantize(source, target, format) == 0
        model, found = cuqmv.load(target, device="cpu"), tree(target)
        assert (model["a.weight"].format, model.metadata["model_type"]) == (format, "llama")
        assert found == wanted | {"cuqmv.safetensors": found["cuqmv.safetensors"]}
    (source / "chat_template.jinja").unlink()
    assert (quantize(source, target), tree(target)) == (1, found)
    assert "'chat_template.jinja', which is not this model's" in capsys.readouterr().err


def test_a_single_file_keeps_its_end_tokens(tmp_path, capsys):
    source = write_model(tmp_path / "in")
    assert quantize(source, tmp_path / "out.safetensors") == 0
    assert "tokenizer.json" in capsys.readouterr().out
    assert cuqmv.load(tmp_path / "out.safetensors", device="cpu").metadata["eos_token_id"] == [2, 7]
    # Its config is inside it, and becomes that of a folder.
    cuqmv.save(f"{tmp_path}/folder/", cuqmv.load(tmp_path / "out.safetensors", device="cpu"))
    assert json.loads((tmp_path / "folder" / "config.json").read_text())["eos_token_id"] == [2, 7]
    assert [quantize(source, source / "out.safetensors") for _ in "ab"] == [0, 0]


def test_a_result_does_not_hide_its_input(tmp_path, capsys):
    source = write_model(tmp_path)
    (source / "model.safetensors").rename(source / "model-00001-of-00001.safetensors")
    assert quantize(source, source / "model.safetensors") == 1
    assert "would pass for a file of the input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect missing", "cannot read"),
        ("quantize . out --format q7_k", "invalid choice: 'q7_k'"),
        ("quantize . missing/out --format int4", "'missing' does not exist"),
        ("quantize . model.safetensors --format int4", "a file of the input"),
        ("quantize . config.json --format int4", "a file of the input"),
        ("quantize model.safetensors quantize_config.json --format int4", "a file of the input"),
        ("quantize . tokenizer.model --format int4", "a file of the input"),
        ("quantize model.safetensors tokenizer.model --format int4", "a file of the input"),
        ("quantize model.safetensors other.safetensors --format int4", "a file of the input"),
        ("quantize . below/model.safetensors --format int4", "a file of the input"),
        ("quantize . below/.. --format int4", "the folder of the input"),
        ("quantize . below --format int4", "whose weights would be lost"),
        ("quantize . out.gguf --format q4_0", "llama.cpp's convert_hf_to_gguf.py"),
        ("quantize . out.safetensors --format int4", "'b' cannot be quantized"),
        (f"quantize . {os.devnull} --format int4", "a device"),
        ("quantize . out --format int4", "'b' cannot be quantized: dense holds inf"),
    ],
)
def test_errors_are_one_line(tmp_path, capsys, monkeypatch, arguments, message):
    tensors = {"a": gaussian((2, 8)), "b": gaussian((2, 8)) + float("inf")}
    monkeypatch.chdir(write(tmp_path, tensors, {"layers": 1}))
    Path("tokenizer.model").write_text("words")
    shutil.copy(write(tmp_path / "below", tensors) / "model.safetensors", "other.safetensors")
    before = tree(tmp_path)
    with pytest.raises(SystemExit) as ending:
        sys.exit(main(arguments.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert (bool(ending.value.code), message in line) == (True, True)
    assert tree(tmp_path) == before


def test_sigterm_leaves_no_partial_file(tmp_path):
    source = write(tmp_path / "in", {f"{i}.weight": gaussian((256, 1024)) for i in range(60)})
    (folder := tmp_path / "out").mkdir()
    command = ["-m", "cuqmv", "quantize", source, folder / "m", "--format=q4_k", "--device=cpu"]
    with subprocess.Popen([sys.executable, *command], cwd=ROOT) as process:
        while not any(folder.glob("*/*/*")) and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, list(folder.iterdir())) == (143, [])


def test_info(library, capsys, monkeypatch):
    if library.name == "cpu":
        monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(["info"]) == 0
    found = dict(re.findall(r"^(\S+) +(.*)", capsys.readouterr().out, re.MULTILINE))
    missing = [found[name].startswith("missing") for name in ("CuPy", "NVRTC", "Driver", "GPU")]
    assert missing == [library.name == "cpu"] * 4
