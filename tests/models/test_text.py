"""Tokenizers and templates from folders."""

import sys

import pytest

import cuqmv
from tests.support.models import write_model, write_tokenizer

HELLO = [{"role": "user", "content": "hé"}]


@pytest.fixture
def folder(tmp_path):
    return write_tokenizer(write_model(tmp_path, max_position_embeddings=512))


def tokenizer_of(folder):
    return cuqmv.models.load(folder, device="cpu").tokenizer


def test_a_folders_tokenizer(folder):
    tokenizer = tokenizer_of(folder / "model.safetensors")
    ids = tokenizer.encode("déjà 😀</s>")
    assert ids == [256, *tokenizer.encode("déjà 😀", bos=False), 257]
    assert tokenizer.decode(ids) == "<s>déjà 😀</s>"
    assert list(filter(None, tokenizer.stream(ids))) == list("déjà 😀")
    assert tokenizer.decode(tokenizer.chat(HELLO)) == "<user>hé</s><reply>"
    (folder / "chat_template.jinja").write_text("{{ messages | tojson }}")
    assert '"hé"' in tokenizer.decode(tokenizer_of(folder).chat(HELLO))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "has no chat template"),
        (
            "{{ raise_exception('Roles must alternate') }}",
            "template failed: 'Roles must alternate'",
        ),
        ("{{ messages.__class__.__base__.__subclasses__() }}", "unsafe"),
        ("{% if %}", "template failed"),
    ],
)
def test_bad_templates(folder, template, message):
    with pytest.raises(ValueError, match=message):
        tokenizer_of(write_tokenizer(folder, template)).chat(HELLO)


def test_a_tokenizer_that_is_damaged_or_missing(folder, monkeypatch):
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(cuqmv.CheckpointError, match="tokenizer is damaged"):
        tokenizer_of(folder).encode("a")
    (folder / "tokenizer.json").unlink()
    with pytest.raises(cuqmv.CheckpointError, match="has no tokenizer"):
        tokenizer_of(folder).encode("a")
    monkeypatch.setattr("tokenizers.__version__", "1.0.0rc1")
    with pytest.raises(RuntimeError, match=r"has version 1\.0\.0rc1.*'tokenizers<1'"):
        tokenizer_of(folder).encode("a")
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(RuntimeError, match=r"package tokenizers; .*cuqmv\[models\]"):
        tokenizer_of(folder).encode("a")
