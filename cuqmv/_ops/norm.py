"""The norm that a product can apply to its x."""

from numbers import Real

from cuqmv._arrays import FLOAT32, Array, is_float, number
from cuqmv._interop.caller import Caller
from cuqmv._interop.dynamo import is_compiling
from cuqmv._runtime.device import Gpu


class RmsNorm:
    """`x / sqrt(mean(x ** 2) + eps) * gain` along x's last axis, for the `norm` of a product.

    `gain` is (K,), of any float type, on the weight's device. It is not copied, unless it is
    float64, which is rounded to float32.
    """

    def __init__(self, gain: Array, *, eps: float = 1e-5) -> None:
        if isinstance(eps, bool) or not isinstance(eps, (float, Real)):
            raise TypeError(f"eps is {eps!r}; it must be a number")
        if not 0 <= float(eps) <= 2.0**100:
            raise ValueError(f"eps is {eps}; it must be 0 or more, and at most 2**100")
        self._gain: Array = gain if is_compiling(gain) else _checked(gain)
        self._eps: float = float(eps)

    @property
    def gain(self) -> Array:
        return self._gain

    @property
    def eps(self) -> float:
        return self._eps

    def __repr__(self) -> str:
        return f"RmsNorm(gain of shape {tuple(self._gain.shape)}, eps={self._eps})"


def gain_and_eps(norm: object, name: str = "norm") -> tuple[Array | None, float]:
    if norm is None:
        return None, 0.0
    if not isinstance(norm, RmsNorm):
        raise TypeError(f"{name} is a {type(norm).__name__}; it must be a cuqmv.RmsNorm")
    return norm._gain, norm._eps


class UncheckedNorm(RmsNorm):
    """For torch's operators. RmsNorm's checks take longer than a product, which checks its gain."""

    def __init__(self, gain: Array, eps: float) -> None:
        self._gain, self._eps = gain, eps


def _checked(gain: Array) -> Array:
    """Whether torch wants its gradient is a matter for each call."""
    plain = gain.detach() if getattr(gain, "requires_grad", False) else gain
    with Caller(plain, "gain") as caller:
        view = caller.view(plain, "gain")
        if not is_float(view.dtype):
            raise TypeError(f"gain is {view.dtype}; it must hold floats")
        if view.ndim != 1 or not view.size:
            raise ValueError(f"gain has shape {view.shape}; it must be (K,)")
        if number(view.dtype):
            return gain
        rounded = view.astype(FLOAT32)
        if isinstance(caller.device, Gpu):
            caller.device.synchronize()  # It may be used on any stream.
        return rounded
