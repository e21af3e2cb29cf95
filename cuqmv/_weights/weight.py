"""The weight that users hold."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cuqmv._arrays import AnyArray, Array, Shape
from cuqmv._backends.gpu.tiled import Tiled
from cuqmv._formats.pickling import from_saved, to_saved
from cuqmv._formats.plain import Plain
from cuqmv._interop.memory import making_room
from cuqmv._runtime.device import CPU, Device, Gpu
from cuqmv._runtime.lookup import DeviceLike, resolve
from cuqmv._weights.handle import Handle
from cuqmv._weights.indexing import find_indices
from cuqmv._weights.shard import cut, find_piece

# The operations that stand behind `@` lie above the weights, so cuqmv/_api.py enters them here.
OPERATORS: dict[str, Callable[..., Any]] = {}
# Likewise, cuqmv/_torch/ enters what turns a weight, or a cache, into torch's tensors.
OPERAND_MAKERS: dict[str, Callable[[Any], Any]] = {}


class TorchState:
    """What cuqmv.torch keeps with a weight."""

    def __init__(self, own: Handle) -> None:
        self._handle = own
        # Once a torch module holds the weight, this answers for it as a dense tensor would.
        self.stand_in: Any = None

    @cached_property
    def operand(self) -> Any:
        """The weight's memory as tensors, which a compiled graph takes as its inputs.

        A guard of a graph that was compiled for another weight may be the first to read this, and
        guards can only read attributes. So the attribute makes itself.
        """
        return OPERAND_MAKERS["torch"](self._handle)


class QuantizedWeight:
    """An immutable (N, K) matrix of packed integer codes with their scales, or E of them.

    It comes from `load`, `quantize`, `pack` or `from_executorch`.
    """

    __array_ufunc__ = None  # Makes NumPy and CuPy leave `x @ w` to this class.

    def __init__(self, own: Handle | None = None, /) -> None:
        if not isinstance(own, Handle):
            raise TypeError("a QuantizedWeight comes from load, quantize, pack or from_executorch")
        self._handle, self._torch_state = own, TorchState(own)

    @property
    def shape(self) -> Shape:
        """(N, K), or (E, N, K) for experts."""
        stored = self._handle.stored
        return (stored.shape[0], stored.order.k) if stored.order else stored.shape

    @property
    def ndim(self) -> int:
        return len(self._handle.stored.shape)

    @property
    def group_size(self) -> int | None:
        """The columns that share a scale: -1 for the whole row, and None for 16-bit floats."""
        return (
            None if self._handle.stored.format.is_float else self._handle.stored.format.group_size
        )

    @property
    def format(self) -> str:
        return self._handle.stored.format.name

    @property
    def device(self) -> str:
        """'cpu', or a numbered GPU such as 'cuda:0'."""
        stand_in = self._torch_state.stand_in
        return self._handle.device.name if stand_in is None else stand_in.device

    @property
    def nbytes(self) -> int:
        """The memory that it takes on its device, with scales and padding."""
        return self._handle.stored.nbytes

    @property
    def bits_per_weight(self) -> float:
        """The size of the codes and scales, without padding, over the number of weights."""
        return self._handle.stored.format.row_bits(self._handle.stored.shape[-1]) / self.shape[-1]

    @property
    def T(self) -> "_Transposed":  # noqa: N802
        """For writing `x @ w.T`."""
        return _Transposed(self)

    @making_room
    def to(self, device: DeviceLike) -> "QuantizedWeight":
        """The same weight on 'cpu', 'cuda' or 'cuda:1'; itself if it is there already."""
        target = resolve(device)
        if target is self._handle.device:
            return self
        return from_plain(self._handle.on_host().converted(target.upload), target)

    @making_room
    def shard(self, axis: int, rank: int, world_size: int) -> "QuantizedWeight":
        """Piece `rank` of `world_size` equal ones along an axis, exactly, on the same device.

        Along K no group may be cut, except one that spans the whole row, and those of an act-order
        weight.
        """
        axis, piece = find_piece(self.shape, self._handle.stored, axis, rank, world_size)
        with self._handle.device.current():
            return from_plain(
                cut(self._handle.plain(), axis, piece, self._handle.device), self._handle.device
            )

    @making_room
    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> "QuantizedWeight":
        """Some rows, or some experts of an (E, N, K) weight, exactly.

        A slice or an array of integers gives a copy. One integer gives one expert, which shares the
        memory.
        """
        count, of = self.shape[0], "rows" if self.ndim == 2 else "experts"
        chosen = find_indices(index, count, of)
        if chosen.ndim:
            with self._handle.device.current():
                return from_plain(
                    self._handle.plain().select(self._handle.device.upload(chosen)),
                    self._handle.device,
                )
        if self.ndim == 2:
            raise TypeError(
                f"only (E, N, K) weights take an index that is one integer; this one is "
                f"{self.shape}, so give a slice, or use take for a dense row"
            )
        return wrap(self._handle.stored.expert(int(chosen)), self._handle.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The dense weight in float32, for one on the CPU."""
        if isinstance(self._handle.stored, Tiled):
            raise TypeError(
                f"the weight is on {self.device}; use w.to('cpu') first, or cuqmv.dequantize(w)"
            )
        if copy is False:
            raise ValueError("copy is False, but a packed weight has no dense memory to share")
        dense = np.empty(self.shape, np.float32)
        with np.errstate(all="ignore"):
            self._handle.stored.write_dense(dense)
        return dense.astype(dense.dtype if dtype is None else dtype, copy=False)

    def __matmul__(self, v: AnyArray) -> AnyArray:
        """(K,) gives (N,), and (..., K, M) gives (..., N, M)."""
        y: AnyArray = OPERATORS["w @ v"](self, v)
        return y

    def __rmatmul__(self, x: Array) -> Array:
        raise TypeError(f"a weight of shape {self.shape} multiplies as x @ w.T, not as x @ w")

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_saved, (to_saved(self._handle.on_host()), self._handle.device.name)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            stand_in = self._torch_state.stand_in
            if stand_in is None or name not in stand_in.ATTRIBUTES:
                raise AttributeError(
                    f"a QuantizedWeight is packed and immutable, and has no attribute {name!r}"
                )
            return getattr(stand_in, name)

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
        self.T, self.shape, self.ndim = weight, weight.shape[::-1], weight.ndim

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.T.__array__(dtype, copy).T

    def __rmatmul__(self, x: AnyArray) -> AnyArray:
        y: AnyArray = OPERATORS["x @ w.T"](x, self.T)
        return y

    def __repr__(self) -> str:
        return f"{self.T!r}.T"


