"""From a checkpoint to an engine."""

from pathlib import Path
from typing import NamedTuple

from cuqmv._checkpoints.checkpoint import Checkpoint, contents
from cuqmv._checkpoints.files import File
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._interop.memory import making_room
from cuqmv._models.architectures import read_architecture
from cuqmv._models.architectures.base import Architecture, Progress
from cuqmv._models.decoder import Decoder
from cuqmv._models.engine import Engine
from cuqmv._models.layers.network import Network
from cuqmv._models.memory import Room
from cuqmv._models.runner import GpuRunner, Runner
from cuqmv._runtime.device import Gpu


class Source(NamedTuple):
    folder: Path
    settings: Settings  # The keys of a GGUF or of config.json, as they are written.
    architecture: Architecture
    context: int


def describe(checkpoint: Checkpoint, path: Path, context: int | None) -> Source:
    """It checks all settings, and reads no weight. A context of None is the trained length."""
    folder = path if path.is_dir() else path.parent
    beside = [file for file in checkpoint.files if file.name.lower() == "config.json"]
    settings = Settings(File(min(beside or checkpoint.files)), checkpoint.metadata)
    if not (beside or "model_type" in settings or "general.architecture" in settings):
        raise settings.file.error("no config.json beside it says what kind of model it is")
    if settings.get(key := "tokenizer.ggml.suppress_tokens", list, []):
        raise settings.unsupported(f"{key} lists tokens that must never be written")
    architecture = read_architecture(checkpoint, settings)
    context = architecture.config.choose_context(context, architecture.trained_length)
    return Source(folder, settings, architecture, context)


def start(checkpoint: Checkpoint, source: Source, sequences: int, progress: Progress) -> Engine:
    device = contents(checkpoint).device
    try:
        network = source.architecture.read(checkpoint, progress)
        if isinstance(device, Gpu):
            device.synchronize()
            device.free_idle_memory()  # Loading has left pieces of every size in CuPy's pool.
        return _start(network, Room(device, device.queue(), source.context, sequences), progress)
    except MemoryError:
        network = None  # The traceback must not keep its weights.
    size = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    raise MemoryError(
        f"{device.name} has too little free memory for a model whose files hold {size / 1e9:.1f} "
        "GB; try a smaller format"
    )


@making_room
def _start(network: Network, room: Room, progress: Progress) -> Engine:
    with room.queue.active():
        decoder = Decoder(network, None, room)
        if isinstance(room.device, Gpu):
            return Engine(decoder, GpuRunner(decoder, room.device, progress))
        return Engine(decoder, Runner(decoder))
