"""JSON from files, within limits that let a damaged one fail at once."""

import json
from typing import Any, NamedTuple

from cuqmv._checkpoints.files import File, quoted

MAX_NESTING = 32


class Limits(NamedTuple):
    bytes: int
    values: int


USUAL = Limits(64 << 20, 2_000_000)
# `save` puts a whole model into one header, with several tensors for each of its matrices.
SAVED = Limits(1 << 30, 64_000_000)


def read_object(
    file: File, start: int = 0, size: int | None = None, limits: Limits = USUAL
) -> dict[str, Any]:
    """A part of the file, or by default all of it."""
    size = file.size if size is None else size
    if size > limits.bytes:
        raise file.error(f"it has {size} bytes of JSON; the limit is {limits.bytes}")
    return parse_object(file, file.read(start, size).tobytes(), limits)


def parse_object(file: File, text: bytes, limits: Limits) -> dict[str, Any]:
    file.check_not_a_pointer(text)
    if count_values(text) > limits.values:
        raise file.error(f"its JSON has too many values; the limit is {limits.values}")
    try:
        # Given bytes, it takes UTF-8 and UTF-16, with or without a byte-order mark.
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise _too_deep(file) from None
    except ValueError as error:
        raise file.error(f"its JSON is damaged ({error})") from error
    if not isinstance(value, dict):
        raise file.error(f"its JSON is {quoted(value)}; it must be an object")
    if is_too_deep(value):
        raise _too_deep(file)
    return value


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inside = (v for each in level for v in (each.values() if type(each) is dict else each))
        level = [v for v in inside if type(v) in (dict, list)]
    return bool(level)


def count_values(text: bytes) -> int:
    """An upper bound."""
    return sum(map(text.count, (b",", b"[", b"{")))


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _too_deep(file: File) -> Exception:
    return file.error(f"its JSON is nested too deeply; the limit is {MAX_NESTING} levels")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise ValueError(f"the key {quoted(key)} appears twice")
    return found
