"""Checks of the arguments of cuqmv.models."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

from cuqmv._backends.operations.sample import Sampling
from cuqmv._interop.caller import on_host

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 1e30),
    "top_p": (0, 1),
    "min_p": (0, 1),
}
_RANGES |= {"repetition_penalty": (1e-3, 1e3), "presence_penalty": (-1e3, 1e3)}


def check_ids(ids: Any, name: str, vocabulary: int) -> list[int]:
    if hasattr(ids, "__dlpack__"):
        ids = on_host(ids, name).tolist()
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} is a {type(ids).__name__}; it must be a list of token ids")
    ids = list(ids)
    for id in ids:
        if type(id) is not int or not 0 <= id < vocabulary:
            check_integer(id, f"an id in {name}", 0, vocabulary - 1)
    return list(map(int, ids))


def check_integer(value: Any, name: str, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} is {value!r:.80}; it must be an integer")
    if int(value) < least or (most is not None and int(value) > most):
        rule = f"{least} or more" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} is {value}; it must be {rule}")
    return int(value)


def check_sampling(vocabulary: int, *, seed: int, top_k: int | None, **numbers: float) -> Sampling:
    """`numbers` are the other members of a Sampling."""
    for name, value in numbers.items():
        least, most = _RANGES[name]
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} is {value!r:.80}; it must be a number")
        if name == "top_p" and not least < value <= most:
            raise ValueError(f"top_p is {value}; it must be above 0, and at most 1")
        if not least <= value <= most:
            raise ValueError(f"{name} is {value}; it must be from {least:g} to {most:g}")
    top_k = vocabulary if top_k is None else check_integer(top_k, "top_k", 1)
    seed = check_integer(seed, "seed", 0, 2**64 - 1)
    return Sampling(seed=seed, top_k=top_k if top_k < vocabulary else 0, **numbers)