def torch_state(w: QuantizedWeight) -> TorchState:
    return w._torch_state


def from_plain(plain: Plain, device: Device) -> QuantizedWeight:
    """`plain` must be on `device`."""
    if isinstance(device, Gpu):
        return wrap(Tiled.from_plain(plain, device), device)
    return wrap(plain, CPU)


def check_weight(w: object, name: str = "the weight") -> QuantizedWeight:
    if not isinstance(w, QuantizedWeight):
        raise TypeError(
            f"{name} is a {type(w).__name__}; it must be a QuantizedWeight, "
            "from load, quantize, pack or from_executorch"
        )
    return w


def check_matrix(w: object, name: str = "the weight") -> QuantizedWeight:
    w = check_weight(w, name)
    if len(w.shape) != 2:
        raise ValueError(f"{name} has shape {w.shape}; it must be one (N, K) matrix, such as w[0]")
    return w


def check_shape(shape: Shape, name: str) -> None:
    if len(shape) not in (2, 3) or 0 in shape:
        raise ValueError(f"{name} has shape {shape}; it must be (N, K) or (E, N, K), and not empty")
    if max(math.prod(shape[:-1]), shape[-1]) > 1 << 30:
        raise ValueError(f"{name} has shape {shape}; rows and columns are each limited to 2**30")


def _from_saved(saved: dict[str, Any], device: str) -> QuantizedWeight:
    """Pickles hold this function's name and module, so neither may change."""
    return _unpickle(from_saved(saved), device)


def _unpickle(plain: Plain, device: str) -> QuantizedWeight:
    """Pickles of release 0.1.0 hold this function's name, and those of the classes in `plain`."""
    return wrap(plain, CPU).to(device)


def wrap(stored: Plain | Tiled, device: Device) -> QuantizedWeight:
    return QuantizedWeight(Handle(stored, device))
