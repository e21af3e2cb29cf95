"""A GGUF's metadata. Each value has a type in the file, and llama.cpp takes no other."""

import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from cuqmv._checkpoints.files import quoted

SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # As `struct` names them.
STRING, ARRAY = 8, 9
_NUMBERS = {letter: number for number, letter in SCALARS.items()}
# llama.cpp reads these as float32, even where a caller has given a whole number.
_FLOAT_KEY = re.compile(
    r".*[._](epsilon|freq_base(_swa)?|scale|softcapping|max_alibi_bias|clamp_kqv)"
    r"|.*\.rope\.scaling\.(\w*factor|alpha|yarn_\w+)|tokenizer\.ggml\.scores"
    r"|general\.sampling\.(top_p|min_p|temp|xtc_\w+|penalty_repeat|mirostat_\w+)"
)


class Keys(dict[str, Any]):
    """It remembers the type that each value, or each item of a list, had in its file."""

    types: dict[str, int]


class Typed(NamedTuple):
    value: Any  # With bytes for each string.
    type: int
    item_type: int | None = None


def with_types(metadata: Mapping[str, Any], known: Mapping[str, int]) -> dict[str, Typed]:
    """A value keeps its `known` type if it still fits, and else gets what llama.cpp's keys have."""
    typed = {}
    for key, value in metadata.items():
        if not isinstance(key, str):
            raise TypeError(f"a key of the metadata is {key!r}; it must be a string")
        is_list = isinstance(value, list | tuple)
        items = list(value) if is_list else [value]
        # The file is no shard, and the gguf package writes no empty list.
        if key.startswith("split.") or not items:
            continue
        if all(isinstance(item, str) for item in items):
            type, items = STRING, [item.encode("utf-8", "surrogateescape") for item in items]
        else:
            usual = "?iIqQ" if is_list else "?IiQq"
            usual += "f" * any(isinstance(item, float) for item in items)
            own = SCALARS.get(known.get(key, STRING), "f" if _FLOAT_KEY.fullmatch(key) else "")
            if not (letter := next((each for each in own + usual if _fits(items, each)), None)):
                raise ValueError(
                    f"the metadata's {quoted(key)} is {quoted(value)}; a GGUF holds numbers of up "
                    "to 64 bits, booleans, strings, and flat lists of one of those"
                )
            type = _NUMBERS[letter]
        typed[key] = Typed(items, ARRAY, type) if is_list else Typed(items[0], type)
    return typed


def _fits(items: list[Any], letter: str) -> bool:
    kinds = {type(item) for item in items}
    if letter in "fd":
        kinds = {float if kind is int else kind for kind in kinds}
    if kinds != {{"?": bool, "f": float, "d": float}.get(letter, int)}:
        return False
    try:
        struct.pack(f"<{len(items)}{letter}", *items)
    except (struct.error, OverflowError):
        return False
    return True
