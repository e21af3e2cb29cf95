"""The `cuqmv` command."""

import argparse
import sys

from cuqmv import __version__
from cuqmv._cli import demo


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="cuqmv", description="Multiply activations by packed INT4/5/6 weights."
    )
    parser.add_argument("--version", action="version", version=f"cuqmv {__version__}")
    parser.set_defaults(file=None)
    commands = parser.add_subparsers(title="commands")
    command = commands.add_parser(
        "demo", help="print accuracy and time for M = 1 to 4 (the default)"
    )
    command.add_argument(
        "file", nargs="?", metavar="FILE", help="a GGUF file; without one, random weights"
    )
    options = parser.parse_args(arguments)
    try:
        demo.run(options.file)
    except (ValueError, RuntimeError, MemoryError) as error:
        print(f"cuqmv: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
