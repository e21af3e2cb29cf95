"""The `cuqmv` command."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from cuqmv import FORMATS, __version__
from cuqmv._cli import batch, chat, demo, generate, info, inspect, quantize
from cuqmv._cli.flags import add_flags
from cuqmv._cli.terminal import complain

_MODEL = "a GGUF or safetensors file, a folder, or a Hugging Face name such as owner/name:Q4_K_M"
_FORMATS = (*FORMATS, "q4_k_m", "q5_k_m")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        complain(f"{message} (see {self.prog} --help)")
        sys.exit(2)


def main(arguments: list[str] | None = None) -> int:
    options = vars(_make_parser().parse_args(arguments))
    try:
        with _signals_as_exits(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            options.pop("run", demo.run)(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `cuqmv inspect | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        complain(str(error))
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


@contextmanager
def _signals_as_exits() -> Iterator[None]:
    """Left alone, these signals end Python at once, and a half-written file would stay."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cuqmv", description="Multiply activations by packed low-bit weights.")
    parser.add_argument("--version", action="version", version=f"cuqmv {__version__}")
    add = parser.add_subparsers(title="commands").add_parser

    command = add("demo", help="print accuracy and time for M = 1 to 4 (the default)")
    command.add_argument("file", nargs="?", metavar="PATH", help=f"{_MODEL}; or random weights")
    command.set_defaults(run=demo.run)

    command = add("generate", help="continue a text, or many, with a language model")
    argument = command.add_argument
    argument("path", metavar="MODEL", help=_MODEL)
    # With nargs="?", argparse would take no prompt that comes after a flag.
    argument("prompt", metavar="[PROMPT]", help="default: standard input").required = False
    argument("--file", "-f", help="read the prompt from this file")
    argument("--chat", action="store_true", help="take a prompt as a user's message")
    argument("--prompts", metavar="FILE", help="run a prompt for each line, and write JSON lines")
    argument("--sequences", type=int, metavar="N", help=f"at once (default: {batch.SEQUENCES})")
    add_flags(command, _FORMATS, f"{generate.MAX_TOKENS}; with --chat, {generate.MAX_CHAT_TOKENS}")
    command.set_defaults(run=generate.run)

    command = add("chat", help="talk with a language model, which samples as its files say")
    command.add_argument("path", metavar="MODEL", help=_MODEL)
    add_flags(command, _FORMATS, "no limit")
    command.set_defaults(run=chat.run)

    command = add("inspect", help="list a model's tensors, their formats, and what is unsupported")
    command.add_argument("path", metavar="PATH", help=_MODEL)
    command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    command.set_defaults(run=inspect.run)

    command = add("quantize", help="quantize a model's float matrices, and save it")
    command.add_argument("source", metavar="IN", help=_MODEL)
    command.add_argument(
        "target",
        metavar="OUT",
        help="a folder for the whole model; or a .safetensors or .gguf file",
    )
    command.add_argument("--format", required=True, type=str.lower, choices=_FORMATS)
    command.add_argument("--group-size", type=int, help="of the int formats (default: 128)")
    command.add_argument(
        "--symmetric", action="store_true", default=None, help="of the int formats"
    )
    command.add_argument("--device", help="where to work (default: a GPU if there is one)")
    command.set_defaults(run=quantize.run)

    add("info", help="print the GPU, driver, CuPy and NVRTC").set_defaults(run=info.run)
    add("check", help="test every kind of kernel on this GPU, and print a report").set_defaults(
        run=_check
    )
    return parser


def _check() -> None:
    from cuqmv._cli import check  # It needs ml_dtypes, which takes long to import.

    check.run()
