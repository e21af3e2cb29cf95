"""Printing text that came from files, notes and progress."""

import sys
import unicodedata

from rich.console import Console
from rich.progress import Progress, TaskID

# The marks that reorder the text after them.
_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def console(stderr: bool = False) -> Console:
    """It finds no markup in text. Into a pipe it does not cut names up to fit a width."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 1000
    return made


def plain(text: str, to: Console) -> str:
    """With escapes in place of control codes, and of what the terminal cannot show."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown.encode(to.encoding, "backslashreplace").decode(to.encoding)


def prose(text: str, to: Console) -> str:
    """Like `plain`, but it keeps line breaks, tabs, every kind of space, and joiners."""

    def is_control(c: str) -> bool:
        return unicodedata.category(c) == "Cc" or unicodedata.bidirectional(c) in _REORDERING

    shown = "".join(plain(c, to) if is_control(c) and c not in "\n\t" else c for c in text)
    return shown.encode(to.encoding, "backslashreplace").decode(to.encoding)


def note(*lines: str) -> None:
    errors = console(stderr=True)
    errors.out("\n".join(plain(line, errors) for line in lines), style="dim")


def complain(message: str) -> None:
    print(plain(f"cuqmv: {message}", console(stderr=True)), file=sys.stderr)


class Bars:
    """A bar for each task while it lasts. Into a pipe it writes only the task's name."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._progress = Progress(console=self._console, transient=True, redirect_stdout=False)
        self._tasks: dict[str, TaskID] = {}

    def __call__(self, what: str, done: int, total: int) -> None:
        if not self._console.is_interactive:
            if not done:
                self._console.print(f"{what}...")
            return
        if what not in self._tasks:
            self._tasks[what] = self._progress.add_task(what)
        self._progress.update(self._tasks[what], completed=done, total=total)
        self._progress.start()
        if done == total:
            self._progress.remove_task(self._tasks.pop(what))
        if not self._tasks:
            self.close()

    def print(self, line: str) -> None:
        """To stdout. If that is the terminal of the bars, the line goes above them."""
        if self._tasks and sys.stdout.isatty():
            self._console.out(line)
        else:
            print(line, flush=True)

    def close(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()
