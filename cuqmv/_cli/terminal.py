"""Printing text that came from files."""

from rich.console import Console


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
