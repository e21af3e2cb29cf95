"""Weights that share an input."""

from typing import Any

from cuqmv._backends.gpu.replay import Replays
from cuqmv._runtime.lookup import DeviceLike
from cuqmv._weights.weight import QuantizedWeight, check_weight


class FusedWeight:
    """Weights that `linear`, `glu` and `moe` multiply together. It comes from `fuse`."""

    def __init__(self, *parts: QuantizedWeight) -> None:
        _check_parts(parts)
        self._parts = parts
        self._replays: Replays = {}

    @property
    def parts(self) -> tuple[QuantizedWeight, ...]:
        return self._parts

    @property
    def device(self) -> str:
        return self._parts[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def to(self, device: DeviceLike) -> "FusedWeight":
        return fuse(*(part.to(device) for part in self._parts))

    def shard(self, axis: int, rank: int, world_size: int) -> "FusedWeight":
        """The same shard of each part."""
        return fuse(*(part.shard(axis, rank, world_size) for part in self._parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, self._parts  # Pickles hold the name and module of `fuse`.

    def __repr__(self) -> str:
        return f"FusedWeight({', '.join(map(repr, self._parts))})"


def fuse(*parts: QuantizedWeight) -> FusedWeight:
    """Let weights with the same K and device share one launch. Nothing is copied.

    They may differ in N and in format. `linear` then gives a tuple, with a result for each. For
    `moe`, they are the (E, N, K) experts of a gate and an up.
    """
    return FusedWeight(*parts)


def _check_parts(parts: tuple[QuantizedWeight, ...]) -> None:
    if not parts:
        raise ValueError("fuse was given no weights; it needs at least one")
    for index, part in enumerate(parts):
        if check_weight(part, f"part {index}").shape[:-2] != parts[0].shape[:-2]:
            raise ValueError(
                f"part {index} has shape {part.shape} and part 0 has {parts[0].shape}; each must "
                "be one (N, K) matrix, or else all must have the same number of experts"
            )
        if part.shape[-1] != parts[0].shape[-1]:
            raise ValueError(
                f"part {index} has K = {part.shape[-1]} and part 0 has K = {parts[0].shape[-1]}; "
                "they share x, so K must be the same"
            )
        if part.device != parts[0].device:
            raise ValueError(
                f"part {index} is on {part.device} but part 0 is on {parts[0].device}; "
                f"move it with .to({parts[0].device!r})"
            )
