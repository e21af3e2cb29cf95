"""The weight that users hold."""

import math
import operator
from typing import Any

from cuqmv._arrays import Array, Shape
from cuqmv._backends.gpu.replay import Replays
from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._formats.plain import Plain
from cuqmv._runtime.device import CPU, Device, Gpu, resolve
from cuqmv._weights.shard import cut, find_piece


class QuantizedWeight:
    """An immutable (N, K) matrix of packed integer codes with their scales, or E of them.

    It comes from `load`, `quantize`, `pack` or `from_executorch`.
    """

    __array_ufunc__ = None  # Makes NumPy and CuPy leave `x @ w` to this class.

    _stored: Plain | Tiled
    _device: Device
    _replays: Replays

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a QuantizedWeight comes from load, quantize, pack or from_executorch")

    @property
    def shape(self) -> Shape:
        """(N, K), or (E, N, K) for experts."""
        stored = self._stored
        return (stored.shape[0], stored.order.k) if stored.order else stored.shape

    @property
    def format(self) -> str:
        return self._stored.format.name

    @property
    def device(self) -> str:
        """'cpu', or a numbered GPU such as 'cuda:0'."""
        return self._device.name

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device, with scales and padding."""
        return self._stored.nbytes

    @property
    def bits_per_weight(self) -> float:
        """The size of the codes and scales, without padding, over the number of weights."""
        planes, k = self._stored.format.planes, self._stored.shape[-1]
        return sum(plane.bits * plane.length(k) for plane in planes) / self.shape[-1]

    @property
    def T(self) -> "_Transposed":  # noqa: N802
        """For writing `x @ w.T`."""
        return _Transposed(self)

    def to(self, device: str | None) -> "QuantizedWeight":
        """The same weight on 'cpu', 'cuda' or 'cuda:1'; itself if it is there already."""
        target = resolve(device)
        if target is self._device:
            return self
        return from_plain(self._plain().converted(target.upload), target)

    def shard(self, axis: int, rank: int, world_size: int) -> "QuantizedWeight":
        """Piece `rank` of `world_size` equal ones along an axis, exactly, on the same device.

        Along K no group may be cut, except one that spans the whole row, and those of an act-order
        weight.
        """
        axis, piece = find_piece(self.shape, self._stored, axis, rank, world_size)
        with self._device.current():
            return from_plain(cut(self._plain(), axis, piece, self._device), self._device)

    def _plain(self) -> Plain:
        """On the weight's device."""
        return self._stored.to_plain() if isinstance(self._stored, Tiled) else self._stored

    def __getitem__(self, expert: int) -> "QuantizedWeight":
        """One expert of an (E, N, K) weight. It shares the memory."""
        if len(self.shape) != 3:
            raise TypeError(f"only (E, N, K) weights take an index; this one is {self.shape}")
        try:
            index = operator.index(expert)
        except TypeError:
            raise TypeError(f"the expert is {expert!r}; it must be an integer") from None
        if not -self.shape[0] <= index < self.shape[0]:
            raise IndexError(f"expert {index} is out of range for {self.shape[0]} experts")
        return _wrap(self._stored.expert(index % self.shape[0]), self._device)

    def __matmul__(self, v: Array) -> Array:
        """(K,) gives (N,), and (..., K, M) gives (..., N, M)."""
        from cuqmv._ops.products import (
            matmul,  # The operators are the only imports against the grain.
        )

        return matmul(self, v)

    def __rmatmul__(self, x: Array) -> Array:
        raise TypeError(f"a weight of shape {self.shape} multiplies as x @ w.T, not as x @ w")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._plain().converted(CPU.upload), self.device)

    def __copy__(self) -> "QuantizedWeight":
        return self

    def __deepcopy__(self, memo: object) -> "QuantizedWeight":
        return self

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(shape={self.shape}, format={self.format!r}, device={self.device!r})"
        )


class _Transposed:
    __array_ufunc__ = None

    def __init__(self, weight: QuantizedWeight) -> None:
        self.T = weight

    def __rmatmul__(self, x: Array) -> Array:
        from cuqmv._ops.products import linear

        return linear(x, self.T)

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def from_plain(plain: Plain, device: Device) -> QuantizedWeight:
    """`plain` must be on `device`."""
    if isinstance(device, Gpu):
        return _wrap(Tiled.from_plain(plain, device), device)
    return _wrap(plain, CPU)


def check_shape(shape: Shape, name: str) -> None:
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"{name} has shape {shape}; it must be (N, K) or (E, N, K), and not empty")
    if max(math.prod(shape[:-1]), shape[-1]) > 1 << 30:
        raise ValueError(f"{name} has shape {shape}; rows and columns are each limited to 2**30")


def _unpickle(plain: Plain, device: str) -> QuantizedWeight:
    return _wrap(plain, CPU).to(device)


def _wrap(stored: Plain | Tiled, device: Device) -> QuantizedWeight:
    weight = object.__new__(QuantizedWeight)
    weight._stored, weight._device, weight._replays = stored, device, {}
    return weight
