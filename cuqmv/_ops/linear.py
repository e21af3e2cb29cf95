"""Products with one matrix, or with several that share an input."""

from collections.abc import Sequence
from typing import Any, overload

from cuqmv._arrays import AnyArray, Array
from cuqmv._backends.activations import ACTIVATIONS
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.replay import replay
from cuqmv._interop.caller import Caller
from cuqmv._interop.memory import making_room
from cuqmv._ops import checks
from cuqmv._ops.running import Results, run
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight, check_matrix, check_weight


@overload
def linear(
    x: AnyArray,
    w: QuantizedWeight,
    *,
    bias: Array | None = None,
    residual: Array | None = None,
    out: Array | None = None,
) -> AnyArray: ...


@overload
def linear(
    x: AnyArray,
    w: FusedWeight,
    *,
    bias: Sequence[Array | None] | None = None,
    residual: None = None,
    out: Sequence[Array | None] | None = None,
) -> tuple[AnyArray, ...]: ...


def linear(
    x: Array,
    w: QuantizedWeight | FusedWeight,
    *,
    bias: Any = None,
    residual: Array | None = None,
    out: Any = None,
) -> Any:
    """`x @ w.T + bias + residual`, from x of shape (..., K) to (..., N) in x's dtype.

    x is float16, bfloat16 or float32, with any strides, on the weight's device. It may be
    any DLPack producer, and the result has its array type. `bias` is (N,) and
    `residual` (..., N), in any of those types. `out` receives the result and is returned; it may be
    `residual`, or overlap any input. On a GPU the call only enqueues work on the current stream.

    A FusedWeight gives a tuple of results. It takes tuples for `bias` and `out`, in which an entry
    may be None, and no `residual`.
    """
    if isinstance(w, QuantizedWeight):
        if results := replay(w._replays, "linear", (x, None, residual, bias, out)):
            return results[0]
        call = Call((w,), x, results=(out,), biases=(bias,), residual=residual)
        return run(call, "x", _check, w._replays, "linear")[0]
    if not isinstance(w, FusedWeight):
        check_weight(w)
    if residual is not None:
        raise ValueError("residual was given with a fused weight; it needs a single weight")
    biases = checks.check_each(bias, "bias", len(w.parts))
    outs = checks.check_each(out, "out", len(w.parts))
    if results := replay(w._replays, "linear", (x, None, None, *biases, *outs)):
        return tuple(results)
    return tuple(run(Call(w.parts, x, outs, biases), "x", _check, w._replays, "linear"))


def glu(
    x: AnyArray,
    w: FusedWeight,
    *,
    activation: str = "silu",
    bias: Sequence[Array | None] | None = None,
    out: Array | None = None,
) -> AnyArray:
    """`activation(x @ gate.T + bias[0]) * (x @ up.T + bias[1])`, for `w = fuse(gate, up)`.

    `activation` is 'silu', 'gelu', 'gelu_tanh' or 'relu', and acts on the float32 sums.
    """
    if not isinstance(w, FusedWeight):
        raise TypeError(f"the weight is a {type(w).__name__}; glu needs fuse(gate, up)")
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {activation!r}; it must be one of {', '.join(ACTIVATIONS)}"
        )
    biases = checks.check_each(bias, "bias", 2)
    results = replay(w._replays, activation, (x, None, None, *biases, out))
    if not results:
        call = Call(w.parts, x, (out,), biases, activation=activation)
        results = run(call, "x", _check, w._replays, activation)
    y: AnyArray = results[0]
    return y


def _check(call: Call) -> Results:
    shapes = [check_matrix(w).shape for w in call.weights]
    if call.activation and (len(shapes) != 2 or shapes[0] != shapes[1]):
        raise ValueError(f"the parts have shapes {shapes}; glu needs two, of the same shape")
    checks.check_x(call.x, call.weights[0])
    checks.check_biases(call.biases, call.weights)
    shapes = [(*call.x.shape[:-1], n) for n, _ in shapes[: len(call.results)]]
    if call.residual is not None:
        checks.check_floats(call.residual, "residual", shapes[0])
    return Results(shapes, call.x.dtype)


@making_room
def matmul(w: QuantizedWeight, v: Array) -> Array:
    """`w @ v`"""
    with Caller(v, "the right operand of @", w._device) as caller:
        columns = caller.view(v, "the right operand of @")
        if columns.ndim < 2:
            return linear(v, w)
        k = check_matrix(w).shape[1]
        if columns.shape[-2] != k:
            raise ValueError(f"w @ v needs v of shape (..., {k}, M), not {columns.shape}")
        checks.check_floats(columns, "the right operand of @")
        y = caller.result(None, (*columns.shape[:-2], w.shape[0], columns.shape[-1]), columns.dtype)
        linear(columns.swapaxes(-1, -2), w, out=y.swapaxes(-1, -2))
        return caller.give(y)
