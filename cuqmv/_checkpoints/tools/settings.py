"""The settings of a quantizing tool, from the config files beside a model."""

import os
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from cuqmv._checkpoints.containers import json_text
from cuqmv._checkpoints.files import File, UnsupportedError, quoted

_REQUIRED: Any = object()
_KINDS = {int: "an integer", bool: "true or false", str: "text", dict: "an object", list: "a list"}
_KINDS[float] = "a number"


class Settings:
    """An object in a config file. Its keys, and its words, may be in any letter case."""

    def __init__(self, file: File, values: Mapping[str, Any]) -> None:
        self.file, self.as_written = file, values
        self._values: MutableMapping[str, Any] = {key.lower(): v for key, v in values.items()}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """Text comes in lower case, and null counts as absent."""
        value = self._values.get(key)
        if value is None and default is not _REQUIRED:
            return default
        return self.checked(key, value, kind)

    def checked(self, key: str, value: Any, kind: type) -> Any:
        """`value` is that of `key`, or one item of its list."""
        if kind is int and type(value) is float and value.is_integer():
            value = int(value)
        if kind is float and type(value) is int and abs(value) < 1e300:
            value = float(value)
        if type(value) is not kind:
            found = "missing" if value is None else quoted(value)
            raise self.file.error(f"{key} is {found}; it must be {_KINDS[kind]}")
        return value.lower() if isinstance(value, str) else value

    def count(self, key: str, default: Any = _REQUIRED, most: int = 1 << 30) -> Any:
        value = self.get(key, int, default)
        if key in self and not 1 <= value <= most:
            raise self.file.error(f"{key} is {quoted(value)}; it must be from 1 to {most}")
        return value

    def positive(self, key: str, default: Any = _REQUIRED, above: float = 0) -> float:
        value: float = self.get(key, float, default)
        if not above < value < 1e30:
            raise self.file.error(f"{key} is {value}; it must be above {above}, and below 1e30")
        return value

    def refuse(self, keys: Iterable[str], neutral: Mapping[str, Any]) -> None:
        """Each of these keys must be absent, or have the value at which it does nothing."""
        for key in sorted(keys):
            if key in self and self._values[key] != neutral.get(key):
                raise self.unsupported(
                    f"{quoted(key)} is {quoted(self._values[key])}, but that setting is not "
                    "supported, and would be ignored"
                )

    def choice(self, key: str, supported: Collection[Any], default: Any = _REQUIRED) -> Any:
        value = self.get(key, type(next(iter(supported))), default)
        if value not in supported:
            raise self.unsupported(
                f"{key} is {quoted(self._values.get(key, value))}, which is not supported; "
                f"it must be {' or '.join(map(repr, supported))}"
            )
        return value

    def unsupported(self, problem: str) -> UnsupportedError:
        return UnsupportedError(*self.file.error(problem).args)

    def all_values(self, key: str) -> list[Any]:
        """The key's value, and then the one that it has overridden."""
        levels = self._values.maps if isinstance(self._values, ChainMap) else [self._values]
        return [level.get(key) for level in levels]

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
        changed = Settings(self.file, changes)
        changed._values = ChainMap(changed._values, self._values)  # There may be 10,000 of each.
        return changed


class Folder:
    """The config files beside a model. Each is read once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._found: dict[str, Settings | None] = {}

    @property
    def files(self) -> list[File]:
        """Those that have been read."""
        return [settings.file for settings in self._found.values() if settings]

    def read(self, name: str) -> Settings | None:
        """None if there is no such file, in any letter case."""
        if name not in self._found:
            paths = [self._path / name] if os.path.lexists(self._path / name) else []
            paths = paths or [path for path in self._path.glob("*") if path.name.lower() == name]
            file = File(paths[0]) if paths else None
            self._found[name] = Settings(file, json_text.read_object(file)) if file else None
        return self._found[name]

    def config(self) -> dict[str, Any]:
        settings = self.read("config.json")
        return dict(settings.as_written) if settings else {}


def find_quantization(folder: Folder) -> tuple[str | None, Settings | None]:
    """The tool's name, and its settings."""
    config = folder.read("config.json")
    if config and "quantization" in config:
        return "mlx", config.section("quantization")
    inside = _find_section(config) if config else None

    if beside := folder.read("quantize_config.json"):
        merged = beside
        if inside:
            _check_agreement(inside, beside)
            merged = beside.overridden(
                {k: v for k, v in inside.as_written.items() if v is not None}
            )
        return merged.get("quant_method", str, "gptq"), merged
    if inside := inside or folder.read("quantization_config.json"):
        default = "mlx" if "mode" in inside else "modelopt" if "quant_algo" in inside else _REQUIRED
        return inside.get("quant_method", str, default), inside
    if beside := folder.read("hf_quant_config.json"):
        return "modelopt", beside
    if beside := folder.read("quant_config.json"):  # From AutoAWQ's early releases.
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
