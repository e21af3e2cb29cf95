"""A weight as it is pickled: what a saved file holds of it, in Python's own types alone."""

import math
from typing import Any

import numpy as np

from cuqmv._formats.act_order import Order
from cuqmv._formats.description import VERSION, describe_format, read_format, version_for
from cuqmv._formats.plain import Plain


def to_saved(plain: Plain) -> dict[str, Any]:
    """`plain` must be on the host."""
    return describe_format(plain.format) | {
        "version": version_for(plain),
        "shape": tuple(map(int, plain.shape)),
        "planes": {name: stream.tobytes() for name, stream in plain.streams.items()},
        "places": plain.order.data if plain.order else None,
    }


def from_saved(saved: dict[str, Any]) -> Plain:
    if saved["version"] > VERSION:
        raise ValueError(
            f"a pickled weight has the format version {saved['version']}, and this cuqmv reads "
            f"versions up to {VERSION}; a newer pickle needs a newer cuqmv"
        )
    if not (format := read_format(saved)):
        raise ValueError(f"a pickled weight has a damaged format, named {saved['format']!r}")
    shape, streams = saved["shape"], {}
    for plane in format.planes:
        data = np.frombuffer(saved["planes"][plane.name], np.uint8)
        streams[plane.name] = data.reshape(math.prod(shape[:-1]), plane.row_bytes(shape[-1])).copy()
    return Plain(format, shape, streams, Order(saved["places"]) if saved["places"] else None)
