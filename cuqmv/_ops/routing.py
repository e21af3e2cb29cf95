"""Choosing each token's experts."""

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import FLOAT32, AnyArray, Array
from cuqmv._backends.gpu.replay import Replays, replay
from cuqmv._backends.operations.route import Route
from cuqmv._interop.frameworks import framework_of
from cuqmv._ops import checks
from cuqmv._ops.norm import RmsNorm, gain_and_eps
from cuqmv._ops.running import Home, Results, run
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight

# A warp has registers for so many logits, and a lane for each group.
MOST_EXPERTS, _MOST_GROUPS = 1024, 32
_SCORINGS = "softmax", "sigmoid"

_replays: Replays = {}  # For routers that are arrays, which cannot keep them.


class _Options(NamedTuple):
    """They have the names of Route's fields."""

    scoring: str
    normalizes: bool
    groups: int
    top_groups: int
    scale: float
    eps: float


def route(
    x: AnyArray,
    router: Array | QuantizedWeight,
    top_k: int,
    *,
    scoring: str = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    norm: RmsNorm | None = None,
    correction_bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    out: Sequence[Array | None] | None = None,
) -> tuple[AnyArray, AnyArray]:
    """The `ids` and `weights` for `moe`, as int32 and float32 of shape (..., top_k).

    The logits are `norm(x) @ router.T + bias`, in float32. The (E, K) router is an array on x's
    device, or a weight in `float16` or `bfloat16`. An expert's score is the 'softmax' over all
    logits, or the 'sigmoid' of its own. The ids are those of the largest scores, from the largest
    down, and among equals the lowest first. The weights are those scores, divided by their sum with
    `normalize`, and times `scale`. `out` is a pair of arrays that receive the results.

    `correction_bias`, of (E,), is added to the scores for the choice, but not for the weights. With
    `groups`, the experts form so many equal runs, and only the best `top_groups` take part. A group
    is as good as its best score, or with a `correction_bias` as the sum of its best two.
    """
    top_k = checks.check_count(top_k, "top_k")
    gain, eps = gain_and_eps(norm)
    options = _check_options(scoring, normalize, groups, top_groups, scale, eps)
    outs = checks.check_each(out, "out", 2, "it must be a tuple of 2: the ids and the weights")
    own = handle(router) if isinstance(router, QuantizedWeight) else None
    dense, replays, key = (
        None if own else router,
        own.replays if own else _replays,
        (top_k, options),
    )
    results: Any = replay(replays, key, (x, dense, gain, bias, correction_bias, None, *outs))
    if not results:
        if not own:
            framework_of(router, "router")  # Raises unless it is an array.
        op = Route(
            x=x,
            router=dense,
            weights=(own.stored,) if own else (),
            gain=gain,
            bias=bias,
            corrections=correction_bias,
            results=outs,
            **options._asdict(),
        )
        results = run(op, partial(_check, top_k), Home(own.device if own else None, replays, key))
    return results[0], results[1]


def _check_options(
    scoring: Any, normalize: Any, groups: Any, top_groups: Any, scale: Any, eps: float
) -> _Options:
    if not isinstance(scoring, str) or scoring not in _SCORINGS:
        raise ValueError(f"scoring is {scoring!r}; it must be 'softmax' or 'sigmoid'")
    if not isinstance(normalize, bool | np.bool_):
        raise TypeError(f"normalize is {normalize!r}; it must be True or False")
    if isinstance(scale, bool) or not isinstance(scale, float | numbers.Real):
        raise TypeError(f"scale is {scale!r}; it must be a number")
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}; it must be finite")
    if (groups := checks.check_count(groups, "groups")) > 1 and top_groups is None:
        raise ValueError(f"groups is {groups}, so top_groups must say how many of them take part")
    top_groups = 1 if top_groups is None else checks.check_count(top_groups, "top_groups")
    if not top_groups <= groups <= _MOST_GROUPS:
        raise ValueError(
            f"groups is {groups} and top_groups {top_groups}; groups must be at least top_groups, "
            f"and at most {_MOST_GROUPS}"
        )
    return _Options(scoring, bool(normalize), groups, top_groups, float(scale), eps)


def _check(top_k: int, op: Route) -> Results:
    x, router = op.x, op.weights[0] if op.weights else op.router
    checks.check_floats(x, "x")
    if not op.weights:
        checks.check_floats(router, "router")
    elif not can_route(router):
        raise TypeError(
            f"router is a weight in {router.format.name}; it must be in float16 or bfloat16, "
            "or an array, as from dequantize"
        )
    if len(router.shape) != 2 or 0 in router.shape or x.shape[-1:] != router.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and router {router.shape}; they must be (..., K) and (E, K), "
            "and the router not empty"
        )
    if not top_k <= op.experts <= MOST_EXPERTS:
        raise ValueError(
            f"top_k is {top_k}, and the router has {op.experts} experts; it must have at least "
            f"top_k, and at most {MOST_EXPERTS}"
        )
    size, rest = divmod(op.experts, op.groups)
    if rest or size * op.top_groups < top_k:
        raise ValueError(
            f"groups is {op.groups} and top_groups {op.top_groups}; the {op.experts} experts must "
            f"form equal groups, and the top ones hold at least top_k, which is {top_k}"
        )
    for name, bias in ("bias", op.bias), ("correction_bias", op.corrections):
        if bias is not None:
            checks.check_floats(bias, name, (op.experts,))
    shape = *x.shape[:-1], top_k
    checks.check_gain(op.gain, x)
    return Results([shape, shape], [np.dtype(np.int32), FLOAT32])


def can_route(w: Any) -> bool:
    """Whether a stored weight, or its layout, can be a router."""
    return bool(w.format.is_float and w.order is None)
