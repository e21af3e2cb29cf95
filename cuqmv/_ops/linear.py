"""Products with one matrix, or with several that share an input."""

from collections.abc import Sequence
from functools import partial
from typing import Any, overload

from cuqmv._arrays import AnyArray, Array
from cuqmv._backends.gpu.replay import replay
from cuqmv._backends.operations.product import Product
from cuqmv._interop.caller import Caller
from cuqmv._interop.frameworks import FloatType
from cuqmv._interop.memory import making_room
from cuqmv._ops import checks
from cuqmv._ops.norm import RmsNorm
from cuqmv._ops.options import Options, check_options
from cuqmv._ops.running import Home, Results, run
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.handle import fused_replays, handle
from cuqmv._weights.weight import QuantizedWeight, check_matrix, check_weight

_PLAIN = Options()


@overload
def linear(
    x: AnyArray,
    w: QuantizedWeight,
    *,
    bias: Array | None = None,
    residual: Array | None = None,
    out: Array | None = None,
    norm: RmsNorm | None = None,
    activation: str | None = None,
    out_dtype: FloatType | None = None,
    invariant_up_to: int | None = None,
) -> AnyArray: ...


@overload
def linear(
    x: AnyArray,
    w: FusedWeight,
    *,
    bias: Sequence[Array | None] | None = None,
    residual: None = None,
    out: Sequence[Array | None] | None = None,
    norm: RmsNorm | None = None,
    activation: str | None = None,
    out_dtype: FloatType | None = None,
    invariant_up_to: int | None = None,
) -> tuple[AnyArray, ...]: ...


def linear(
    x: Array,
    w: QuantizedWeight | FusedWeight,
    *,
    bias: Any = None,
    residual: Array | None = None,
    out: Any = None,
    norm: RmsNorm | None = None,
    activation: str | None = None,
    out_dtype: FloatType | None = None,
    invariant_up_to: int | None = None,
) -> Any:
    """`activation(norm(x) @ w.T + bias) + residual`, from x of shape (..., K) to (..., N).

    x is float16, bfloat16 or float32, with any strides, on the weight's device. It may be
    any DLPack producer, and the result has its array type. `bias` is (N,) and
    `residual` (..., N), in any of those types. `out` receives the result and is returned; it may be
    `residual`, or overlap any input. On a GPU the call only enqueues work on the current stream.

    `norm` is an RmsNorm, and `activation` 'silu', 'gelu', 'gelu_tanh' or 'relu'. The result has
    `out_dtype`, or else the dtype of `out`, or else that of x. With `invariant_up_to`, x may have
    at most so many rows, and a row's bits depend neither on how many nor on where it stands.

    A FusedWeight gives a tuple of results. It takes tuples for `bias` and `out`, in which an entry
    may be None, and no `residual`.
    """
    gain, options = None, _PLAIN
    if not (norm is None and activation is None and out_dtype is None and invariant_up_to is None):
        gain, options = check_options(norm, activation, False, out_dtype, invariant_up_to)
    if isinstance(w, QuantizedWeight):
        if results := replay(handle(w).replays, options, (x, None, residual, gain, bias, out)):
            return results[0]
        return _run(x, w, (bias,), (out,), gain, options, residual)[0]
    if not isinstance(w, FusedWeight):
        check_weight(w)
    if residual is not None:
        raise ValueError("residual was given with a fused weight; it needs a single weight")
    biases = checks.check_each(bias, "bias", len(w.parts))
    outs = checks.check_each(out, "out", len(w.parts))
    results = replay(fused_replays(w), options, (x, None, None, gain, *biases, *outs))
    return tuple(results or _run(x, w, biases, outs, gain, options))


def glu(
    x: AnyArray,
    w: FusedWeight,
    *,
    activation: str = "silu",
    bias: Sequence[Array | None] | None = None,
    out: Array | None = None,
    norm: RmsNorm | None = None,
    out_dtype: FloatType | None = None,
    invariant_up_to: int | None = None,
) -> AnyArray:
    """`activation(x @ gate.T + bias[0]) * (x @ up.T + bias[1])`, for `w = fuse(gate, up)`.

    The activation acts on the float32 sums. It may also be 'swiglu_oai', gpt-oss's clamped unit.
    The other arguments are those of `linear`.
    """
    if not isinstance(w, FusedWeight):
        raise TypeError(f"the weight is a {type(w).__name__}; glu needs fuse(gate, up)")
    gain, options = check_options(norm, activation, True, out_dtype, invariant_up_to)
    biases = checks.check_each(bias, "bias", 2)
    results = replay(fused_replays(w), options, (x, None, None, gain, *biases, out))
    y: AnyArray = (results or _run(x, w, biases, (out,), gain, options))[0]
    return y


def _run(
    x: Array,
    w: QuantizedWeight | FusedWeight,
    biases: tuple[Any, ...],
    outs: tuple[Any, ...],
    gain: Array | None,
    options: Options,
    residual: Array | None = None,
) -> list[Any]:
    parts, replays = (
        (w.parts, fused_replays(w)) if isinstance(w, FusedWeight) else ((w,), handle(w).replays)
    )
    op = Product(
        weights=tuple(handle(part).stored for part in parts),
        x=x,
        results=outs,
        biases=biases,
        residual=residual,
        gain=gain,
        eps=options.eps,
        activation=options.activation,
        is_gated=options.is_gated,
        invariant_up_to=options.invariant_up_to,
    )
    home = Home(handle(parts[0]).device, replays, options)
    return run(op, partial(_check, parts, options.out_dtype), home)


def _check(parts: Sequence[QuantizedWeight], out_dtype: Any, op: Product) -> Results:
    shapes, x = [check_matrix(w).shape for w in parts], op.x
    if op.is_gated and (len(shapes) != 2 or shapes[0] != shapes[1]):
        raise ValueError(f"the parts have shapes {shapes}; glu needs two, of the same shape")
    checks.check_x(x, parts[0])
    checks.check_biases(op.biases, parts)
    shapes = [(*x.shape[:-1], n) for n, _ in shapes[: len(op.results)]]
    checks.check_shared_options(op, shapes[0])
    return Results(shapes, [checks.result_type(op.results, x.dtype, out_dtype)] * len(shapes))


@making_room
def matmul(w: QuantizedWeight, v: Array) -> Array:
    """`w @ v`"""
    with Caller(v, "the right operand of @", handle(w).device) as caller:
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
