"""Undoing what llama.cpp's converter does to the tensors of Qwen3.5, under their GGUF names.

In a GGUF value head h reads key head h % keys, and in transformers h // (values / keys). So every
tensor with a part for each value head is reordered.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cuqmv._checkpoints.files import File
from cuqmv._transformers import tensors
from cuqmv._transformers.tensors import Reader

_IN_LAYER = re.compile(r"(blk\.\d+\.)(\w+)(.*)")


def undo(readers: Mapping[str, Reader], config: Any, file: File) -> dict[str, Reader]:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if values % keys:
        raise file.error(
            f"it has {values} value heads, which is no multiple of its {keys} key heads"
        )
    # These give the file's row for each row of the model.
    heads = np.arange(values).reshape(-1, keys).T.ravel()
    v = np.arange(values * config.linear_value_head_dim).reshape(values, -1)[heads].ravel()
    qk = np.arange(2 * keys * config.linear_key_head_dim)
    qkv = np.concatenate([qk, len(qk) + v])
    rows = {"attn_qkv": qkv, "ssm_conv1d": qkv, "attn_gate": v}
    rows |= dict.fromkeys(("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"), heads)
    parts = {role: [role] for role in rows}
    parts |= {
        "attn_qkv_gate": ["attn_qkv", "attn_gate"],
        "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    }

    @lru_cache(maxsize=1)  # The parts of a fused tensor are read one after the other.
    def checked(name: str, axis: int, length: int) -> Any:
        value = readers[name]()
        if value.ndim <= axis or value.shape[axis] != length:
            shape = tuple(value.shape)
            raise file.error(f"{name!r} has shape {shape}, but its keys make axis {axis} {length}")
        return value

    found = {}
    for name, read in readers.items():
        match = _IN_LAYER.fullmatch(name)
        layer, role, ending = match.groups() if match else ("", name, "")
        if role in parts:
            start, length = 0, sum(len(rows[own]) for own in parts[role])
            for own in parts[role]:
                pick = partial(tensors.select, rows=start + rows[own])
                found[layer + own + ending] = _then(partial(checked, name, 0, length), pick)
                start += len(rows[own])
            if role == "ssm_a":  # It holds -exp(A_log).
                found[name] = _then(found[name], lambda a: (-a.float()).log())
        elif role == "ssm_out":
            pick = partial(tensors.select_columns, columns=v)
            found[name] = _then(partial(checked, name, 1, len(v)), pick)
        elif name.endswith("norm.weight") and role != "ssm_norm":
            found[name] = _then(read, lambda gain: tensors.dense(gain).float() - 1)
        else:
            found[name] = read
    return found


def _then(read: Reader, change: Callable[[Any], Any]) -> Reader:
    return lambda: change(read())
