"""Products in which each token picks its matrices."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from cuqmv._arrays import AnyArray, Array
from cuqmv._backends.gpu.replay import replay
from cuqmv._backends.operations.product import Mixture, Product
from cuqmv._interop.frameworks import FloatType, framework_of
from cuqmv._ops import checks
from cuqmv._ops.norm import RmsNorm
from cuqmv._ops.options import check_options
from cuqmv._ops.running import Home, Results, run
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.handle import fused_replays, handle
from cuqmv._weights.weight import QuantizedWeight, check_weight

_NO_BIASES = None, None, None
_OF_BIASES = "it must be a tuple of 3: those of gate, up and down"


def gather_linear(
    x: AnyArray, experts: QuantizedWeight, ids: Array, *, out: Array | None = None
) -> AnyArray:
    """`y[t, j] = x[t] @ experts[ids[t, j]].T`, for (E, N, K) experts and (T, k) ids.

    x is (T, K), or (T, k, K) with a row for each id. An id out of range raises on the CPU. On a GPU
    it gives a row of NaN.
    """
    w = check_weight(experts, "experts")
    results = replay(handle(w).replays, "gather_linear", (x, ids, None, None, out))
    if not results:
        if len(w.shape) != 3:
            raise ValueError(f"experts has shape {w.shape}; it must be (E, N, K)")
        framework_of(ids, "ids")  # Raises unless it is an array.
        op = Product(weights=(handle(w).stored,), x=x, ids=ids, results=(out,))
        home = Home(handle(w).device, handle(w).replays, "gather_linear")
        results = run(op, partial(_check_gathering, w), home)
    y: AnyArray = results[0]
    return y


def _check_gathering(w: QuantizedWeight, op: Product) -> Results:
    x, ids = op.x, op.ids
    checks.check_x(x, w)
    checks.check_ids(handle(w).device, ids, w.shape[0], "experts")
    if ids.ndim != 2 or x.shape[:-1] not in (ids.shape[:1], ids.shape):
        raise ValueError(
            f"x has shape {x.shape} and ids {ids.shape}; "
            "ids must be (T, k), and x (T, K) or (T, k, K)"
        )
    return Results([(*ids.shape, w.shape[1])], [x.dtype])


def moe(
    x: AnyArray,
    gate_up: FusedWeight,
    down: QuantizedWeight,
    ids: Array,
    weights: Array,
    *,
    residual: Array | None = None,
    out: Array | None = None,
    norm: RmsNorm | None = None,
    activation: str = "silu",
    biases: Sequence[Array | None] | None = None,
    out_dtype: FloatType | None = None,
    invariant_up_to: int | None = None,
) -> AnyArray:
    """A mixture-of-experts layer: with `e = ids[t, j]`,

        y[t] = residual[t] + sum over j of weights[t, j] * linear(glu(x[t], gate_up[e]), down[e])

    `gate_up` is `fuse(gate, up)`, of two (E, H, K) weights, and `down` is (E, N, H). x is (..., K),
    and `ids` and `weights` are (..., k). `biases` holds those of gate, up and down: each (E, H) or
    (E, N), or None. The other arguments are those of `linear` and `glu`.

    An id of -1 adds nothing. Any other out of range raises on the CPU. On a GPU it gives its token
    a row of NaN.
    """
    if not isinstance(gate_up, FusedWeight):
        raise TypeError(f"gate_up is a {type(gate_up).__name__}; it must be fuse(gate, up)")
    gain, options = check_options(norm, activation, True, out_dtype, invariant_up_to)
    each = _NO_BIASES if biases is None else checks.check_each(biases, "biases", 3, _OF_BIASES)
    # A launcher holds down's addresses, and so its key names down.
    key = options, weakref.ref(check_weight(down, "down"))
    results = replay(fused_replays(gate_up), key, (x, ids, residual, gain, *each, weights, out))
    if not results:
        _check_experts(gate_up.parts, down)
        framework_of(ids, "ids"), framework_of(weights, "weights")  # Raises unless an array.
        parts = *gate_up.parts, down
        op = Mixture(
            weights=tuple(handle(w).stored for w in parts),
            x=x,
            ids=ids,
            expert_weights=weights,
            results=(out,),
            biases=each,
            residual=residual,
            gain=gain,
            eps=options.eps,
            activation=activation,
            invariant_up_to=options.invariant_up_to,
        )
        home = Home(handle(down).device, fused_replays(gate_up), key)
        results = run(op, partial(_check_mixing, parts, out_dtype), home)
    y: AnyArray = results[0]
    return y


def _check_experts(gate_up: Sequence[QuantizedWeight], down: QuantizedWeight) -> None:
    shapes = [w.shape for w in gate_up]
    if len(shapes) != 2 or shapes[0] != shapes[1] or len(shapes[0]) != 3:
        raise ValueError(f"gate_up's parts have shapes {shapes}; it needs two, both (E, H, K)")
    experts, hidden, _ = shapes[0]
    if down.shape[::2] != (experts, hidden):
        raise ValueError(
            f"down has shape {down.shape}; gate is {shapes[0]}, so it must be "
            f"({experts}, N, {hidden})"
        )
    if down.device != gate_up[0].device:
        raise ValueError(
            f"down is on {down.device} but gate_up is on {gate_up[0].device}; "
            f"move it with .to({gate_up[0].device!r})"
        )


def _check_mixing(parts: Sequence[QuantizedWeight], out_dtype: Any, op: Mixture) -> Results:
    (gate, _, down), x, ids = parts, op.x, op.ids
    checks.check_x(x, gate)
    checks.check_ids(handle(gate).device, ids, gate.shape[0], "experts", least=-1)
    if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1] or not ids.shape[-1]:
        raise ValueError(
            f"x has shape {x.shape} and ids {ids.shape}; for x of (..., K), ids must be (..., k), "
            "with k at least 1"
        )
    checks.check_floats(op.expert_weights, "weights", ids.shape)
    checks.check_biases(op.biases, parts)
    shape: Any = (*x.shape[:-1], down.shape[1])
    checks.check_shared_options(op, shape)
    return Results([shape], [checks.result_type(op.results, x.dtype, out_dtype)])
