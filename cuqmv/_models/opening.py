"""From checkpoints to an engine."""

import os
import warnings
from pathlib import Path
from typing import Any

from cuqmv._checkpoints import loading
from cuqmv._checkpoints.checkpoint import contents
from cuqmv._checkpoints.files import CheckpointError, File, quoted
from cuqmv._checkpoints.hub import locate
from cuqmv._checkpoints.sampling import suppressed_tokens
from cuqmv._checkpoints.tools.settings import Settings
from cuqmv._interop.memory import making_room
from cuqmv._models.architectures import check_architecture, read_architecture
from cuqmv._models.architectures.base import Architecture, Progress, has_mtp, has_trunk
from cuqmv._models.decoder import Decoder
from cuqmv._models.engine import Engine
from cuqmv._models.layers.mtp import MtpLayer
from cuqmv._models.layers.network import Network
from cuqmv._models.memory import Room
from cuqmv._models.runner import GpuRunner, Runner
from cuqmv._models.tokenizer import Tokenizer
from cuqmv._runtime.device import Gpu

_MOST_PADDING = 128  # Vocabularies are padded to a multiple of at most this.


class Source:
    """A model's files. Making one reads no weight."""

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        """The options are those of `cuqmv.load`."""
        path = locate(path, check=check_architecture)
        self.checkpoint = checkpoint = loading.load(path, **options)
        path = Path(path).absolute()
        self.folder = path if path.is_dir() else path.parent
        self._configs = [file for file in checkpoint.files if file.name.lower() == "config.json"]
        # These are the keys of a GGUF or of config.json, as they are written.
        self.settings = Settings(File(min(self._configs or checkpoint.files)), checkpoint.metadata)

    def architecture(self) -> Architecture:
        """It checks all settings."""
        settings = self.settings
        if not (self._configs or "model_type" in settings or "general.architecture" in settings):
            raise settings.file.error("no config.json beside it says what kind of model it is")
        return read_architecture(self.checkpoint, settings)

    def tokenizer(self, vocabulary: int) -> Tokenizer:
        return Tokenizer(self.settings, self.folder, vocabulary)


def start(
    source: Source, draft: Source | None, context: int | None, sequences: int, progress: Progress
) -> Engine:
    """A context of None is the trained length."""
    architecture, device = source.architecture(), contents(source.checkpoint).device
    context = architecture.config.choose_context(context, architecture.trained_length)
    is_head = draft and has_mtp(draft.checkpoint) and not has_trunk(draft.checkpoint)
    of_draft = draft.architecture() if draft and not is_head else None
    suppressed = suppressed_tokens(source.settings, source.folder)
    drafter: Network | MtpLayer | None
    try:
        network = architecture.read(source.checkpoint, progress)
        if not draft:
            drafter = _own_head(source, architecture, network)
        else:
            drafter = (
                of_draft.read(draft.checkpoint, progress)
                if of_draft
                else _head(draft, architecture, network)
            )
            _check_vocabulary(source, network.vocabulary, draft, drafter.vocabulary)
        if isinstance(device, Gpu):
            device.synchronize()
            device.free_idle_memory()  # Loading has left pieces of every size in CuPy's pool.
        room = Room(device, device.queue(), context, sequences)
        return _start(network, drafter, room, suppressed, progress)
    except MemoryError:
        network = drafter = None  # type: ignore[assignment]  # A traceback must not keep weights.
    sources = [source, draft] if draft else [source]
    size = sum(tensor.nbytes for each in sources for tensor in each.checkpoint.tensors.values())
    raise MemoryError(
        f"{device.name} has too little free memory for a model whose files hold {size / 1e9:.1f} "
        "GB; try a smaller format"
    )


def _head(source: Source, architecture: Architecture, network: Network) -> MtpLayer:
    if not (parts := architecture.read_mtp(source.checkpoint)):
        raise source.settings.file.error("it is an MTP head, but the model's family has none")
    return MtpLayer(parts, network)


def _own_head(source: Source, architecture: Architecture, network: Network) -> MtpLayer | None:
    """No text depends on it, so a model whose head is damaged still runs."""
    try:
        return _head(source, architecture, network) if has_mtp(source.checkpoint) else None
    except CheckpointError as error:
        warnings.warn(f"{error}; the model runs without its MTP head", stacklevel=4)
        return None


def _check_vocabulary(source: Source, size: int, draft: Source, draft_size: int) -> None:
    """A token that is padding in either model may be anything in the other."""
    longest = max(size, draft_size)
    try:
        pieces = [each.tokenizer(longest)._vocabulary.piece for each in (source, draft)]
    except (CheckpointError, ImportError):  # Without both tokenizers, only the sizes can tell.
        if abs(size - draft_size) <= _MOST_PADDING:
            return
        problem = f"it has {draft_size} tokens, and the model has {size}"
    else:
        for id in range(longest):
            own, other = (piece(id) for piece in pieces)
            if own and other and own != other:
                texts = [quoted(piece.decode(errors="replace")) for piece in (other, own)]
                problem = f"its token {id} is {texts[0]}, and the model's is {texts[1]}"
                break
        else:
            return
    raise draft.settings.file.error(f"a draft must have the model's vocabulary, but {problem}")


@making_room
def _start(
    network: Network,
    drafter: Network | MtpLayer | None,
    room: Room,
    suppressed: list[int],
    progress: Progress,
) -> Engine:
    with room.queue.active():
        decoder = Decoder(network, drafter, room, suppressed)
        if isinstance(room.device, Gpu):
            return Engine(decoder, GpuRunner(decoder, room.device, progress))
        return Engine(decoder, Runner(decoder))
