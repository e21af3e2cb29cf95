"""Checking what a weight is indexed with."""

import numpy as np

from cuqmv._arrays import Array
from cuqmv._interop.caller import on_host


def find_indices(index: object, count: int, of: str) -> Array:
    """int64 on the host, counted from 0, with one axis or none. `of` names the `count` things."""
    if isinstance(index, slice):
        chosen = np.arange(count)[index]
    elif type(index) is int and abs(index) > count:  # It may fit no integer type.
        raise IndexError(f"{of[:-1]} {index} is out of range for {count} {of}")
    else:
        chosen = np.array([None]) if isinstance(index, tuple) else on_host(index, "the index")
    if not chosen.size:
        raise ValueError(f"the index is {index!r}, which picks no {of}; a weight cannot be empty")
    if chosen.dtype.kind not in "iu" or chosen.ndim > 1:
        raise TypeError(
            f"the index is {index!r}; it must be an integer, a slice, or integers along one axis"
        )
    for value in int(chosen.min()), int(chosen.max()):
        if not -count <= value < count:
            raise IndexError(f"{of[:-1]} {value} is out of range for {count} {of}")
    return np.asarray(chosen.astype(np.int64) % count)
