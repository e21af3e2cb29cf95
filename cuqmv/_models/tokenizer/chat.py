"""From messages to the ids that ask for a reply."""

import json
from typing import Any

from cuqmv._models.tokenizer.budget import LimitError
from cuqmv._models.tokenizer.markers import Markers, Mask, any_of
from cuqmv._models.tokenizer.messages import (
    REASONING,
    Message,
    check_messages,
    check_tools,
    fit,
    plain,
)
from cuqmv._models.tokenizer.template import Template
from cuqmv._models.tokenizer.vocabulary import Vocabulary

# transformers acts on these itself, so a template would ignore them in silence.
_NOT_VARIABLES = "continue_final_message", "chat_template"
_SAMPLE_ROLES = "system", "user", "assistant", "user"
_OWN_ROLES = "system", "developer", "assistant", "model"


class Chat:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._templates = {name: Template(text) for name, text in vocabulary.templates.items()}
        self._defaults: dict[str, Any] = {
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        self._defaults |= vocabulary.words
        sample = self._sample()
        self._written = "\n".join(
            [*vocabulary.templates.values(), *vocabulary.words.values(), sample]
        )
        self._markers = markers = Markers(vocabulary, self._written)
        # The program's and the model's own texts hold tokens such as <think> by right. But a
        # model can be made to repeat a user's words, so they too must not be able to open a turn.
        openers = set()
        for role in "system", "user":
            for before in sample.split(f"{role}sample")[:-1]:
                openers.update(markers.pattern.findall(before)[-1:])
        harmless = {word for word, token in markers.tokens.items() if not token.special} - openers
        self._kept_in_own = any_of(markers.plain_tags | harmless)
        self._kept = any_of(markers.plain_tags)

    def encode(self, messages: Any, tools: Any, options: dict[str, Any]) -> list[int]:
        messages, tools = check_messages(messages), check_tools(tools)
        for name in options.keys() & _NOT_VARIABLES:
            if options[name]:
                raise TypeError(f"{name} is not supported; options must be template variables")
        given = {name: plain(value, name) for name, value in options.items()} | {"tools": tools}
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise ValueError("tools is None, but the model's only chat template is for tools")
        template = self._templates[name]

        def render(variables: dict[str, Any]) -> str:
            return template.render(self._defaults | variables)

        given["messages"] = fit(messages, lambda each: render(given | {"messages": each}))
        used = json.dumps(given, ensure_ascii=False, skipkeys=True, default=lambda _: None)
        mask = Mask(self._markers, used.replace("\\\\", "\\") + self._written)
        light, thorough = (self._masked(given, mask, each) for each in (False, True))
        text = render(light)
        # The light mask leaves an ordinary chat as it is. The thorough one could mislead a
        # template that reads its texts, so it serves only where the markers then differ.
        if light != thorough:
            safe = render(thorough)
            text = text if self._markers.count(safe) == self._markers.count(text) else safe
        text.encode()  # A template can write a lone surrogate.
        ids, opening = self._markers.encode(text, mask), self._vocabulary.opening
        return opening + ids if self._vocabulary.opens_chats and ids[:1] != opening else ids

    def _masked(self, given: dict[str, Any], mask: Mask, thorough: bool) -> dict[str, Any]:
        def field(message: Message, key: str) -> Any:
            is_own = message["role"] in _OWN_ROLES and key in ("content", *REASONING)
            if key == "role" and message["role"].isalpha():  # Templates make markers of roles.
                return message["role"]
            return mask.apply(message[key], self._kept_in_own if is_own else self._kept, thorough)

        masked = {"messages": [{key: field(m, key) for key in m} for m in given["messages"]]}
        for name, value in given.items():
            if name != "messages":
                is_token = name.endswith("_token")
                masked[name] = value if is_token else mask.apply(value, self._kept, thorough)
        return masked

    def _sample(self) -> str:
        """What the template writes round made-up messages, or nothing if it refuses them."""
        template = next(iter(self._templates.values()))
        for roles in _SAMPLE_ROLES, _SAMPLE_ROLES[1:]:
            messages = [{"role": role, "content": f"{role}sample"} for role in roles]
            try:
                return template.render(self._defaults | {"messages": messages})
            except LimitError:
                raise
            except ValueError:
                continue
        return ""
