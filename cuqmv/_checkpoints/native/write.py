"""Writing cuqmv's own files, one tensor at a time."""

import json
from collections.abc import Mapping
from typing import IO, Any

from cuqmv._arrays import file_bytes
from cuqmv._checkpoints.checkpoint import Checkpoint
from cuqmv._checkpoints.containers import json_text
from cuqmv._checkpoints.containers.safetensors import DTYPES, MAX_RANK
from cuqmv._checkpoints.native import read as saved
from cuqmv._formats.description import describe_format, version_for
from cuqmv._interop.caller import on_host
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight

_TYPES = {name: type for type, name in DTYPES.items()}


def write_data(
    data: IO[bytes], mapping: Mapping[str, Any], metadata: Mapping[str, Any] | None
) -> bytes:
    """Gives the header that goes before them."""
    names = set(mapping)
    if "__metadata__" in names:
        raise ValueError("a name is '__metadata__', which safetensors keeps for itself")
    if metadata is None:
        metadata = mapping.metadata if isinstance(mapping, Checkpoint) else {}
    else:
        check_metadata(metadata)
    writer = _Writer(data, names)
    contents = {name: writer.add(name, mapping[name], name) for name in mapping}
    return writer.header(contents, dict(metadata))


def check_metadata(metadata: Mapping[str, Any]) -> None:
    """Before the work, and so that `load` can read it back."""
    try:
        kept = json.loads(_compact(dict(metadata)))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"metadata must be what JSON can hold ({error})") from error
    if len(kept) < len(metadata) or json_text.is_too_deep(kept):
        raise ValueError(
            f"metadata must have different keys, and at most {json_text.MAX_NESTING} levels"
        )


class _Writer:
    def __init__(self, data: IO[bytes], names: set[str]) -> None:
        self._data, self._names = data, names
        self._tensors: dict[str, Any] = {}
        self._version = 1  # The oldest that holds all so far.

    def add(self, stem: str, value: Any, name: str) -> dict[str, Any]:
        """Writes tensors whose names start with `stem`, and describes them."""
        if isinstance(value, FusedWeight | tuple):
            kind, parts = ("tuple", value) if isinstance(value, tuple) else ("fused", value.parts)
            if kind == "fused" and parts[0].ndim == 3:
                self._version = max(self._version, saved.FUSED_EXPERTS_VERSION)
            each = enumerate(parts)
            return {
                kind: [None if p is None else self.add(f"{stem}:{i}", p, name) for i, p in each]
            }
        if not isinstance(value, QuantizedWeight):
            if not hasattr(value, "__dlpack__"):
                raise TypeError(
                    f"{name!r} is a {type(value).__name__}; it must be a weight or an array"
                )
            self._write(stem, on_host(value, repr(name)), name)
            return {"array": stem}

        plain = handle(value).on_host()
        self._version = max(self._version, version_for(plain))
        for plane, stream in plain.streams.items():
            self._write(f"{stem}:{plane}", stream, name)
        described = describe_format(plain.format) | {"shape": plain.shape, "tensors": stem}
        if plain.order:
            self._write(f"{stem}:places", plain.order.positions, name)
            described["act_order"] = plain.order.k
        return described

    def header(self, contents: dict[str, Any], metadata: dict[str, Any]) -> bytes:
        own = {
            saved.VERSION_KEY: self._version,
            saved.CONTENTS_KEY: contents,
            saved.METADATA_KEY: metadata,
        }
        header = {"__metadata__": {key: _compact(value) for key, value in own.items()}}
        text, limits = _compact(header | self._tensors).encode(), json_text.SAVED
        if len(text) > limits.bytes or json_text.count_values(text) > limits.values:
            raise ValueError(
                f"{len(self._tensors)} tensors make a header of {len(text)} bytes, "
                "which is more than load accepts; save them in several files"
            )
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    def _write(self, tensor: str, array: Any, name: str) -> None:
        if array.dtype.name not in _TYPES or array.ndim > MAX_RANK:
            raise TypeError(
                f"{name!r} is {array.dtype} with {array.ndim} axes; "
                f"it must be one of {', '.join(_TYPES)}, with up to {MAX_RANK}"
            )
        if tensor in self._tensors or (tensor != name and tensor in self._names):
            raise ValueError(f"{name!r} needs the name {tensor!r}, which is taken; rename one")
        start = self._data.tell()
        self._data.write(file_bytes(array))
        self._tensors[tensor] = {
            "dtype": _TYPES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [start, self._data.tell()],
        }


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
