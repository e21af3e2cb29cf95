"""The programs in examples/."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv.testing import snr_db
from examples.llama import Llama
from tests.conftest import ROOT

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


def reference_logits(folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)).float()
    for name, tensor in cuqmv.load(folder, device="cpu").items():
        dense = tensor.astype(FLOAT32) if hasattr(tensor, "dtype") else cuqmv.dequantize(tensor)
        model.get_parameter(name).data.copy_(torch.tensor(dense))
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def check_logits(folder, device):
    """A prompt that takes the GEMM, and then single tokens."""
    model = Llama(folder, device=device.name, length=len(IDS))
    pieces = np.split(np.array(IDS), range(20, len(IDS)))
    logits = np.vstack([to_numpy(model.forward(device.upload(ids))) for ids in pieces])
    rows = list(map(snr_db, logits, reference_logits(folder)))
    assert min(np.median(rows[:20]), np.median(rows[20:])) >= 40


def test_logits_against_transformers(library, small_model):
    check_logits(small_model, library)


def test_biases_an_untied_head_and_llama_3s_rotation(library, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 2, "head_dim": 80}
    config = transformers.LlamaConfig(
        **sizes,
        vocab_size=4000,
        num_hidden_layers=2,
        attention_bias=True,
        mlp_bias=True,
        rope_parameters=rope,
    )
    torch.manual_seed(0)
    state = {
        n: torch.randn_like(t) / 6 + ("norm" in n)
        for n, t in transformers.LlamaForCausalLM(config).state_dict().items()
    }
    config.save_pretrained(tmp_path)
    cuqmv.save(path := tmp_path / "model.safetensors", state)
    cuqmv.save(path, cuqmv.load(path, device="cpu", format="int6"))
    check_logits(tmp_path, library)


def test_decoding_picks_what_the_whole_text_would(library, small_model):
    model = Llama(small_model, device=library.name, length=40)
    written = list(islice(model.generate(IDS[:5]), 12))
    model.position[...] = 0
    logits = to_numpy(model.forward(library.upload(np.array(IDS[:5] + written))))[4:-1]
    assert (logits.max(1) - logits[range(12), written] < 0.1).all()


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
