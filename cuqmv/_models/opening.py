"""From a path or a name to a decoder's text."""

import math
from pathlib import Path
from typing import NamedTuple

from cuqmv._checkpoints.checkpoint import Checkpoint, contents
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._interop.memory import making_room
from cuqmv._models import gguf_config, json_config
from cuqmv._models.architectures import Config
from cuqmv._models.decoder import Decoder, cache_layout
from cuqmv._models.runner import CpuRunner, GpuRunner
from cuqmv._models.text import Text
from cuqmv._models.weights import Progress, Reader, Weights
from cuqmv._runtime.device import Device, Gpu


class Source(NamedTuple):
    folder: Path
    settings: Settings
    config: Config
    is_gguf: bool  # Whether its keys and names are a GGUF's, as they are after `save` too.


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
        config = json_config.read(settings, context, len(checkpoint))
    return Source(folder, settings, config, is_gguf)


def start(checkpoint: Checkpoint, source: Source, context: int, progress: Progress) -> Text:
    device, config = contents(checkpoint).device, source.config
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
