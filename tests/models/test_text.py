"""Tokenizers and templates from folders, and the commands."""

import io
import re
import sys

import pytest

import cuqmv
from cuqmv._cli import main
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


def test_generate(library, folder, capsys):
    options = ["--device", library.name, "--max-tokens", "200", "--temperature", "5"]
    assert main(["generate", str(folder), "[red]a\x1b[2J\n\u200d", *options]) == 0
    text, report = capsys.readouterr()
    assert text.startswith("[red]a\\x1b[2J\n\u200d")
    assert len(text) > 100
    assert not re.search(r"[\0-\10\13-\37]", text)
    assert re.search(rf"(?s)^Loading.*\n200 tokens on {library.name}, [\d.]+ tokens/s", report)
    assert ("Compiling" in report) == (library.name != "cpu")


def test_chat_keeps_the_conversation(folder, capsys, monkeypatch):
    asked, chat = [], cuqmv.models.Tokenizer.chat
    monkeypatch.setattr(cuqmv.models.Tokenizer, "chat", lambda *a: asked.append(a[1]) or chat(*a))
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\n\ntwo\n"))
    assert main(["chat", str(folder), "--system", "S", "--max-tokens", "9", "--device", "cpu"]) == 0
    assert [m["role"] for m in asked[-1]] == ["system", "user", "assistant", "user"]
    assert [m["content"] for m in asked[-1] if m["role"] != "assistant"] == ["S", "one", "two"]
    assert capsys.readouterr().err.count("9 tokens on cpu") == 2


def test_a_full_context_keeps_the_text_so_far(folder, capsys):
    assert main(["generate", str(folder), "abc", "--context", "9", "--device", "cpu"]) == 1
    text, report = capsys.readouterr()
    assert text.startswith("abc")
    assert report.splitlines()[-1].startswith("cuqmv: the context is full")
