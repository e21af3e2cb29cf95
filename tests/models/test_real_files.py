"""GGUFs from llama.cpp's converter, with the answers of transformers and llama-tokenize."""

import json

import numpy as np
import pytest

import cuqmv
from tests.support.models import check_rows, logits_in_chunks, worst_db


@pytest.fixture(params=["llama", "mistral", "qwen2", "qwen3", "qwen3moe"])
def path(request, data):
    return data / "models" / f"{request.param}.gguf"


def test_logits_and_greedy_tokens(device, path):
    model, right = cuqmv.models.load(path, device=device), np.load(path.with_suffix(".npz"))
    singly = range(74 if device.name == "emulator" else 1, 80)
    for cuts in [], singly, [1, 4, 21, 23, 32, 76]:
        check_rows(logits_in_chunks(model, right["ids"], cuts), right["logits"], model.device)
    for speculate in 0, 3:
        tokens = model.generate(right["ids"][:8], max_tokens=16, speculate=speculate)
        assert list(tokens) == right["greedy"].tolist()


def test_the_tokenizer_and_the_chat_template(path):
    manifest = json.loads(path.with_name("manifest.json").read_text())
    (right,) = (model for model in manifest["models"] if model["name"] == path.stem)
    tokenizer = cuqmv.models.load(path, device="cpu").tokenizer
    for each in [*right["texts"], right["chat"]]:
        assert tokenizer.encode(each["text"], bos=False) == each["ids"]
        assert tokenizer.decode(each["ids"]) == each["text"]
    for each in right["texts"][:-1]:  # The last has special tokens.
        assert "".join(tokenizer.stream(each["ids"])) == each["text"]
    assert tokenizer.chat(right["chat"]["messages"]) == right["chat"]["ids"]
    assert tokenizer.encode("") == {"llama": [570], "mistral": [1]}.get(path.stem, [])
    assert "\ufffd" in "".join(tokenizer.stream(np.random.default_rng(0).integers(0, 500, 2000)))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_gguf_that_was_saved_again(path, tmp_path, fuse):
    tensors, right = (
        cuqmv.load(path, device="cpu", fuse=fuse, stack_experts=fuse),
        np.load(path.with_suffix(".npz")),
    )
    cuqmv.save(tmp_path / "saved.safetensors", tensors, metadata=tensors.metadata)
    model = cuqmv.models.load(tmp_path, device="cpu")
    assert worst_db(model.forward(right["ids"]), right["logits"]) > 80
    assert model.tokenizer.decode(model.tokenizer.encode("a river", bos=False)) == "a river"
