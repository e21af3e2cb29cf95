"""llama.cpp's own vectors and templates. CUQMV_LLAMA_CPP names a folder with its source."""

import os
import re
from pathlib import Path

import pytest

import cuqmv
from tests.support.vocabularies import CONTROL, USER_DEFINED, of_gguf, of_keys

SOURCE = os.environ.get("CUQMV_LLAMA_CPP")
BETWEEN = "\n__ggml_vocab_test__\n"
pytestmark = pytest.mark.skipif(not SOURCE, reason="CUQMV_LLAMA_CPP does not name its source")


def files(pattern):
    found = sorted(Path(SOURCE, "models").glob(pattern)) if SOURCE else [Path("none")]
    assert found, f"{SOURCE} has no models/{pattern}"
    return pytest.mark.parametrize("path", found, ids=lambda path: path.stem)


@files("ggml-vocab-*.gguf.inp")
def test_vectors(path):
    tokenizer = of_gguf(path.with_suffix(""))
    if "bert" in path.name:
        with pytest.raises(cuqmv.CheckpointError, match="'bert', which is not supported"):
            tokenizer.encode("a")
        return
    texts = path.read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    for text, line in zip(texts, path.with_suffix(".out").read_text().splitlines(), strict=True):
        ids = [*map(int, line.split())]
        assert tokenizer.encode(text, bos=False) == ids, text
        assert tokenizer.decode(ids) == "".join(tokenizer.stream(ids)) == text


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "a <b> [c]"}}}
WEATHER = {"name": "weather", "description": "Says 'it'.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
CALLS = [{"id": "abcdefghi", "type": "function", "function": CALL}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chats(text):
    talk = [
        said("user", text),
        said("assistant", "<think>\nhm\n</think>\n\nso"),
        said("user", text),
    ]
    used = [said("assistant", "", tool_calls=CALLS, reasoning_content="hm")]
    used += [said("tool", text, tool_call_id="abcdefghi", name="weather")]
    yield talk[:1], {}
    yield [said("system", "Be <brief>. /no_think"), *talk], {"enable_thinking": False}
    yield talk, {"add_generation_prompt": False}
    yield [talk[0], *used], {"tools": TOOLS}


def tokenizer_for(source):
    """Each tag that the template spells is a token, and so is each that it could make of a role."""
    tags = re.findall(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]", source)
    tags += ["<|system|>", "<|user|>", "<|assistant|>"]
    words = {tag: CONTROL if "|" in tag else USER_DEFINED for tag in tags}
    words = {"<s>": CONTROL, "<eos>": CONTROL} | words
    return of_keys(words, template=source, bos_token_id=256, eos_token_id=257), [*words]


@files("templates/*.jinja")
def test_templates_render_as_in_transformers(path):
    peer = pytest.importorskip("transformers.utils.chat_template_utils").render_jinja_template
    source = path.read_text()
    tokenizer, _ = tokenizer_for(source)
    for messages, options in chats(' Is "é" <\\ [1]|2?\n'):
        offered = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "<eos>"}
        try:
            ((text,), _) = peer([messages], chat_template=source, **(offered | options))
        except Exception:
            with pytest.raises(ValueError, match="chat template failed"):
                tokenizer.chat(messages, **options)
        else:
            ids = tokenizer.chat(messages, **options)
            assert re.sub(r"\d\d:\d\d:\d\d", "", tokenizer.decode(ids)) == re.sub(
                r"\d\d:\d\d:\d\d", "", text
            )
            assert ids == tokenizer.encode(tokenizer.decode(ids), bos=False)


def in_halves(words):
    return [{"type": "text", "text": half} for word in words for half in (word[:2], word[2:])]


@files("templates/*.jinja")
def test_no_template_lets_a_text_spell_a_token_or_prints_a_repr(path):
    tokenizer, words = tokenizer_for(path.read_text())
    words = [word for word in words if re.search("[a-zA-Z]", word)]
    harmless = [re.sub(r"[<>\[\]|]", "!", word) for word in words]
    for form in "".join, in_halves:
        for (plain, options), (forged, _) in zip(
            chats(form(harmless)), chats(form(words)), strict=True
        ):
            try:
                wanted = tokenizer.chat(plain, **options)
            except ValueError:
                continue
            ids = tokenizer.chat(forged, **options)
            assert "'type': 'text'" not in tokenizer.decode(ids)
            assert [id for id in ids if id > 255] == [id for id in wanted if id > 255]
