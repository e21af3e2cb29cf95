"""The arguments of a product that are no arrays."""

from typing import Any, NamedTuple

from cuqmv._arrays import Array
from cuqmv._backends.call import Call
from cuqmv._ops import checks
from cuqmv._ops.norm import RmsNorm


class Options(NamedTuple):
    eps: float = 0.0
    activation: str | None = None
    is_gated: bool = False
    out_dtype: Any = None
    invariant_up_to: int | None = None

    def describe(self, arrays: Call) -> Call:
        return arrays._replace(
            eps=self.eps,
            activation=self.activation,
            is_gated=self.is_gated,
            invariant_up_to=self.invariant_up_to,
        )


def check_options(
    norm: object, activation: Any, is_gated: bool, out_dtype: Any, invariant_up_to: Any
) -> tuple[Array | None, Options]:
    """The norm's gain, and the rest."""
    if not (norm is None or isinstance(norm, RmsNorm)):
        raise TypeError(f"norm is a {type(norm).__name__}; it must be a cuqmv.RmsNorm")
    if is_gated or activation is not None:
        checks.check_activation(activation, is_gated)
    if invariant_up_to is not None:
        invariant_up_to = checks.check_count(invariant_up_to, "invariant_up_to")
    gain, eps = (None, 0.0) if norm is None else (norm._gain, norm._eps)
    return gain, Options(eps, activation, is_gated, out_dtype, invariant_up_to)
