"""A weight's own values, as dense rows."""

from typing import Any, overload

import numpy as np

from cuqmv._arrays import FLOAT32, AnyArray, Array
from cuqmv._backends.gpu.replay import replay
from cuqmv._backends.operations.rows import Rows
from cuqmv._interop.caller import Caller
from cuqmv._interop.frameworks import FloatType, number_type
from cuqmv._interop.memory import making_room
from cuqmv._ops import checks
from cuqmv._ops.running import Home, Results, run, run_views
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, check_matrix, check_weight


@overload
def take(
    w: QuantizedWeight,
    ids: np.ndarray[Any, Any],
    *,
    dtype: FloatType | None = None,
    out: Array | None = None,
) -> np.ndarray[Any, Any]: ...


@overload
def take(
    w: QuantizedWeight, ids: AnyArray, *, dtype: FloatType | None = None, out: Array | None = None
) -> AnyArray: ...


def take(
    w: QuantizedWeight, ids: Array, *, dtype: FloatType | None = None, out: Array | None = None
) -> Array:
    """`dequantize(w, dtype=dtype)[ids]`, reading only those rows.

    `out` receives the result and is returned. Without `dtype`, the result has that of `out`, or
    else float32. An id out of range, a negative one too, raises on the CPU. On a GPU it gives a
    row of NaN.
    """
    own = handle(check_weight(w))
    options: Any = "take", dtype
    if results := replay(own.replays, options, (ids, out)):
        return results[0]
    n, k = check_matrix(w).shape

    def check(op: Rows) -> Results:
        checks.check_ids(own.device, op.ids, n, "rows")
        wanted = checks.result_type(op.results, FLOAT32) if dtype is None else number_type(dtype)
        return Results([(*op.ids.shape, k)], [wanted])

    op = Rows(weights=(own.stored,), ids=ids, results=(out,))
    return run(op, check, Home(own.device, own.replays, options))[0]


@making_room
def dequantize(w: QuantizedWeight, *, dtype: FloatType = np.float32) -> Array:
    """The dense weight, as a NumPy or CuPy array: exact in float32, and else rounded from that."""
    dense = handle(check_weight(w)).device.empty(w.shape, number_type(dtype))
    with Caller(dense, "the result", handle(w).device) as caller:
        run_views(Rows(weights=(handle(w).stored,), results=(dense,)), caller)
    return dense
