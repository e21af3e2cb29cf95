"""The operations as torch.compile traces them, each into one operator.

A function here gives None for a call that its operator cannot take. That call is a graph break,
and the operation itself then runs it, or says what is wrong with it.
"""

from typing import Any

import numpy as np
import torch

from cuqmv._interop.dynamo import constant
from cuqmv._interop.frameworks import number_type
from cuqmv._ops.kv_cache import KvCache
from cuqmv._ops.norm import RmsNorm
from cuqmv._torch import operator, tracing
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight

_FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}


def call(name: str, arguments: Any, options: Any) -> Any:
    return _OPERATIONS[name](*arguments, **options) if name in _OPERATIONS else None


def _linear(x: Any, w: Any, *, bias: Any = None, out: Any = None, **options: Any) -> Any:
    if isinstance(w, QuantizedWeight):
        return _only(_product(x, (w,), (bias,), (out,), False, **options))
    if not isinstance(w, FusedWeight) or options.get("residual") is not None:
        return None
    count = len(w.parts)
    return _product(x, w.parts, _each(bias, count), _each(out, count), False, **options)


def _glu(
    x: Any, w: Any, *, activation: Any = "silu", bias: Any = None, out: Any = None, **options: Any
) -> Any:
    if not isinstance(w, FusedWeight) or "residual" in options:
        return None
    results = _product(x, w.parts, _each(bias, 2), (out,), True, activation=activation, **options)
    return _only(results)


def _product(
    x: Any,
    parts: Any,
    biases: Any,
    outs: Any,
    gated: bool,
    *,
    residual: Any = None,
    norm: Any = None,
    activation: Any = None,
    out_dtype: Any = None,
    invariant_up_to: Any = None,
) -> Any:
    if biases is None or outs is None or not _can_take([x], [residual, *biases, *outs], norm):
        return None
    dtype = _result_dtype(out_dtype, outs, x.dtype)
    options = operator.options(dtype, biases, residual, _pair(norm), activation, invariant_up_to)
    results = torch.ops.cuqmv._product(x, *tracing.take_apart(parts), gated, *options)
    return _deliver(results, outs)


def _moe(
    x: Any,
    gate_up: Any,
    down: Any,
    ids: Any,
    weights: Any,
    *,
    residual: Any = None,
    out: Any = None,
    norm: Any = None,
    activation: Any = "silu",
    biases: Any = None,
    out_dtype: Any = None,
    invariant_up_to: Any = None,
) -> Any:
    biases = _each(biases, 3)
    if (
        not (isinstance(gate_up, FusedWeight) and isinstance(down, QuantizedWeight))
        or len(gate_up.parts) != 2
        or biases is None
        or not _can_take([x, ids, weights], [residual, out, *biases], norm)
    ):
        return None
    dtype = _result_dtype(out_dtype, [out], x.dtype)
    options = operator.options(dtype, biases, residual, _pair(norm), activation, invariant_up_to)
    memory, text = tracing.take_apart((*gate_up.parts, down))
    return _only(_deliver([torch.ops.cuqmv._moe(x, memory, text, ids, weights, *options)], [out]))


def _route(
    x: Any,
    router: Any,
    top_k: Any,
    *,
    scoring: Any = "softmax",
    normalize: Any = True,
    bias: Any = None,
    norm: Any = None,
    correction_bias: Any = None,
    groups: Any = 1,
    top_groups: Any = None,
    scale: Any = 1.0,
    out: Any = None,
) -> Any:
    outs, is_weight = _each(out, 2), isinstance(router, QuantizedWeight)
    dense, (memory, text) = (
        (None, tracing.take_apart((router,))) if is_weight else (router, ([], ""))
    )
    if (
        outs is None
        or not _can_take([x] if is_weight else [x, dense], [bias, correction_bias, *outs], norm)
        # The operator would convert these, where the operation refuses them.
        or not isinstance(normalize, bool)
        or any(isinstance(number, bool) for number in (top_k, groups, top_groups, scale))
    ):
        return None
    gain, eps = _pair(norm) or (None, 0.0)
    options = scoring, normalize, bias, correction_bias, groups, top_groups, scale
    return _deliver(
        torch.ops.cuqmv._route(x, dense, memory, text, top_k, gain, eps, *options), outs
    )


