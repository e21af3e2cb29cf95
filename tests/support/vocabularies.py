"""Tokenizers without a model, from made-up keys and files."""

import json
from pathlib import Path

import pytest

import cuqmv
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.tools.settings import Folder, Settings
from cuqmv.models import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SIZE = 1 << 20


def byte_letters():
    return sorted(pytest.importorskip("tokenizers").pre_tokenizers.ByteLevel.alphabet())


def gguf_settings(words, model="gpt2", template=None, name="", **keys):
    """Ids 0 to 255 are the bytes. `words` follow, and map each text to its type."""
    if model == "gpt2":
        words = dict.fromkeys(byte_letters(), NORMAL) | words
        keys = {"pre": "qwen2", "merges": []} | keys
    else:
        words = {f"<0x{byte:02X}>": BYTE for byte in range(256)} | words
    keys |= {"model": model, "tokens": [*words], "token_type": [*words.values()]}
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    values |= {"general.architecture": "llama", "general.name": name}
    return Settings(File(Path(__file__)), values | {"tokenizer.chat_template": template})


def of_keys(*args, **keys):
    pytest.importorskip("tokenizers")
    return Tokenizer(gguf_settings(*args, **keys), Path(), SIZE)


def of_gguf(path):
    pytest.importorskip("tokenizers")
    return Tokenizer(Settings(File(path), cuqmv.load(path, device="cpu").metadata), Path(), SIZE)


def write_files(folder, **files):
    """Each name gets the ending .json. Gives the settings of config.json."""
    for name, value in ({"config": {"model_type": "llama"}} | files).items():
        text = value.to_str() if hasattr(value, "to_str") else json.dumps(value)
        (folder / f"{name}.json").write_text(text)
    return Folder(folder).read("config.json")


def of_files(folder, **files):
    return Tokenizer(write_files(folder, **files), folder, SIZE)
