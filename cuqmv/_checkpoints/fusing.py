"""Finding the projections that share an input, by their usual names."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._runtime.device import Device
from cuqmv._weights.fused import FusedWeight, fuse

GROUPS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


# Attention whose Q reads another input than its K and V, by the name of a module above them.
_RESAMPLER = re.compile(r"perceiver|resampler", re.IGNORECASE)  # Whatever they call theirs.
_CROSS = re.compile(
    r"cross|(encoder|src|source|memory|multihead|context)_?att|enc_?dec|\bx_?att|\battn2\b|pool"
    r"|_to_(image|token)",
    re.IGNORECASE,
)
# Models that add positions to the input of Q and K, but not to that of V.
_POSITIONS_APART = re.compile(r"detr|table.transformer|mask2?former|oneformer|d_fine|^sam")


def fuse_entries(entries: dict[str, Entry], metadata: Mapping[str, Any]) -> dict[str, Entry]:
    """Each group that can be fused, in place of its parts. The others stay as they are."""
    fused = dict(entries)
    for name in entries:
        for group, members in GROUPS.items():
            layer = name.removesuffix(f"{members[0]}.weight")
            if layer == name or layer[-1:] not in ("", "."):
                continue
            if "qkv" not in group or _is_self_attention(layer, members[0], entries, metadata):
                _fuse_group(fused, layer + group, [layer + member for member in members])
    return fused


def _is_self_attention(
    layer: str, query: str, entries: dict[str, Entry], metadata: Mapping[str, Any]
) -> bool:
    """Whether Q, K and V read one input. A block's second attention is taken to be cross."""
    block, dot, own = layer[:-1].rpartition(".")
    if _RESAMPLER.search(layer) or _POSITIONS_APART.search(str(metadata.get("model_type"))):
        return False
    if own in ("self_attn", "self_attention"):
        return True
    return not _CROSS.search(layer) and f"{block}{dot}self_attn.{query}.weight" not in entries


def _fuse_group(entries: dict[str, Entry], group: str, members: list[str]) -> None:
    weights = [entries[f"{m}.weight"] for m in members if f"{m}.weight" in entries]
    if (
        len(weights) < len(members)
        or not all(w.quantized and w.shape[1:] == weights[0].shape[-1:] for w in weights)
        or entries.keys() & {f"{group}.weight", f"{group}.bias"}
    ):
        return
    for member in members:
        del entries[f"{member}.weight"]
    entries[f"{group}.weight"] = fused_entry(weights)
    biases = [entries.pop(f"{member}.bias", None) for member in members]
    if any(biases):
        entries[f"{group}.bias"] = tuple_entry(biases)


def fused_entry(weights: list[Entry]) -> Entry:
    first = weights[0].shape
    shape = *first[:-2], sum(w.shape[-2] for w in weights), first[-1]
    return Entry(
        shape, "fused", sum(w.size for w in weights), False, partial(_read_weights, weights)
    )


def tuple_entry(parts: list[Entry | None]) -> Entry:
    return Entry((len(parts),), "tuple", 0, False, partial(_read_biases, parts))


def _read_weights(weights: list[Entry], device: Device) -> FusedWeight:
    return fuse(*(entry.read(device) for entry in weights))


def _read_biases(biases: list[Entry | None], device: Device) -> tuple[Any, ...]:
    return tuple(entry.read(device) if entry else None for entry in biases)
