"""AutoRound checkpoints. Their tensors are GPTQ's or AWQ's, as packing_format says."""

import re
from collections.abc import Collection

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.tools import awq, gptq
from cuqmv._checkpoints.tools.layers import Importer, Layer
from cuqmv._checkpoints.tools.rules import Rules
from cuqmv._checkpoints.tools.settings import Settings

# The checkpoint_format of GPTQ that each one amounts to, or None for AWQ's layout.
_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": None,
    "auto_round:awq": None,
}


def importer(settings: Settings, names: Collection[str]) -> Importer:
    for key in "rotation_config", "hadamard_config", "transform_config":
        if settings.get(key, dict, {}):
            raise settings.unsupported(f"it has a {key}, which is not supported")
    # Early files do not name their packing. A wrong guess shows only if the zeros are symmetric.
    usual = ["auto_round:auto_gptq"] if settings.get("sym", bool, False) else []
    variant = _PACKINGS[settings.choice("packing_format", _PACKINGS, *usual)]
    changes = settings.get("extra_config", dict, {})
    rules = Rules(settings.file, ((_as_pattern(key), own) for key, own in changes.items()), names)

    def describe(layer: Layer, own: object) -> Entry:
        chosen = settings.overridden(own)
        chosen.choice("data_type", ["int", "int_sym", "int_asym"], "int")
        if chosen.get("act_bits", int, 16) < 16:
            raise chosen.unsupported(
                "act_bits is below 16; quantized activations are not supported"
            )
        return gptq.describe(layer, chosen, variant) if variant else awq.describe(layer, chosen)

    return Importer("qweight", lambda layer: rules.candidates(layer.name, {}), describe)


def _as_pattern(key: str) -> str:
    """A key of extra_config is a name or a pattern, and may match anywhere in a layer's name."""
    return f".*(?:{key})" if re.search(r"[|(]", key) else f".*{key.removeprefix('^')}"
