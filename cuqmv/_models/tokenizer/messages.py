"""A chat's arguments as plain data, with each content in a form that the template can write."""

import json
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from jinja2 import StrictUndefined

from cuqmv._models.tokenizer.budget import LimitError

Message = dict[str, Any]
Render = Callable[[list[Message]], str]
REASONING = "reasoning_content", "thinking", "reasoning"  # Templates differ in which they read.
_DEEPEST = 64
_MEDIA = "image", "audio", "video", "file"


def plain(value: Any, name: str, depth: int = 0) -> Any:
    """A copy made of JSON's types, since a template could call the methods of any other object."""
    if depth > _DEEPEST:
        raise ValueError(f"{name} is nested too deeply; the limit is {_DEEPEST} levels")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return value.encode().decode()  # A lone surrogate gets Python's own error.
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain(k, name, depth + 1): plain(v, name, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each, name, depth + 1) for each in value]
    # A field that the template never reads may hold anything.
    return StrictUndefined(f"{name} holds a {type(value).__name__}, which is no JSON")


def check_messages(messages: Any) -> list[Message]:
    if not _lists_dicts(messages) or not all(isinstance(m.get("role"), str) for m in messages):
        raise TypeError(
            f"messages is {messages!r:.80}; it must list dicts with a role and a content"
        )
    checked = []
    for given in messages:
        # Templates expect a field to be absent where an API gives None.
        message = {k: v for k, v in plain(given, "messages").items() if v is not None}
        if "content" in message:
            _check_content(message["content"], given["content"], message["role"])
        if thoughts := [message[key] for key in REASONING if key in message]:
            message = {"thinking": thoughts[0]} | message | {"reasoning_content": thoughts[0]}
        checked.append(message)
    return checked


def check_tools(tools: Any) -> Any:
    if tools is not None and not _lists_dicts(tools):
        raise TypeError(f"tools is {tools!r:.80}; it must list JSON schemas as dicts, or be None")
    return None if tools is None else plain(list(tools), "tools")


def _lists_dicts(value: Any) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_list and all(isinstance(each, Mapping) for each in value)


def _check_content(content: Any, given: Any, role: str) -> None:
    try:
        json.dumps(content)
    except TypeError:
        raise TypeError(
            f"a content is {given!r:.80}; it must be text, a list of parts, JSON data or None"
        ) from None
    for part in content if isinstance(content, list) else []:
        kind = str(part.get("type", "")) if isinstance(part, dict) else ""
        if kind == "text" and not isinstance(part.get("text"), str):
            raise TypeError(f"a part is {part!r:.80}; its text must be a string")
        if role not in ("tool", "ipython") and kind.removeprefix("input_").startswith(_MEDIA):
            raise ValueError(f"a part has the type {kind!r:.80}, but the model reads only text")


def fit(messages: list[Message], render: Render) -> list[Message]:
    """Contents stay as they are if the template takes them. Otherwise they become strings.

    A template that does not expect a form raises, drops the content or prints Python's repr of
    it. Only a trial shows which.
    """
    absent = {i for i, m in enumerate(messages) if "content" not in m}
    others = {i for i, m in enumerate(messages) if not isinstance(m.get("content", ""), str)}
    if absent:
        filled = _as_text(messages, absent)
        bare, empty = (_attempt(render, _as_text(each, others)) for each in (messages, filled))
        if bare is None or (empty is not None and bare.count("None") > empty.count("None")):
            messages = filled
    if not others:
        return messages
    tagged = [_tagged(m, f"part{i}of") if i in others else m for i, m in enumerate(messages)]
    if (text := _attempt(render, tagged)) is None:
        return _as_text(messages, others)
    return _as_text(messages, {i for i in others if not _is_written(tagged[i], f"part{i}of", text)})


def _attempt(render: Render, messages: list[Message]) -> str | None:
    try:
        return render(messages)
    except LimitError:
        raise
    except ValueError:
        return None


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type", "text") in ("text", "input_text", "output_text"):
        part = part.get("text") if "type" in part or len(part) == 1 else None
    return part if isinstance(part, str) else None


def _tagged(message: Message, tag: str) -> Message:
    """Each text part ends in a tag of its own, which shows whether the template wrote it."""
    if not isinstance(message["content"], list):
        return message
    parts = []
    for i, part in enumerate(message["content"]):
        if (text := _text_of(part)) is not None:
            text += f"{tag}{i}x"
            part = text if isinstance(part, str) else part | {"text": text}
        parts.append(part)
    return message | {"content": parts}


def _is_written(message: Message, tag: str, text: str) -> bool:
    content = message["content"]
    parts = content if isinstance(content, list) else []
    if any(repr(each) in text for each in (content, *(p for p in parts if isinstance(p, dict)))):
        return False
    tags = [f"{tag}{i}x" for i, part in enumerate(parts) if _text_of(part) is not None]
    if tags:
        return all(each in text for each in tags)
    return all(leaf in text for leaf in _words(content))


def _words(data: Any) -> list[str]:
    """The values in JSON data that no escaping would change."""
    if isinstance(data, dict):
        data = [value for key, value in data.items() if key != "type"]
    if isinstance(data, list):
        return [word for each in data for word in _words(each)]
    return [str(data)] if type(data) in (str, int) and str(data).isalnum() else []


def _as_text(messages: list[Message], which: set[int]) -> list[Message]:
    return [m | {"content": _flat(m)} if i in which else m for i, m in enumerate(messages)]


def _flat(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, str):
        return content
    is_result = message["role"] in ("tool", "ipython")  # A tool's list of strings is data.
    if isinstance(content, list) and not (is_result and any(type(p) is str for p in content)):
        texts = [text for text in map(_text_of, content) if text is not None]
        if len(texts) == len(content):
            return "".join(texts)
    return json.dumps(content, ensure_ascii=False)
