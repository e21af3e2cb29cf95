"""The command, from a checkout and from a wheel."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from cuqmv._cli import main
from tests.gguf_files import F32, gguf, q8_0

ROOT = Path(__file__).parent.parent


def python(folder, path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(path)}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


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
        "from cuqmv import _cli, _source; print(_source.FOLDER, len(_source.read('matvec.cuh')))"
    )
    folder, size = python(tmp_path, site, "-c", program).rsplit(maxsplit=1)
    assert (Path(folder), int(size) > 10_000) == (site / "cuqmv" / "kernels_cu", True)


def test_importing_loads_no_gpu_library(tmp_path):
    modules = python(tmp_path, ROOT, "-c", "import sys, cuqmv; print(*sys.modules)").split()
    assert not {"cupy", "cuda.bindings", "torch", "jax", "rich", "ml_dtypes"} & set(modules)
