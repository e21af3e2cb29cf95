"""The arguments of a product that are no arrays."""

from typing import Any, NamedTuple

from cuqmv._arrays import Array
from cuqmv._ops import checks
from cuqmv._ops.norm import gain_and_eps


class Options(NamedTuple):
    eps: float = 0.0
    activation: str | None = None
    is_gated: bool = False
    out_dtype: Any = None
    invariant_up_to: int | None = None


def check_options(
    norm: object, activation: Any, is_gated: bool, out_dtype: Any, invariant_up_to: Any
) -> tuple[Array | None, Options]:
    """The norm's gain, and the rest."""
    gain, eps = gain_and_eps(norm)
    if is_gated or activation is not None:
        checks.check_activation(activation, is_gated)
    if invariant_up_to is not None:
        invariant_up_to = checks.check_count(invariant_up_to, "invariant_up_to")
    return gain, Options(eps, activation, is_gated, out_dtype, invariant_up_to)
