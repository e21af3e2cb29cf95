"""How a model's own files say that its tokens should be drawn."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from cuqmv._checkpoints.tools.settings import Folder, Settings

_GGUF = "general.sampling."
_GGUF_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
# The values at which the arguments of `generate` do nothing.
_NEUTRAL = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
# `generate` has no argument for these settings. Each is given with the value that does nothing.
_GGUF_LACKING = {f"{_GGUF}mirostat": 0, f"{_GGUF}xtc_probability": 0}
_LACKING: dict[str, Any] = {"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "top_h": 1}
_LACKING |= dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "min_length", "min_new_tokens"), 0)
_LACKING |= {key: [] for key in ("bad_words_ids", "begin_suppress_tokens")}


def read_sampling(settings: Settings, folder: Path) -> dict[str, Any]:
    """Arguments of `generate`. `settings` are the keys of a GGUF, or else those of config.json."""
    found: dict[str, Any]
    if "general.architecture" in settings:
        keys = {name: _GGUF + _GGUF_KEYS.get(name, name) for name in ("temperature", *_NEUTRAL)}
        found, lacking = _read(settings, keys), _GGUF_LACKING
        found = {name: _shortest(value) for name, value in found.items()}
        if found.keys() & {"top_k", "top_p", "min_p"}:
            found = {"temperature": 0.8} | found  # That is llama.cpp's default.
        if settings.get(f"{_GGUF}penalty_last_n", int, -1) == 0:
            found.pop("repetition_penalty", None)
    else:
        settings = Folder(folder).read("generation_config.json") or settings
        names = ["repetition_penalty"]
        found, lacking = {}, _LACKING
        if settings.get("do_sample", bool, False):
            found, names = {"temperature": 1.0, "top_k": 50}, ["temperature", *_NEUTRAL]
        found |= _read(settings, {name: name for name in names})
    for key, neutral in lacking.items():
        if key in settings and settings.all_values(key)[0] != neutral:
            message = f"{key} is not supported, so the model's sampling settings leave it out"
            warnings.warn(str(settings.file.error(message)), stacklevel=2)
    if found.get("temperature", 0) <= 0:
        found = {name: value for name, value in found.items() if name == "repetition_penalty"}
    if found.get("top_k", 0) < 0:  # llama.cpp and vLLM take that for no limit.
        del found["top_k"]
    return {name: value for name, value in found.items() if value != _NEUTRAL.get(name)}


def suppressed_tokens(settings: Settings, folder: Path) -> list[int]:
    """Those that the model must never write. The arguments are those of `read_sampling`."""
    key = "tokenizer.ggml.suppress_tokens"
    if "general.architecture" not in settings:
        settings, key = Folder(folder).read("generation_config.json") or settings, "suppress_tokens"
    return [settings.checked(key, id, int) for id in settings.get(key, list, [])]


def _read(settings: Settings, keys: dict[str, str]) -> dict[str, Any]:
    return {
        name: settings.get(key, int if name == "top_k" else float)
        for name, key in keys.items()
        if key in settings
    }


def _shortest(value: float) -> float:
    """A GGUF holds 0.6 in float32, as 0.6000000238."""
    return value if isinstance(value, int) else float(str(np.float32(value)))
