"""Which float tensors of a model are the weights of products, and which way round they lie.

A file holds only names and shapes. Where those leave a doubt, a tensor stays in float.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from cuqmv._arrays import Array
from cuqmv._checkpoints.checkpoint import Entry
from cuqmv._checkpoints.containers.safetensors import FLOATS
from cuqmv._checkpoints.experts import find_stacks
from cuqmv._runtime.device import Device

# A router's small errors pick other experts.
ROUTER = re.compile(r"router|gate_inp|(^|\.)(gate|wg|gating|gating_network)(\.|$)", re.IGNORECASE)
# Modules whose matrices no product reads: norms, convolutions, and state and position tables.
_TABLE = re.compile(
    r".*(norm|conv|bias).*|ln(_.*)?|ssm_(a|d)|a_log|attn_rel_b|.*_lerp.*|time_(decay|first|faaaa)"
    r"|time_mix_(?!key|value|receptance|gate|output).*",
    re.IGNORECASE,
)
_NO_WEIGHT = "bias", ".kernel"  # Flax's kernels are (K, N), and its experts' have more axes.

# llama-quantize also leaves these alone. llama.cpp reads many of them with operations that take
# only floats, and aborts on any other type.
_FLOAT_IN_GGUF = re.compile(
    r"(?<!weight)$|(^|\.)(position_embd|token_types|rel_pos|patch_embd|patch_merger)"
    r"|altup|laurel|per_layer_model_proj|engram_gate\.|ffn_gate_tid2eid|indexer\.[kq]_proj\."
    r"|sam\.(pos_embd|neck\.|net_)|^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd"
    r"|ssm_conv1d|conv_dw"
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_FLOAT_BY_ARCHITECTURE = {
    "limite": r"attn(_ve)?_gate\.|mudd_",
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"_(clip|res_query)\.|\.loop_"),
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "kimi-k31": _INDEXER,
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|ssm_([fg]_[ab]|beta)\."
    r"|attn_(kv_a_mqa|[kv]_b)\.",
    "xing4_0": "hc_",
    "vllm-decision2": r"^decision\.",
}

# transformers' Conv1D holds (K, N). Other models give these names to ordinary layers.
_CONV1D_NAMES = "c_attn", "c_fc", "c_fc2", "c_proj", "q_attn"
_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "btlm", "jais"


def find_matrices(entries: dict[str, Entry], metadata: Mapping[str, Any]) -> dict[str, Entry]:
    """Entries that read each as (N, K), or as (E, N, K)."""
    is_gguf = "general.architecture" in metadata
    floats = {
        name: entry
        for name, entry in entries.items()
        if _is_float(entry) and not (is_gguf and _stays_float_in_gguf(name, metadata))
    }
    stacks = find_stacks({name: entry.shape for name, entry in floats.items()})
    found = {
        name: _flipped(floats[name]) if is_transposed else floats[name]
        for name, is_transposed in stacks.items()
        if not name.endswith(_NO_WEIGHT)
    }
    floats = {name: entry for name, entry in floats.items() if len(entry.shape) == 2}
    # Where layers call their matrices `weight`, any other parameter of a module is a table.
    names_weights = any(name.endswith(".weight") for name in floats)
    experts, has_conv1d = _count_experts(entries), _has_conv1d(floats, entries, metadata)
    for name, entry in floats.items():
        module = name.removesuffix(".weight")
        block, _, own = module.rpartition(".")
        is_parameter = names_weights and block and not name.endswith("weight")
        is_router = ROUTER.search(module) or ("exp" not in own and experts[block] == entry.shape[0])
        if is_parameter or is_router or name.endswith(_NO_WEIGHT) or _TABLE.fullmatch(own):
            continue
        if own in _CONV1D_NAMES and has_conv1d is not False:
            if has_conv1d:
                found[name] = _flipped(entry)
        elif not _is_transposed(name, entries):
            found[name] = entry
    return found


def find_unknown_experts(entries: dict[str, Entry]) -> list[str]:
    """Float tensors that seem to hold a matrix for each expert."""
    return [
        name
        for name, entry in entries.items()
        if _is_float(entry) and len(entry.shape) == 3 and re.search("expert|moe", name)
    ]


def _is_float(entry: Entry) -> bool:
    is_matrix = len(entry.shape) in (2, 3) and min(entry.shape[-2:]) > 1 and entry.shape[0] > 0
    return is_matrix and entry.type in FLOATS.values() and not entry.quantized


def _stays_float_in_gguf(name: str, metadata: Mapping[str, Any]) -> bool:
    own = _FLOAT_BY_ARCHITECTURE.get(str(metadata["general.architecture"]))
    return bool(_FLOAT_IN_GGUF.search(name) or (own and re.search(own, name)))


def _count_experts(entries: dict[str, Entry]) -> dict[str, int]:
    """By the module that holds them. Its router has a row for each."""
    counts: dict[str, int] = defaultdict(int)
    for name in entries:
        if found := re.match(r"(.*)\.experts\.(\d{1,9})\.", name):
            counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)
    return counts


def _is_transposed(name: str, entries: dict[str, Entry]) -> bool | None:
    """As the length of the layer's bias shows; None if it does not."""
    shape, bias = entries[name].shape, entries.get(f"{name.removesuffix('.weight')}.bias")
    if not bias or len(shape) != 2 or shape[0] == shape[1]:
        return None
    return bias.shape == shape[1:] if bias.shape in (shape[:1], shape[1:]) else None


def _has_conv1d(
    floats: dict[str, Entry], entries: dict[str, Entry], metadata: Mapping[str, Any]
) -> bool | None:
    """Square layers show nothing, so one answer serves the whole model. None if there is none."""
    modules = {name: name.removesuffix(".weight").rpartition(".")[2] for name in floats}
    layers = {name: own for name, own in modules.items() if own in _CONV1D_NAMES}
    if by_biases := {_is_transposed(name, entries) for name in layers} - {None}:
        return by_biases.pop() if len(by_biases) == 1 else None
    # These two widen their input.
    shapes = [floats[name].shape for name, own in layers.items() if own in ("c_attn", "c_fc")]
    if by_shapes := {shape[0] < shape[1] for shape in shapes if shape[0] != shape[1]}:
        return by_shapes.pop() if len(by_shapes) == 1 else None
    return metadata["model_type"] in _CONV1D_MODELS if "model_type" in metadata else None


def _flipped(entry: Entry) -> Entry:
    *count, k, n = entry.shape
    return entry._replace(shape=(*count, n, k), read=partial(_flip, entry))


def _flip(entry: Entry, device: Device) -> Array:
    return entry.read(device).swapaxes(-1, -2)
