"""The settings of a quantizing tool, from the config files beside a model."""

import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cuqmv._checkpoints import json_text
from cuqmv._checkpoints.files import File, quoted

_REQUIRED: Any = object()
_KINDS = {int: "an integer", bool: "true or false", str: "text", dict: "an object", list: "a list"}

# Patterns come from files, and Python's matcher can take for ever. These keep it quick.
MAX_NAME = 256
_MAX_WAYS, _WAYS_OF_A_REPEAT = 1 << 28, 64
# Escapes, sets, and the question marks that offer no choice.
_NO_CHOICE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]?|(?<=[(*+}])\?(?!\w*x)", re.DOTALL)


class Settings:
    """An object in a config file. Its keys, and its words, may be in any letter case."""

    def __init__(self, file: File, values: Mapping[str, Any]) -> None:
        self.file, self.as_written = file, values
        self._values = {key.lower(): value for key, value in values.items()}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Text comes in lower case, and null counts as absent."""
        value = self._values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not kind:
            found = "missing" if value is None else quoted(value)
            raise self.file.error(f"{key} is {found}; it must be {_KINDS[kind]}")
        return value.lower() if isinstance(value, str) else value

    def choice(self, key: str, supported: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, type(next(iter(supported))), default)
        if value not in supported:
            raise self.file.error(
                f"{key} is {quoted(self._values[key])}, which is not supported; "
                f"it must be {' or '.join(map(repr, supported))}"
            )
        return value

    def section(self, key: str) -> "Settings":
        return Settings(self.file, self.get(key, dict, {}))

    def names(self, key: str) -> list[str]:
        names: list[str] = self.get(key, list, [])
        if not all(isinstance(name, str) for name in names):
            raise self.file.error(f"{key} is {quoted(names)}; it must be a list of names")
        return names

    def overridden(self, changes: Any) -> "Settings":
        if not isinstance(changes, dict):
            raise self.file.error(
                f"a layer's settings are {quoted(changes)}; they must be an object"
            )
        return Settings(self.file, {**self._values, **changes})

    def pattern(self, text: str) -> re.Pattern[str]:
        if _count_ways(_NO_CHOICE.sub("_", text)) > _MAX_WAYS:
            raise self.file.error(
                f"the pattern {quoted(text)} could take too long to match; it may have 4 repeats "
                "in a row, or fewer with many alternatives, and none of a group"
            )
        try:
            return re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise self.file.error(f"the pattern {quoted(text)} is damaged ({error})") from error


def _count_ways(pattern: str) -> float:
    """Roughly how many a matcher may have to try: choices in a row multiply, alternatives add."""
    if re.search(r"\)[*+{]|\(\?\w*x", pattern):  # The flag x could hide a repeat of a group.
        return math.inf
    outer, before, ways = [], 0.0, 1.0
    for sign in re.findall(r"[()|*+{?]", pattern):
        if sign == "(":
            outer.append((before, ways))
            before, ways = 0, 1
        elif sign == ")" and outer:
            inner, (before, ways) = before + ways, outer.pop()
            ways *= inner
        elif sign == "|":
            before, ways = before + ways, 1
        else:
            ways *= 2 if sign == "?" else _WAYS_OF_A_REPEAT
    return before + ways


def read_config(folder: Path, name: str) -> Settings | None:
    """None if there is no such file, in any letter case."""
    paths = [folder / name] if os.path.lexists(folder / name) else []
    for path in paths or [path for path in folder.glob("*") if path.name.lower() == name]:
        file = File(path)
        return Settings(file, json_text.read_object(file))
    return None


def find_quantization(folder: Path, config: Settings | None) -> tuple[str | None, Settings | None]:
    """The tool's name, and its settings."""
    if config and "quantization" in config:
        return "mlx", config.section("quantization")
    inside = _find_section(config) if config else None

    if beside := read_config(folder, "quantize_config.json"):
        if inside:
            _check_agreement(inside, beside)
        merged = beside.overridden(
            {k: v for k, v in inside.as_written.items() if v is not None} if inside else {}
        )
        return merged.get("quant_method", str, "gptq"), merged
    if inside:
        default = "mlx" if "mode" in inside else _REQUIRED
        return inside.get("quant_method", str, default), inside
    if beside := read_config(folder, "quant_config.json"):  # From AutoAWQ's early releases.
        renamed = {"bits": beside.get("w_bit", int), "group_size": beside.get("q_group_size", int)}
        return "awq", beside.overridden(renamed)
    return None, None


def _find_section(config: Settings) -> Settings | None:
    """A multimodal model may have it one level down, and compressed-tensors had its own key."""
    for key in "quantization_config", "compression_config":
        if key in config:
            return config.section(key)
    return _find_section(config.section("text_config")) if "text_config" in config else None


def _check_agreement(inside: Settings, beside: Settings) -> None:
    kinds = {"quant_method": str, "checkpoint_format": str, "bits": int, "group_size": int}
    for key, kind in (kinds | {"sym": bool, "desc_act": bool}).items():
        if key in inside and key in beside and inside.get(key, kind) != beside.get(key, kind):
            raise inside.file.error(
                f"{key} is {quoted(inside.get(key, kind))}, "
                f"but quantize_config.json says {quoted(beside.get(key, kind))}"
            )
