"""The `cuqmv` command."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from cuqmv import FORMATS, __version__
from cuqmv._cli import demo, info, inspect, quantize
from cuqmv._cli.terminal import console, plain

_MODEL = "a GGUF or safetensors file, an index of shards, or a folder"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{message} (see {self.prog} --help)")
        sys.exit(2)


def main(arguments: list[str] | None = None) -> int:
    options = vars(_make_parser().parse_args(arguments))
    try:
        with _signals_as_exits():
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

    command = add("inspect", help="list a model's tensors, their formats, and what is unsupported")
    command.add_argument("path", metavar="PATH", help=_MODEL)
    command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    command.set_defaults(run=inspect.run)

    command = add("quantize", help="quantize a model's float matrices, and save it")
    command.add_argument("source", metavar="IN", help=_MODEL)
    command.add_argument("target", metavar="OUT", help="the safetensors file to write")
    command.add_argument("--format", required=True, type=str.lower, choices=FORMATS)
    command.add_argument("--group-size", type=int, help="of the int formats (default: 128)")
    command.add_argument(
        "--symmetric", action="store_true", default=None, help="of the int formats"
    )
    command.add_argument("--device", help="where to work (default: a GPU if there is one)")
    command.set_defaults(run=quantize.run)

    add("info", help="print the GPU, driver, CuPy and NVRTC").set_defaults(run=info.run)
    return parser
