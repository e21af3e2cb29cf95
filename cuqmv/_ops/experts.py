"""Products in which each token picks its matrices."""

from cuqmv._arrays import AnyArray, Array
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.replay import replay
from cuqmv._interop.dynamo import eager
from cuqmv._interop.frameworks import framework_of
from cuqmv._ops import checks
from cuqmv._ops.running import Results, run
from cuqmv._weights.weight import QuantizedWeight, check_weight


@eager
def gather_linear(
    x: AnyArray, experts: QuantizedWeight, ids: Array, *, out: Array | None = None
) -> AnyArray:
    """`y[t, j] = x[t] @ experts[ids[t, j]].T`, for (E, N, K) experts and (T, k) ids.

    x is (T, K), or (T, k, K) with a row for each id. An id out of range raises on the CPU. On a GPU
    it gives a row of NaN.
    """
    w = check_weight(experts, "experts")
    results = replay(w._replays, "gather_linear", (x, ids, None, None, out))
    if not results:
        if len(w.shape) != 3:
            raise ValueError(f"experts has shape {w.shape}; it must be (E, N, K)")
        framework_of(ids, "ids")  # Raises unless it is an array.
        results = run(Call((w,), x, (out,), ids=ids), "x", _check, w._replays, "gather_linear")
    y: AnyArray = results[0]
    return y


def _check(call: Call) -> Results:
    (w,), x, ids = call.weights, call.x, call.ids
    checks.check_x(x, w)
    checks.check_ids(w._device, ids, w.shape[0], "experts")
    if ids.ndim != 2 or x.shape[:-1] not in (ids.shape[:1], ids.shape):
        raise ValueError(
            f"x has shape {x.shape} and ids {ids.shape}; "
            "ids must be (T, k), and x (T, K) or (T, k, K)"
        )
    return Results([(*ids.shape, w.shape[1])], x.dtype)
