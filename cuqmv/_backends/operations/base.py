"""What the records of all operations share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from cuqmv._arrays import Array


@dataclass(frozen=True, kw_only=True)
class Operation(ABC):
    """On its way, a record holds the caller's arrays, then views of them, and then their layouts.

    Each array has a slot. An input's slot is the name of its field, with a number if the field is
    a tuple, and the results' slots are `out 0`, `out 1` and so on.
    """

    # The fields that hold the caller's arrays, each with the name that error messages give it.
    INPUTS: ClassVar[dict[str, str]]
    # Those of them that hold a tuple of arrays.
    TUPLES: ClassVar[tuple[str, ...]] = ()
    # The slots whose kernels move 16 bytes at a time. A misaligned array there is copied.
    ALIGNED: ClassVar[tuple[str, ...]] = ()
    # The inputs that a result may overwrite with no copy, if it is the very same array.
    REUSABLE: ClassVar[tuple[str, ...]] = ()

    results: tuple[Any, ...]
    weights: tuple[Any, ...] = ()  # As they are stored.
    state: tuple[Any, ...] = ()  # The library's own arrays, which the operation updates in place.

    @abstractmethod
    def compute(self) -> None:
        """The operation's meaning, on NumPy arrays."""

    def run_on_cpu(self) -> None:
        with np.errstate(all="ignore"):  # Infinities and NaNs pass in silence, as on a GPU.
            self.compute()

    @property
    def inputs(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for field in self.INPUTS:
            if field in self.TUPLES:
                found |= {f"{field} {i}": array for i, array in enumerate(getattr(self, field))}
            else:
                found[field] = getattr(self, field)
        return found

    @property
    def outputs(self) -> dict[str, Any]:
        return {f"out {i}": result for i, result in enumerate(self.results)}

    @property
    def arrays(self) -> dict[str, Any]:
        """The inputs and then the results, by slot, with None for those that are absent."""
        return self.inputs | self.outputs

    def with_inputs(self, convert: Callable[[Any, str], Any], **changes: Any) -> Self:
        """`convert` is given each input that is there, and its name for error messages."""

        def each(value: Any, name: str) -> Any:
            return None if value is None else convert(value, name)

        for field, name in self.INPUTS.items():
            value = getattr(self, field)
            if field in self.TUPLES:
                changes[field] = tuple(each(array, name) for array in value)
            else:
                changes[field] = each(value, name)
        return replace(self, **changes)


def rms_normed(x: Array, gain: Array | None, eps: float) -> Array:
    """It works in float64, where no square overflows. Without a gain, x stays as it is."""
    if gain is None:
        return x
    wide = np.array(x, np.float64, order="C")
    wide /= np.sqrt(np.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return wide * gain.astype(np.float64)
