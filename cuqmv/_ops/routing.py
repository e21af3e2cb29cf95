"""Choosing each token's experts."""

from functools import partial
from typing import Any

import numpy as np

from cuqmv._arrays import FLOAT32, AnyArray, Array
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.replay import Replays, replay
from cuqmv._interop.frameworks import framework_of
from cuqmv._ops import checks
from cuqmv._ops.norm import RmsNorm
from cuqmv._ops.options import check_options
from cuqmv._ops.running import Results, run
from cuqmv._weights.weight import QuantizedWeight

MOST_EXPERTS = 1024  # The kernel keeps a token's logits in shared memory.
_SCORINGS = "softmax", "sigmoid"

_replays: Replays = {}  # No weight takes part, to keep them.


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
    gain, options = check_options(norm, None, False, None, None)
    operation = top_k, scoring, normalize, options.eps
    results: Any = replay(_replays, operation, (x, None, None, gain, bias, router, None, None))
    if not results:
        if isinstance(router, QuantizedWeight):
            raise TypeError("router is a QuantizedWeight; it must be dense, as from dequantize")
        framework_of(router, "router")  # Raises unless it is an array.
        call = Call((), x, (None, None), (bias,), activation=scoring, gain=gain, eps=options.eps)
        call = call._replace(router=router, normalizes=bool(normalize))
        results = run(call, "x", partial(_check, top_k), _replays, operation)
    return results[0], results[1]


def _check(top_k: int, call: Call) -> Results:
    x, router, (bias,) = call.x, call.router, call.biases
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
    checks.check_shared_options(call, shape)
    return Results([shape, shape], [np.dtype(np.int32), FLOAT32])
