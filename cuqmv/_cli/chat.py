"""`cuqmv chat`."""

import re
import secrets
import signal
import sys
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from typing import Any

import cuqmv
from cuqmv._cli.flags import Flags, Message, said
from cuqmv._cli.reply import Reply
from cuqmv._cli.terminal import Bars, complain, note
from cuqmv._cli.thinking import as_message

_HELP = (
    "/clear starts again, /think on or off switches thinking, and /exit leaves.",
    "Ctrl-C ends a reply, and Alt-Enter starts a new line.",
)


def run(**options: Any) -> None:
    (flags := Flags(**options)).check()
    with closing(Bars()) as bars:
        conversation, failures = _Conversation(flags.load(bars), flags), 0
        for text in _typed() if sys.stdin.isatty() else _piped():
            if text.strip() == "/exit":
                break
            try:
                conversation.take(text)
            except (ValueError, MemoryError) as error:
                complain(str(error))
                failures += 1
    if failures and not sys.stdin.isatty():
        raise ValueError(f"{failures} of the lines failed")


class _Conversation:
    def __init__(self, model: "cuqmv.models.Model", flags: Flags) -> None:
        self._model, self._flags = model, flags
        self._turns: list[tuple[Message, Message]] = []
        self._sampling = flags.sampling(model.sampling | {"seed": secrets.randbelow(10**9)})
        # Bad settings, or a missing template, should show before anything is typed.
        flags.check_template(model)
        most = 1 if flags.max_tokens is None else min(flags.max_tokens, 1)
        model.generate([0], max_tokens=most, speculate=flags.speculate, **self._sampling).close()
        settings = self._sampling | {"context": model.context}
        note(", ".join(f"{name.replace('_', '-')} {value}" for name, value in settings.items()))

    def take(self, text: str) -> None:
        """A command, or else the user's next message."""
        match text.split():
            case []:
                pass
            case ["/clear"]:
                self._turns.clear()
                note("The conversation is cleared.")
            case ["/think", "on" | "off" as switch]:
                flags = Flags(**vars(self._flags) | {"think": switch == "on"})
                flags.check_template(self._model)
                self._flags = flags
                note(f"Thinking is {switch}.")
            case [word] if re.fullmatch(r"/(\w+|\?)", word) and sys.stdin.isatty():
                note(*_HELP)
            case _:
                self._answer(said(text))

    def _answer(self, question: Message) -> None:
        reply = Reply(self._model, self._flags, is_chat=True)
        usual = signal.signal(signal.SIGINT, reply.interrupt)
        try:
            reason = reply.write(self._fit(question), self._sampling)
        finally:
            signal.signal(signal.SIGINT, usual)
        if reply.pieces or reason != "interrupt":
            self._turns.append((question, as_message(reply.pieces)))
        if "seed" in self._sampling:  # The same question, asked again, gets another answer.
            self._sampling["seed"] = (self._sampling["seed"] + 1) % 2**64

    def _fit(self, question: Message) -> list[int]:
        """The ids that ask for a reply, without the oldest turns if it would have no room."""
        turns, context, wanted = self._turns, self._model.context, self._flags.max_tokens

        def without(count: int) -> list[int]:
            return self._flags.chat_ids(self._model, [*chain(*turns[count:]), question])

        limit = context - (context // 4 if wanted is None else min(wanted, context // 2))
        if len(ids := without(0)) <= limit:
            return ids
        if (alone := len(without(len(turns)))) > context:
            raise ValueError(
                f"the message needs {alone} tokens, but the context holds {context}; it is left "
                "out, so shorten it or give a longer --context"
            )
        # Each drop makes the model read the rest again, so it frees room for several turns.
        limit -= context // 8
        count = bisect_left(range(len(turns)), True, key=lambda n: len(without(n)) <= limit)
        if count:
            oldest = "the oldest turn is" if count == 1 else f"the {count} oldest turns are"
            note(f"The context of {context} tokens is nearly full, so {oldest} dropped.")
        del turns[:count]
        return without(0)


def _piped() -> Iterator[str]:
    """Each line is a turn."""
    for line in sys.stdin:
        yield line.removeprefix("\N{BYTE ORDER MARK}").rstrip("\r\n")


def _typed() -> Iterator[str]:
    """A terminal marks a pasted text as such, so its lines come as one turn."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    note(*_HELP)
    while True:
        try:
            yield editor.prompt()
        except KeyboardInterrupt:
            note("/exit or Ctrl-D leaves.")
        except EOFError:
            return
