"""Experts, from matrices that were stored one by one."""

from collections.abc import Iterable

import numpy as np

from cuqmv._formats.plain import Plain
from cuqmv._interop.memory import making_room
from cuqmv._weights.weight import QuantizedWeight, check_matrix, check_shape, from_plain

_ALIKE = "shape", "device", "format", "group size", "scales, zeros and offsets"


def stack(weights: Iterable[QuantizedWeight]) -> QuantizedWeight:
    """An (E, N, K) weight that is an exact copy of E matrices of one shape, format and device."""
    if isinstance(weights, QuantizedWeight) or not isinstance(weights, Iterable):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a list of weights")
    matrices = [check_matrix(w, f"weight {index}") for index, w in enumerate(weights)]
    if not matrices:
        raise ValueError("stack was given no weights; it needs at least one")
    for index, w in enumerate(matrices):
        if w._stored.order:
            raise ValueError(f"weight {index} has an act-order, which experts cannot have")
        for what, own, first in zip(_ALIKE, _traits(w), _traits(matrices[0]), strict=True):
            if own != first:
                raise ValueError(
                    f"weight {index} has the {what} {own} and weight 0 has {first}; "
                    "experts must have the same"
                )
    check_shape((len(matrices), *matrices[0].shape), "the stack")
    return _copy(matrices)


def _traits(w: QuantizedWeight) -> tuple[object, ...]:
    fields = ", ".join(map(str, w._stored.format.fields.values()))
    return w.shape, w.device, w.format, w.group_size, fields


@making_room
def _copy(matrices: list[QuantizedWeight]) -> QuantizedWeight:
    format, device, (n, k) = matrices[0]._stored.format, matrices[0]._device, matrices[0].shape
    with device.current():
        rows = len(matrices) * n
        streams = {p.name: device.empty((rows, p.row_bytes(k)), np.uint8) for p in format.planes}
        for index, w in enumerate(matrices):
            for name, stream in w._plain().streams.items():
                streams[name][index * n : (index + 1) * n] = stream
        return from_plain(Plain(format, (len(matrices), n, k), streams), device)
