"""`cuqmv generate` and `cuqmv chat`. The model's text goes to stdout, and all else to stderr."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any

from rich.progress import Progress

import cuqmv
from cuqmv._cli.terminal import console, prose


def run(
    path: str,
    prompt: str,
    format: str | None,
    device: str | None,
    context: int | None,
    **options: Any,
) -> None:
    with closing(_Bars()) as bars:
        model = cuqmv.models.load(
            path, format=format, device=device, context=context, progress=bars
        )
        if not (ids := model.tokenizer.encode(prompt)):
            raise ValueError("the prompt is empty, and this model has no token to start a text")
        _write(model, ids, ids, options)


def chat(
    path: str,
    system: str | None,
    format: str | None,
    device: str | None,
    context: int | None,
    **options: Any,
) -> None:
    with closing(_Bars()) as bars:
        model = cuqmv.models.load(
            path, format=format, device=device, context=context, progress=bars
        )
        messages = [] if system is None else [{"role": "system", "content": system}]
        # Bad settings, or a missing template, should show before anything is typed.
        model.generate(model.tokenizer.chat([*messages, _said("Hello")])[:1], **options)
        for line in _lines():
            ids = model.tokenizer.chat([*messages, _said(line)])
            reply = _write(model, ids, [], options)
            messages += [_said(line), {"role": "assistant", "content": reply}]


def _said(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _write(model: "cuqmv.models.Model", ids: list[int], shown: list[int], options: Any) -> str:
    """Prints the tokens `shown`, and then what follows `ids`. Gives that text."""
    start, times, out, pieces = time.perf_counter(), [], console(), []

    def timed(tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            times.append(time.perf_counter())
            yield token

    tokens = timed(model.generate(ids, **options))
    first = [token] if (token := next(tokens, None)) is not None else []  # Bars come before text.
    try:
        for piece in model.tokenizer.stream(chain(shown, first, tokens)):
            print(prose(piece, out), end="", flush=True)
            pieces.append(piece)
    finally:
        print(flush=True)
    report = f"{len(times)} tokens on {model.device}"
    if len(times) > 1:
        report += f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    if times:
        report += f"; the first came after {times[0] - start:.2f} s"
    print(report, file=sys.stderr)
    return "".join(pieces)


class _Bars:
    """A bar for each task while it lasts. Into a pipe it writes only the task's name."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bar: Progress | None = None

    def __call__(self, what: str, done: int, total: int) -> None:
        if not done:
            self.close()
            if not self._console.is_terminal:
                self._console.print(f"{what}...")
                return
            self._bar = Progress(console=self._console, transient=True, redirect_stdout=False)
            self._bar.add_task(what, total=total)
            self._bar.start()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        if done == total:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
