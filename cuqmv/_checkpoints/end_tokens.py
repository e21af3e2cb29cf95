"""The tokens that end a text, for cuqmv.models and cuqmv.transformers alike."""

from pathlib import Path

from cuqmv._checkpoints.gguf_tokens import GgufTokens
from cuqmv._checkpoints.tokenizer_files import TokenizerFiles
from cuqmv._checkpoints.tools.settings import Settings

# A reply ends at these, but many copies of the models have no generation_config.json that says so.
_FAMILY_ENDS = {
    "gpt_oss": ("<|return|>", "<|call|>"),
    "gemma3": ("<end_of_turn>",),
    "gemma4": ("<turn|>", "<|tool_response>"),
}


def end_tokens(settings: Settings, folder: Path) -> frozenset[int]:
    """`settings` are the keys of a GGUF, or else those of config.json or of a saved file."""
    own = _listed(settings)
    if "general.architecture" in settings:
        return frozenset(GgufTokens(settings).ends | own)
    files = TokenizerFiles(settings, folder)
    ends = _listed(files.folder.read("generation_config.json"))
    # A single file carries its own end tokens, whatever folder it has been put in.
    if not ends or settings.file.path.name.lower() != "config.json":
        ends |= own or _listed(settings.section("text_config"))
    kind = settings.get("model_type", str, "")
    words = [
        word for family, own in _FAMILY_ENDS.items() if kind.startswith(family) for word in own
    ]
    if eos := files.named().get("eos_token"):
        words.append(eos["content"])
    return frozenset(ends | {id for word in words if (id := files.id_of(word)) is not None})


def _listed(settings: Settings | None) -> set[int]:
    if not settings or "eos_token_id" not in settings:
        return set()
    value = settings.all_values("eos_token_id")[0]
    each = value if isinstance(value, list) else [value]
    return {settings.checked("eos_token_id", id, int) for id in each}