def _take(w: Any, ids: Any, *, dtype: Any = None, out: Any = None) -> Any:
    if not isinstance(w, QuantizedWeight) or not _can_take([ids], [out]):
        return None
    dtype = _result_dtype(dtype, [out], torch.float32)
    return _only(_deliver([torch.ops.cuqmv._take(ids, *tracing.take_apart((w,)), dtype)], [out]))


def _gather_linear(x: Any, experts: Any, ids: Any, *, out: Any = None) -> Any:
    if not isinstance(experts, QuantizedWeight) or not _can_take([x, ids], [out]):
        return None
    y = torch.ops.cuqmv._gather_linear(x, *tracing.take_apart((experts,)), ids)
    return _only(_deliver([y], [out]))


def _attention(
    q: Any,
    k: Any,
    v: Any,
    cache: Any,
    starts: Any,
    *,
    scale: Any = None,
    sinks: Any = None,
    cos_sin: Any = None,
    norms: Any = None,
    out: Any = None,
) -> Any:
    norms = _each(norms, 2)
    if (
        not isinstance(cache, KvCache)
        or norms is None
        or isinstance(scale, bool)
        or not all(_can_take([q, k, v, starts], [sinks, cos_sin, out], norm) for norm in norms)
        # A wrong `out` must be refused before the cache changes.
        or (out is not None and out.shape != q.shape)
    ):
        return None
    gains = [each for norm in norms for each in _pair(norm) or (None, 0.0)]
    options = scale, sinks, cos_sin, *gains, q.dtype if out is None else out.dtype
    y = torch.ops.cuqmv._attention(q, k, v, *tracing.take_cache_apart(cache), starts, *options)
    return _only(_deliver([y], [out]))


_OPERATIONS: dict[str, Any] = {"linear": _linear, "glu": _glu, "moe": _moe, "take": _take}
_OPERATIONS |= {"gather_linear": _gather_linear, "route": _route, "attention": _attention}


def _can_take(arrays: list[Any], optional: list[Any], norm: Any = None) -> bool:
    if norm is not None:
        if not isinstance(norm, RmsNorm):
            return False
        arrays = [*arrays, norm.gain]
    arrays = arrays + [array for array in optional if array is not None]
    if not all(isinstance(array, torch.Tensor) for array in arrays):
        return False
    if torch.is_grad_enabled() and any(array.requires_grad for array in arrays):
        torch._dynamo.graph_break(msg="a tensor requires a gradient, and cuqmv computes none")
        return False
    return True


def _each(values: Any, count: int) -> Any:
    if values is None:
        return (None,) * count
    return values if isinstance(values, (tuple, list)) and len(values) == count else None


def _pair(norm: Any) -> tuple[Any, float] | None:
    return None if norm is None else (norm.gain, norm.eps)


def _deliver(results: Any, outs: Any) -> Any:
    """An operator writes none of its arguments, so `out` gets a copy."""
    pairs = list(zip(results, outs, strict=True))
    if any(out is not None and (out.dtype != y.dtype or out.shape != y.shape) for y, out in pairs):
        return None
    return tuple([y if out is None else out.copy_(y) for y, out in pairs])


def _only(results: Any) -> Any:
    return None if results is None else results[0]


def _result_dtype(wanted: Any, outs: Any, usual: Any) -> Any:
    brought = [out.dtype for out in outs if out is not None]
    return [*brought, usual][0] if wanted is None else _torch_dtype(wanted)


def _torch_dtype(dtype: Any) -> Any:
    return dtype if isinstance(dtype, torch.dtype) else _FLOATS[_name_of(dtype)]


@constant
def _name_of(dtype: Any) -> str:
    return np.dtype(number_type(dtype)).name
