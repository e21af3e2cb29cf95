"""Writing one text. It goes to stdout as it comes, and its status line to stderr."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from typing import Any

from rich.style import Style

import cuqmv
from cuqmv._cli.flags import Flags
from cuqmv._cli.terminal import console, note, prose
from cuqmv._cli.thinking import Piece, divide

_ENDINGS = {
    "stop": "the model ended its text",
    "stop string": "ended at a stop string",
    "length": "cut off at --max-tokens",
    "context": "cut off by the full context",
    "interrupt": "interrupted",
}
_PROMPT_END = 32  # So many tokens hold any tag that opens the thinking.


class Reading:
    """The text that follows a prompt, up to a stop string.

    Once its pieces have been read, it has taken `count` tokens, and `is_stopped` says whether a
    stop string has ended it.
    """

    def __init__(
        self, model: "cuqmv.models.Model", prompt: list[int], stop: list[str], is_chat: bool
    ) -> None:
        self._tokenizer, self._stop, self._is_chat = model.tokenizer, stop, is_chat
        self._prompt = prompt
        self.count, self.is_stopped = 0, True

    def pieces(self, tokens: Iterable[int]) -> Iterator[Piece]:
        tokenizer, end = self._tokenizer, self._prompt[-_PROMPT_END:]
        continues = not self._is_chat and any(tokenizer.stream(end, continues=True))
        text = tokenizer.stream(self._counted(tokens), self._stop, continues=continues)
        return divide(text, tokenizer.decode(end)) if self._is_chat else map(Piece, text)

    def _counted(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            self.count += 1
            yield token
        self.is_stopped = False


class Reply:
    def __init__(self, model: "cuqmv.models.Model", flags: Flags, is_chat: bool) -> None:
        self._model, self._flags, self._is_chat = model, flags, is_chat
        self._times: list[float] = []
        self._is_interrupted = False
        self.pieces: list[Piece] = []

    def interrupt(self, *_: object) -> None:
        """A handler of Ctrl-C. The reply ends between two tokens, which leaves the model sound.

        A second Ctrl-C does not wait for that, and so it ends the program.
        """
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True

    def write(self, ids: list[int], sampling: dict[str, Any]) -> str:
        """Gives the reason why the text has ended, as a key of _ENDINGS."""
        model, flags, start = self._model, self._flags, time.perf_counter()
        most = model.context + 1 - len(ids)  # The last token needs no place in the cache.
        most = most if flags.max_tokens is None else min(most, flags.max_tokens)
        tokens = model.generate(ids, max_tokens=most, speculate=flags.speculate, **sampling)
        reading = Reading(model, ids, flags.stop, self._is_chat)
        with closing(tokens):
            timed = self._timed(tokens)
            first = [*islice(timed, 1)]  # Progress bars come before any text.
            self._show([] if self._is_chat else ids, reading.pieces(chain(first, timed)))
        reason = "stop string" if reading.is_stopped else tokens.reason or "interrupt"
        if reason == "length" and reading.count != flags.max_tokens:
            reason = "context"

        times, status = self._times, f"{len(self._times)} tokens on {model.device}"
        if len(times) > 1:
            status += f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
        if tokens.drafted:
            status += f", {len(times) / tokens.rounds:.2f} tokens a round"
            status += f" ({tokens.accepted} of {tokens.drafted} drafts accepted)"
        if times:
            status += f"; the first came after {times[0] - start:.2f} s"
        note(f"{status}; {_ENDINGS[reason]}")
        return reason

    def _timed(self, tokens: Iterator[int]) -> Iterator[int]:
        while not self._is_interrupted and (token := next(tokens, None)) is not None:
            self._times.append(time.perf_counter())
            yield token

    def _show(self, prompt: list[int], pieces: Iterator[Piece]) -> None:
        out, last = console(), Piece("")
        dim = Style(dim=bool(out.color_system) or None)
        print(prose("".join(self._model.tokenizer.stream(prompt)), out), end="")
        try:
            for piece in pieces:
                self.pieces.append(piece)
                if piece.is_thinking != last.is_thinking:
                    label = "[Thinking]" if piece.is_thinking else "[Answer]"
                    gap = "" if not last.text else "\n" if last.text.endswith("\n") else "\n\n"
                    print(gap + dim.render(label))
                text, last = prose(piece.text, out), piece
                print(dim.render(text) if piece.is_thinking else text, end="", flush=True)
        finally:
            print(flush=True)
