"""Finding the projections that share an input, by their usual names."""

from functools import partial
from typing import Any

from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._devices import Device
from cuqmv._fused import FusedWeight, fuse

_GROUPS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up": ("ffn_gate", "ffn_up"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


def fuse_entries(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Each group that can be fused, in place of its parts. The others stay as they are."""
    fused = dict(entries)
    for name in entries:
        for group, members in _GROUPS.items():
            layer = name.removesuffix(f"{members[0]}.weight")
            if layer != name and layer[-1:] in ("", "."):
                _fuse_group(fused, layer + group, [layer + member for member in members])
    return fused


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
    shape = sum(w.shape[0] for w in weights), weights[0].shape[1]
    return Entry(
        shape, "fused", sum(w.size for w in weights), False, partial(_read_weights, weights)
    )


def tuple_entry(parts: list[Entry | None]) -> Entry:
    return Entry((len(parts),), "tuple", 0, False, partial(_read_biases, parts))


def _read_weights(weights: list[Entry], device: Device) -> FusedWeight:
    return fuse(*(entry.read(device) for entry in weights))


def _read_biases(biases: list[Entry | None], device: Device) -> tuple[Any, ...]:
    return tuple(entry.read(device) if entry else None for entry in biases)
