"""One rule says which tokens end a text."""

import sys
from pathlib import Path

import pytest

import cuqmv
from cuqmv._checkpoints.end_tokens import end_tokens
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.tools.settings import Settings
from tests.support.vocabularies import NORMAL, gguf_settings, write_files


@pytest.mark.parametrize(
    ("words", "keys", "wanted"),
    [
        ("a b c", {"eot_token_id": 257, "eom_token_id": 258}, "a b c"),
        ("a <|im_end|> <|im_start|> <end_of_turn> </s>", {}, "a <|im_end|> <end_of_turn> </s>"),
        (
            "a <|fim_prefix|> <|fim_pad|> <reponame> <|file_sep|>",
            {},
            "a <|fim_pad|> <reponame> <|file_sep|>",
        ),
        ("a b <|fim_pad|>", {"fim_pad_token_id": 257}, "a b"),
        ("a <|end|> <|call|>", {}, "a <|end|> <|call|>"),
        ("a <|end|> <|call|> <|return|>", {}, "a <|call|> <|return|>"),
        ("a <|end|> <|calls|> <|flush|>", {}, "a <|calls|> <|flush|>"),
        ("a </s> <|tool_response>", {}, "a <|tool_response>"),
        ("a", {"eos_token_id": None}, "<0x02>"),
        ("a", {"eos_token_id": 999}, "<0x02>"),
    ],
)
def test_a_gguf_ends_where_llama_cpp_does(words, keys, wanted):
    words = dict.fromkeys(words.split(), NORMAL)
    settings = gguf_settings(words, "llama", **({"eos_token_id": 256} | keys))
    tokens = settings.names("tokenizer.ggml.tokens")
    assert [tokens[id] for id in sorted(end_tokens(settings, Path()))] == wanted.split()


END = {"eos_token": "<end>"}
TURNS = {"<|end|>": 2, "<|return|>": 3, "<|call|>": 4, "<turn|>": 5}
VOCABULARY = {"model": {"vocab": {"<end>": 7, "</s>": 8}}}


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({}, {1}),
        ({"generation_config": {"eos_token_id": [2, 3]}}, {2, 3}),
        ({"generation_config": {"temperature": 1}}, {1}),
        ({"config": {"text_config": {"eos_token_id": [4]}}}, {4}),
        ({"tokenizer_config": END | {"added_tokens_decoder": {"5": {"content": "<end>"}}}}, {1, 5}),
        ({"special_tokens_map": END, "added_tokens": {"<end>": 6}}, {1, 6}),
        ({"tokenizer_config": END, "tokenizer": VOCABULARY}, {1, 7}),
        ({"config": {"model_type": "gpt_oss"}, "added_tokens": TURNS}, {3, 4}),
        (
            {"config": {"model_type": "gemma4_text", "eos_token_id": 1}, "added_tokens": TURNS},
            {1, 5},
        ),
        ({"tokenizer_config": END, "tokenizer": {"model": {"vocab": [["<end>", 0]]}}}, {0, 1}),
        (
            {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer"}, "tokenizer": VOCABULARY},
            {1, 8},
        ),
    ],
)
def test_a_folder_needs_no_extra_for_its_ends(tmp_path, monkeypatch, files, wanted):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    settings = write_files(tmp_path, **({"config": {"eos_token_id": 1}} | files))
    assert end_tokens(settings, tmp_path) == wanted


def test_a_single_file_keeps_its_own(tmp_path):
    write_files(tmp_path, generation_config={"eos_token_id": 2})
    (tmp_path / "one.safetensors").touch()
    settings = Settings(File(tmp_path / "one.safetensors"), {"eos_token_id": [3, 4]})
    assert end_tokens(settings, tmp_path) == {2, 3, 4}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"generation_config": {"eos_token_id": ["2"]}}, "eos_token_id is '2'"),
        ({"tokenizer_config": {"eos_token": {"content": 1}}}, "a token is"),
        ({"tokenizer_config": END, "added_tokens": {"<end>": -1}}, "id is -1"),
        ({"tokenizer_config": END, "tokenizer": {"added_tokens": [1]}}, "damaged"),
    ],
)
def test_bad_files(tmp_path, files, message):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        end_tokens(write_files(tmp_path, **files), tmp_path)
