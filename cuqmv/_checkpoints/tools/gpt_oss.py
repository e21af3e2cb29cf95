"""gpt-oss's MXFP4 experts: `<name>_blocks` and `<name>_scales` make the weight `<name>`."""

from collections.abc import Collection

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools.fp4 import describe_mxfp4
from cuqmv._checkpoints.tools.layers import Importer, Layer
from cuqmv._checkpoints.tools.settings import Settings


def importer(settings: Settings, names: Collection[str]) -> Importer:
    return Importer("_blocks", lambda layer: [None], _describe, ending="")


def split(name: str) -> tuple[str, str] | None:
    """The layer of such a tensor, and its suffix."""
    layer, bar, suffix = name.rpartition("_")
    return (layer, bar + suffix) if layer and suffix in ("blocks", "scales") else None


def _describe(layer: Layer, _: None) -> Entry:
    blocks, scales = layer.take("_blocks", ["U8"], (3, 4)), layer.take("_scales", ["U8"], (2, 3))
    layer.expect(blocks, (*blocks.shape[:-1], 16), "32 codes to a block")
    return describe_mxfp4(layer, (*blocks.shape[:-2], 32 * blocks.shape[-2]), blocks, scales)
