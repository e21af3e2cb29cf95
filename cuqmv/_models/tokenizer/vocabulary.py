"""A model's tokenizer and chat template, wherever its files keep them."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._checkpoints.tools.settings import Folder, Settings
from cuqmv._models.tokenizer import gguf_vocabulary

_NAMED_TOKENS = "bos", "eos", "unk", "pad"


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    opening: list[int]  # The BOS, if texts start with one.
    template: str | None
    words: dict[str, str]  # What a template may name, such as `eos_token`.


def read(settings: Settings, folder: Path) -> Vocabulary:
    """`settings` are the keys of a GGUF, or else those of config.json."""
    try:
        if settings.get("tokenizer.ggml.model", str, "none") not in ("none", "no_vocab"):
            return _from_gguf(settings)
        if not (folder / "tokenizer.json").exists():
            raise settings.file.error("the model has no tokenizer, and no tokenizer.json beside it")
        return _from_folder(folder)
    except CheckpointError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower.
        problem = quoted(str(error))
        raise settings.file.error(f"the model's tokenizer is damaged: {problem}") from error


def _from_gguf(keys: Settings) -> Vocabulary:
    tokenizer, adds_bos = gguf_vocabulary.build(keys)
    ids = {end: keys.get(f"tokenizer.ggml.{end}_token_id", int, None) for end in ("bos", "eos")}
    words = {f"{end}_token": tokenizer.id_to_token(id) for end, id in ids.items() if id is not None}
    opening = [keys.get("tokenizer.ggml.bos_token_id", int)] if adds_bos else []
    return Vocabulary(tokenizer, opening, keys.as_written.get("tokenizer.chat_template"), words)


def _from_folder(path: Path) -> Vocabulary:
    folder, template = Folder(path), path / "chat_template.jinja"
    description = folder.read("tokenizer.json")
    assert description
    tokenizer = Tokenizer.from_str(json.dumps(description.as_written))
    tokenizer.no_truncation()  # Training scripts leave theirs in the file.
    tokenizer.no_padding()
    sample = tokenizer.encode("a")
    opening = sample.ids[: sample.sequence_ids.index(0)]

    config: dict[str, Any] = {}
    for name in "special_tokens_map.json", "tokenizer_config.json", "chat_template.json":
        if settings := folder.read(name):
            config |= {key: value for key, value in settings.as_written.items() if value}
    found = {f"{name}_token": config.get(f"{name}_token") for name in _NAMED_TOKENS}
    words = {key: w["content"] if isinstance(w, dict) else w for key, w in found.items() if w}
    text = config.get("chat_template")
    if isinstance(text, list):
        text = {each["name"]: each["template"] for each in text}.get("default")
    if template.exists():
        file = File(template)
        text = file.read(0, file.size).tobytes().decode("utf-8-sig")
    return Vocabulary(tokenizer, opening, text, words)


def stream(tokenizer: Tokenizer, ids: Iterable[int]) -> Iterator[str]:
    """tokenizers' own DecodeStream raises if a model writes bytes that are no UTF-8."""
    before: list[int] = []  # A token's leading space depends on whether any came before it.
    held: list[int] = []

    def new_text() -> str:
        return str(tokenizer.decode(before + held)[len(tokenizer.decode(before)) :])

    for id in ids:
        held.append(id)
        if not (text := new_text()).endswith("\N{REPLACEMENT CHARACTER}"):
            yield text
            before, held = held, []
    if held:
        yield new_text()


def render(template: str, messages: Sequence[Mapping[str, Any]], words: dict[str, str]) -> str:
    """With what transformers offers a template, since that is what they are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    offers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime, **words}
    try:
        return environment.from_string(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **offers
        )
    except Exception as error:  # A template can raise anything.
        raise ValueError(f"the model's chat template failed: {quoted(str(error))}") from error


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
