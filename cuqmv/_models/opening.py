"""From a path or a name to a decoder's text."""

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._checkpoints.tools.settings import Folder, Settings
from cuqmv._interop.memory import making_room
from cuqmv._models import gguf_config, json_config
from cuqmv._models.architectures import Config
from cuqmv._models.arguments import import_from_extra
from cuqmv._models.decoder import Decoder, cache_layout
from cuqmv._models.runner import CpuRunner, GpuRunner
from cuqmv._models.text import Text
from cuqmv._models.weights import Progress, Reader, Weights
from cuqmv._runtime.device import Device, Gpu

_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/(.+\.gguf))?", re.ASCII | re.IGNORECASE)
_FILE_ENDINGS = ".gguf", ".safetensors", ".json"


class Source(NamedTuple):
    folder: Path
    settings: Settings
    config: Config
    is_gguf: bool  # Whether its keys and names are a GGUF's, as they are after `save` too.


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


def describe(checkpoint: Checkpoint, path: Path, context: int) -> Source:
    folder = path if path.is_dir() else path.parent
    is_gguf = "general.architecture" in checkpoint.metadata
    beside = [file for file in checkpoint.files if file.name.lower() == "config.json"]
    settings = Settings(File(min(beside or checkpoint.files)), checkpoint.metadata)
    if is_gguf:
        config = gguf_config.read(settings, context, len(checkpoint))
    elif not beside and "model_type" not in settings:
        raise settings.file.error("no config.json beside it says what kind of model it is")
    else:
        generation = Folder(folder).read("generation_config.json")
        config = json_config.read(settings, generation, context, len(checkpoint))
    return Source(folder, settings, config, is_gguf)


def start(checkpoint: Checkpoint, source: Source, context: int, progress: Progress) -> Text:
    device, config = checkpoint._device, source.config
    shape, dtype = cache_layout(config, context, device)
    try:
        weights = Reader(checkpoint, source.settings.file, source.is_gguf, config).read(progress)
        if isinstance(device, Gpu):
            device.synchronize()
            device.free_idle_memory()  # Loading has left pieces of every size in CuPy's pool.
        return _start(config, weights, context, device, progress)
    except MemoryError:
        weights = None  # The traceback must not keep them.
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    raise MemoryError(
        f"{device.name} has too little free memory for a model whose files hold {size / 1e9:.1f} "
        f"GB, and its cache of {math.prod(shape) * dtype.itemsize / 1e9:.1f} GB for a context of "
        f"{context}; try a shorter context, or a smaller format"
    )


@making_room
def _start(
    config: Config, weights: Weights, context: int, device: Device, progress: Progress
) -> Text:
    queue = device.queue()
    with queue.active():
        runner = GpuRunner(device, queue, progress) if isinstance(device, Gpu) else CpuRunner()
        return Text(Decoder(config, weights, context, device, queue), runner, queue)
