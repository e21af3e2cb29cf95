"""The programs in examples/."""

import json
import os
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, to_numpy
from tests.conftest import GPUS, ROOT
from tests.support import gaussian
from tests.support.models import check_logits, reference_logits, write_model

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
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    options = {"env": environment, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            output, _ = process.communicate(timeout=200)
        finally:
            with suppress(ProcessLookupError):  # Ranks wait for ever for one that has failed.
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output
    return output


def test_the_llama_command(library, small_model):
    pytest.importorskip("tokenizers")
    device = library.name.partition(":")[0]
    output = run("llama.py", "The old", "--model", small_model, "--tokens", "5", "--device", device)
    assert re.fullmatch(
        rf"The old.+\n\n5 tokens on {library.name}, [\d.]+ tokens/s\n", output, re.DOTALL
    )


def test_the_batched_decoder_against_transformers(library, tmp_path):
    pytest.importorskip("tokenizers")
    folder = write_model(tmp_path)
    expected, lengths = reference_logits(folder, [i % 256 for i in IDS]), np.array([3, 18, 9])
    make = runpy.run_path(str(ROOT / "examples" / "batched.py"))["Decoder"]
    decoder, ids = make(folder, 3, 32, "float16", library.name), np.array(IDS) % 256
    padded = np.where(np.arange(18) < lengths[:, None], ids[:18], 7)
    first = decoder.logits(padded, [0, 0, 0], lengths - 1)
    second = decoder.logits(ids[lengths, None], lengths, [0, 0, 0])
    for logits, positions in (first, lengths - 1), (second, lengths):
        for row, position in zip(logits, positions, strict=True):
            cuqmv.testing.assert_snr(row, expected[position], 25)

    prompts = [ids[:length].tolist() for length in lengths]
    whole = decoder.generate(prompts, 5)
    stop = whole[1][2]
    cut = [text[: text.index(stop)] if stop in text else text for text in whole]
    assert decoder.generate(prompts, 5, [stop]) == cut != whole


def test_the_batched_command(library, small_model):
    pytest.importorskip("tokenizers")
    options = "--tokens", "3", "--device", library.name.partition(":")[0]
    output = run("batched.py", small_model, "The old", "One, two, three", *options)
    assert re.fullmatch(r".The old.{2,}\n.One, two, three.{2,}\n", output)


@pytest.fixture(scope="module")
def layers():
    return runpy.run_path(str(ROOT / "examples" / "tensor_parallel.py"))["make_layers"](256, 2048)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("name", ["MLP", "mixture"])
def test_the_ranks_shares_add_up(device, layers, name, ranks):
    layer, x = layers[name], gaussian((4, 256), FLOAT16)
    shares = [layer.share(r, ranks, device)(device.upload(x), device.xp) for r in range(ranks)]
    cuqmv.testing.assert_snr(sum(np.float32(to_numpy(y)) for y in shares), layer(x, np), 60)


@pytest.mark.parametrize("gpu", GPUS[:1], indirect=True)
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_tensor_parallel_through_nccl(gpu, ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = run("tensor_parallel.py", f"--port={port}", f"--ranks={ranks}", "--one-gpu")
    found = re.findall(rf"rank (\d) of {ranks}: ([\d.]+|inf) dB against the whole (\w+)", output)
    assert sorted((int(rank), name) for rank, snr, name in found if float(snr) > 60) == [
        (rank, name) for rank in range(ranks) for name in ("MLP", "mixture")
    ], output
