"""Choosing each token's experts."""

from functools import partial
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT32, AnyArray, Array
from cuqmv._backends.gpu.replay import Replays, replay
from cuqmv._backends.operations.route import Route
from cuqmv._interop.frameworks import framework_of
from cuqmv._ops import checks
from cuqmv._ops.norm import RmsNorm, gain_and_eps
from cuqmv._ops.running import Home, Results, run
from cuqmv._weights.weight import QuantizedWeight

MOST_EXPERTS = 1024  # The kernel keeps a token's logits in shared memory.
_SCORINGS = "softmax", "sigmoid"

_replays: Replays = {}  # No weight takes part that could keep them.


def route(
    x: AnyArray,
    router: Array,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    norm: RmsNorm | None = None,
) -> tuple[AnyArray, AnyArray]:
    """The `ids` and `weights` for `moe`, as int32 and float32 of shape (..., top_k).

    The logits are `norm(x) @ router.T + bias`, in float32, for a dense (E, K) router on x's device.
    The ids are those of the largest, from the largest down, and among equals the lowest first. The
    weights are their scores: the 'softmax' over all experts, or the 'sigmoid' of each. With
    `normalize`, a token's weights are divided by their sum.
    """
    top_k = checks.check_count(top_k, "top_k")
    if not isinstance(scoring, str) or scoring not in _SCORINGS:
        raise ValueError(f"scoring is {scoring!r}; it must be 'softmax' or 'sigmoid'")
    if not isinstance(normalize, bool | np.bool_):
        raise TypeError(f"normalize is {normalize!r}; it must be True or False")
    gain, eps = gain_and_eps(norm)
    options = top_k, scoring, normalize, eps
    results: Any = replay(_replays, options, (x, router, gain, bias, None, None, None))
    if not results:
        if isinstance(router, QuantizedWeight):
            raise TypeError("router is a QuantizedWeight; it must be dense, as from dequantize")
        framework_of(router, "router")  # Raises unless it is an array.
        arrays = {"x": x, "router": router, "gain": gain, "bias": bias, "results": (None, None)}
        op = Route(**arrays, eps=eps, scoring=scoring, normalizes=bool(normalize))
        results = run(op, partial(_check, top_k), Home(None, _replays, options))
    return results[0], results[1]


def _check(top_k: int, op: Route) -> Results:
    x, router, bias = op.x, op.router, op.bias
    checks.check_floats(x, "x")
    checks.check_floats(router, "router")
    if router.ndim != 2 or not router.size or x.shape[-1:] != router.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and router {router.shape}; they must be (..., K) and (E, K), "
            "and the router not empty"
        )
    experts = len(router)
    if not top_k <= experts <= MOST_EXPERTS:
        raise ValueError(
            f"top_k is {top_k}, and the router has {experts} experts; it must have at least "
            f"top_k, and at most {MOST_EXPERTS}"
        )
    if bias is not None:
        checks.check_floats(bias, "bias", (experts,))
    shape = *x.shape[:-1], top_k
    checks.check_gain(op.gain, x)
    return Results([shape, shape], [np.dtype(np.int32), FLOAT32])
