"""Printing text that came from files."""

import unicodedata

from rich.console import Console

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
