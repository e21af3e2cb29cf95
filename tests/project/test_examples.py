"""The programs in examples/."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

import cuqmv
from tests.conftest import ROOT
from tests.support.models import check_logits, reference_logits

LAYERS, VOCABULARY = 4, 8192
IDS = [504, 1573, 1420, 1866, 3541, 216, 33, 33, 34, 897, 3163, 28, 284, 3432, 260, 3947, 281, 650]
IDS += [1539, 30, 378, 1867, 1194, 384, 2094, 260, 3426, 284]


@pytest.fixture(scope="module")
def small_model(language_model, tmp_path_factory):
    """The first layers and tokens, in q4_0."""
    folder, model = tmp_path_factory.mktemp("model"), cuqmv.load(language_model, device="cpu")
    names = [n for n in model if "layers" not in n or int(n.split(".")[2]) < LAYERS]
    tensors = {name: model[name] for name in names}
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:VOCABULARY]
    cuqmv.save(folder / "floats", tensors)
    config = model.metadata | {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY}
    cuqmv.save(
        folder / "model.safetensors", cuqmv.load(folder / "floats", device="cpu", format="q4_0")
    )
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(language_model / "tokenizer.json", folder)
    return folder


def test_a_real_model_against_transformers(library, small_model):
    model = cuqmv.models.load(small_model, device=library.name)
    check_logits(model, reference_logits(small_model, IDS), IDS)


def run(script, *arguments):
    """With no PyTorch."""
    hide = "import sys, runpy; sys.modules['torch'] = None; sys.argv.pop(0); "
    command = [sys.executable, "-c", hide + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    command += [ROOT / "examples" / script, *arguments]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output(command, env=environment, text=True, timeout=200)


def test_the_llama_command(library, small_model):
    pytest.importorskip("tokenizers")
    device = library.name.partition(":")[0]
    output = run("llama.py", "The old", "--model", small_model, "--tokens", "5", "--device", device)
    assert re.fullmatch(
        rf"The old.+\n\n5 tokens on {library.name}, [\d.]+ tokens/s\n", output, re.DOTALL
    )


@pytest.mark.parametrize("gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
def test_tensor_parallel_with_one_rank(gpu):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = run("tensor_parallel.py", "--port", str(port))
    assert float(re.search(r"rank 0 of 1: ([\d.]+) dB", output)[1]) > 60
