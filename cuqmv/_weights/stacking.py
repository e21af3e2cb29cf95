"""Experts, from matrices that were stored one by one, or joined with others."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from cuqmv._formats.plain import Plain
from cuqmv._interop.memory import making_room
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, check_matrix, check_shape, from_plain


def stack(weights: Iterable[QuantizedWeight]) -> QuantizedWeight:
    """An (E, N, K) weight that is an exact copy of E matrices of one shape, format and device."""
    if isinstance(weights, QuantizedWeight) or not isinstance(weights, Iterable):
        raise TypeError(f"weights is a {type(weights).__name__}; it must be a list of weights")
    matrices = [check_matrix(w, f"weight {index}") for index, w in enumerate(weights)]
    if not matrices:
        raise ValueError("stack was given no weights; it needs at least one")
    first = _traits(matrices[0])
    for index, w in enumerate(matrices):
        if handle(w).stored.order:
            raise ValueError(f"weight {index} has an act-order, which experts cannot have")
        for what, own in _traits(w).items():
            if own != first[what]:
                raise ValueError(
                    f"weight {index} has the {what} {own} and weight 0 has {first[what]}; "
                    "experts must have the same"
                )
    check_shape((len(matrices), *matrices[0].shape), "the stack")
    return _copy(matrices)


def split_experts(w: QuantizedWeight, pieces: Iterable[slice]) -> list[QuantizedWeight]:
    """For each slice, an exact copy of those rows of every expert."""
    (count, n, k), device = w.shape, handle(w).device
    numbers = np.arange(count * n).reshape(count, n)
    with device.current():
        rows = replace(handle(w).plain(), shape=(count * n, k))
        each = (rows.select(device.upload(numbers[:, piece].ravel())) for piece in pieces)
        return [from_plain(replace(p, shape=(count, p.shape[0] // count, k)), device) for p in each]


def _traits(w: QuantizedWeight) -> dict[str, object]:
    return {
        "shape": w.shape,
        "device": w.device,
        "format": w.format,
        "group size": w.group_size,
        "scales, zeros and offsets": ", ".join(
            map(str, handle(w).stored.format.by_row.fields.values())
        ),
    }


@making_room
def _copy(matrices: list[QuantizedWeight]) -> QuantizedWeight:
    format, device, (n, k) = (
        handle(matrices[0]).stored.format.by_row,
        handle(matrices[0]).device,
        matrices[0].shape,
    )
    with device.current():
        rows = len(matrices) * n
        streams = {p.name: device.empty((rows, p.row_bytes(k)), np.uint8) for p in format.planes}
        for index, w in enumerate(matrices):
            for name, stream in handle(w).plain().streams.items():
                streams[name][index * n : (index + 1) * n] = stream
        return from_plain(Plain(format, (len(matrices), n, k), streams), device)
