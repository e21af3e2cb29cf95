"""The tokens that end a text, for cuqmv.models and cuqmv.transformers alike."""

from pathlib import Path

from cuqmv._checkpoints.tools.settings import Folder, Settings

# A GGUF names only one end token, where its model may have several.
_END_WORDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}


def end_tokens(settings: Settings, folder: Path) -> frozenset[int]:
    """`settings` are the keys of a GGUF, or else those of config.json."""
    if "general.architecture" in settings:
        return _of_gguf(settings)
    return frozenset(_listed(settings) + _listed(Folder(folder).read("generation_config.json")))


def _of_gguf(keys: Settings) -> frozenset[int]:
    named = (keys.get(f"tokenizer.ggml.{end}_token_id", int, None) for end in ("eos", "eot", "eom"))
    words = keys.names("tokenizer.ggml.tokens")
    found = (id for id, word in enumerate(words) if word in _END_WORDS)
    return frozenset({*named, *found} - {None})


def _listed(settings: Settings | None) -> list[int]:
    if not settings or "eos_token_id" not in settings:
        return []
    (value,) = settings.all_values("eos_token_id")
    each = value if isinstance(value, list) else [value]
    return [settings.overridden({"eos_token_id": id}).get("eos_token_id", int) for id in each]
