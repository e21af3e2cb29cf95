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
from cuqmv._cli import demo, generate, info, inspect, quantize
from cuqmv._cli.terminal import console, plain

_MODEL = "a GGUF or safetensors file, an index of shards, or a folder"
_FORMATS = (*FORMATS, "q4_k_m", "q5_k_m")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message} (see {self.prog} --help)")
        sys.exit(2)


def main(arguments: list[str] | None = None) -> int:
    options = vars(_make_parser().parse_args(arguments))
    try:
        with _signals_as_exits(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            options.pop("run", demo.run)(**options)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `cuqmv inspect | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, RuntimeError, MemoryError, OSError) as error:
        _complain(str(error))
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


def _complain(message: str) -> None:
    print(plain(f"cuqmv: {message}", console(stderr=True)), file=sys.stderr)


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="cuqmv", description="Multiply activations by packed INT4/5/6 weights.")
    parser.add_argument("--version", action="version", version=f"cuqmv {__version__}")
    add = parser.add_subparsers(title="commands").add_parser

    command = add("demo", help="print accuracy and time for M = 1 to 4 (the default)")
    command.add_argument("file", nargs="?", metavar="PATH", help=f"{_MODEL}; or random weights")
    command.set_defaults(run=demo.run)

    command = add("generate", help="continue a text with a language model")
    _add_model_arguments(command, max_tokens=256)
    command.add_argument("prompt", metavar="PROMPT")
    command.set_defaults(run=generate.run)

    command = add("chat", help="talk with a language model, a line at a time")
    _add_model_arguments(command, max_tokens=2048)
    command.add_argument("--system", help="a system message")
    command.set_defaults(run=generate.chat)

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


def _add_model_arguments(command: argparse.ArgumentParser, max_tokens: int) -> None:
    add = command.add_argument
    add("path", metavar="MODEL", help=f"{_MODEL}; or a Hugging Face name")
    add("--max-tokens", type=int, default=max_tokens, help="to write (default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="default: 0, for the likeliest token")
    add("--top-k", type=int, help="draw from so many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, help="draw from those that hold this probability")
    add("--seed", type=int, default=0, help="default: 0")
    add("--speculate", type=int, default=0, help="guess up to 3 tokens from the text so far")
    add("--context", type=int, help="the most tokens in all (default: the trained length)")
    add("--format", type=str.lower, choices=_FORMATS, help="for float matrices (default: 16 bits)")
    add("--device", help="default: a GPU if there is one")
