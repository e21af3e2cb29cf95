"""Models that are given by their Hugging Face name."""

import os
import re
from pathlib import Path

from cuqmv._checkpoints.extras import import_from_extra
from cuqmv._checkpoints.files import CheckpointError, quoted

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.ASCII | re.IGNORECASE)
_FILE_ENDINGS = ".gguf", ".safetensors", ".json"


def locate(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Downloads `owner/name` or `owner/name/file.gguf`, unless that could be a path here."""
    found = _HUB_NAME.fullmatch(path) if isinstance(path, str) else None
    if not found or os.path.lexists(found[1]) or found[1].lower().endswith(_FILE_ENDINGS):
        return path
    hub = import_from_extra("huggingface_hub", f"{path!r} is no path here, and downloading it")
    name, file = found.groups()
    try:
        if file:
            shards = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", file)
            return Path(hub.snapshot_download(name, allow_patterns=[shards]), file)
        # Mistral's repositories hold each model twice.
        wanted, spare = ["*.json", "*.jinja", "*.safetensors"], ["*/*", "consolidated*"]
        folder = Path(hub.snapshot_download(name, allow_patterns=wanted, ignore_patterns=spare))
    except Exception as error:  # Its errors have no common base.
        raise CheckpointError(
            f"{path!r} is no path here, and cannot be downloaded: {quoted(str(error))}"
        ) from error
    if not any(folder.glob("*.safetensors")):
        raise CheckpointError(f"{name!r} has no safetensors; name a GGUF as {name}/FILE.gguf")
    return folder
