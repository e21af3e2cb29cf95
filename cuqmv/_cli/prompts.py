"""Reading prompts from files, and turning them into ids."""

import json
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import cuqmv
from cuqmv._cli.flags import Flags, said

Prompt = dict[str, Any]  # It has a `prompt` or `messages`, or else an `error`.
_KEYS = "id", "prompt", "messages", "seed"


def read_text(path: str) -> str:
    """`-` is standard input. A byte-order mark and Windows' line ends are no part of the text."""
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        name = "standard input" if path == "-" else repr(path)
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {name} is not UTF-8; convert the text to that") from error


def read_prompts(path: str) -> list[Prompt]:
    """Lines of text or of JSON, or a JSON list. A bad line gives an error in its own place."""
    text = read_text(path)
    if isinstance(listed := _parsed(text), list):
        return [_prompt(each) for each in listed]
    lines = [line for line in text.split("\n") if line.strip()]
    is_json = path.lower().endswith((".json", ".jsonl", ".ndjson"))
    if is_json or (lines and isinstance(_parsed(lines[0]), dict)):
        return [_prompt(_parsed(line)) for line in lines]
    return [{"prompt": line} for line in lines]


def encode(model: "cuqmv.models.Model", flags: Flags, prompt: Prompt) -> list[int]:
    if "error" in prompt:
        raise ValueError(prompt["error"])
    if "messages" in prompt or flags.chat:
        messages = prompt["messages"] if "messages" in prompt else [said(prompt["prompt"])]
        ids = flags.chat_ids(model, messages)
    elif not (ids := model.tokenizer.encode(prompt["prompt"])):
        raise ValueError("the prompt is empty, and this model has no token to start a text")
    if len(ids) > model.context:
        raise ValueError(
            f"the prompt has {len(ids)} tokens, but the context holds {model.context}; shorten "
            "it, or give a longer --context"
        )
    return ids


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _prompt(value: Any) -> Prompt:
    value = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        return {"error": "it is not a JSON string or object"}
    own = {key: value[key] for key in _KEYS if value.get(key) is not None}
    for key in value.keys() - _KEYS:  # Python shows each warning only once.
        warnings.warn(f"the key {key!r:.80} of the prompts is ignored", stacklevel=1)
    if isinstance(own.get("prompt"), str) == isinstance(own.get("messages"), list):
        return own | {"error": 'it must have a string as "prompt", or else a list as "messages"'}
    if type(seed := own.get("seed", 0)) is not int or not 0 <= seed < 2**64:
        return own | {"error": f"its seed is {seed!r:.80}; it must be from 0 to 2**64 - 1"}
    return own
