"""The operators that a traced graph calls in place of the operations.

Each checks its arguments when it runs, as the operation does. `memory` and `text` are the weights,
from operands.take_apart().
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from cuqmv._ops import attention, experts, linear, routing, rows
from cuqmv._ops.norm import RmsNorm, UncheckedNorm, gain_and_eps
from cuqmv._torch.caches import put_cache_together
from cuqmv._torch.operands import put_together, shapes

_library = torch.library.Library("cuqmv", "DEF")
_WEIGHTS = "Tensor[] memory, str text"
# `biases` are those that exist, and `biased` says which weights they belong to.
_OPTIONS = (
    "Tensor[] biases, int[] biased, Tensor? residual, Tensor? gain, float eps, str? activation, "
    "ScalarType dtype, int? invariant_up_to"
)


def refuse_gradient(tensor: torch.Tensor, name: str) -> None:
    """An operator runs where autograd cannot see it, so this is asked while tracing."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, and cuqmv computes none; call it under torch.no_grad()"
        )


def options(
    dtype: torch.dtype,
    biases: Sequence[Any] = (),
    residual: Any = None,
    norm: tuple[Any, float] | None = None,
    activation: str | None = None,
    invariant_up_to: int | None = None,
) -> tuple[Any, ...]:
    """The last arguments of `_product` and `_moe`. `norm` is a gain and an epsilon."""
    present = [bias for bias in biases if bias is not None]
    biased = [i for i, bias in enumerate(biases) if bias is not None]
    gain, eps = (None, 0.0) if norm is None else norm
    return present, biased, residual, gain, eps, activation, dtype, invariant_up_to


def _norm(gain: torch.Tensor, eps: float) -> RmsNorm:
    return RmsNorm(gain, eps=eps) if gain.dtype == torch.float64 else UncheckedNorm(gain, eps)


def _keywords(count: int, *options: Any) -> tuple[tuple[Any, ...], Any, dict[str, Any]]:
    """A bias or None for each of `count` weights, the result's type, and the other options."""
    biases, biased, residual, gain, eps, activation, dtype, invariant_up_to = options
    each = dict(zip(biased, biases, strict=True))
    keywords = {"activation": activation, "invariant_up_to": invariant_up_to}
    keywords["norm"] = None if gain is None else _norm(gain, eps)
    if residual is not None:
        keywords["residual"] = residual
    return tuple(map(each.get, range(count))), dtype, keywords


def _product(x: Any, memory: Any, text: str, gated: bool, *options: Any) -> Any:
    count = text.count("|") + 1
    biases, dtype, keywords = _keywords(count, *options)
    keywords["out_dtype"] = None if dtype == x.dtype else dtype
    if count == 1 and not gated:
        return [linear.linear(x, *put_together(memory, text), bias=biases[0], **keywords)]
    (w,) = put_together(memory, text, count)
    if gated:
        return [linear.glu(x, w, bias=biases, **keywords)]
    return list(linear.linear(x, w, bias=biases, **keywords))


def _product_results(x: Any, memory: Any, text: str, gated: bool, *options: Any) -> Any:
    parts = shapes(text)[:1] if gated else shapes(text)
    return [x.new_empty((*x.shape[:-1], shape[0]), dtype=options[-2]) for shape in parts]


def _moe(x: Any, memory: Any, text: str, ids: Any, weights: Any, *options: Any) -> Any:
    biases, dtype, keywords = _keywords(3, *options)
    gate_up, down = put_together(memory, text, 2)
    return experts.moe(x, gate_up, down, ids, weights, biases=biases, out_dtype=dtype, **keywords)


def _moe_result(x: Any, memory: Any, text: str, ids: Any, weights: Any, *options: Any) -> Any:
    return x.new_empty((*x.shape[:-1], shapes(text)[-1][-2]), dtype=options[-2])


def _route(x: Any, dense: Any, memory: Any, text: str, top_k: int, *options: Any) -> Any:
    gain, eps, *others = options
    names = "scoring", "normalize", "bias", "correction_bias", "groups", "top_groups", "scale"
    router = put_together(memory, text)[0] if dense is None else dense
    norm = None if gain is None else _norm(gain, eps)
    return routing.route(x, router, top_k, norm=norm, **dict(zip(names, others, strict=True)))


def _route_results(x: Any, dense: Any, memory: Any, text: str, top_k: int, *options: Any) -> Any:
    shape = *x.shape[:-1], top_k
    return x.new_empty(shape, dtype=torch.int32), x.new_empty(shape, dtype=torch.float32)


def _attention(q: Any, k: Any, v: Any, memory: Any, sizes: Any, starts: Any, *options: Any) -> Any:
    scale, sinks, cos_sin, q_gain, q_eps, k_gain, k_eps, dtype = options
    pairs = (q_gain, q_eps), (k_gain, k_eps)
    norms = [gain_and_eps(None if gain is None else _norm(gain, eps)) for gain, eps in pairs]
    cache, out = put_cache_together(memory, sizes), q.new_empty(q.shape, dtype=dtype)
    return attention.attend(q, k, v, cache, starts, scale, sinks, cos_sin, norms, out)


def _define(schema: str, run: Callable[..., Any], describe_results: Callable[..., Any]) -> None:
    name = _library.define(schema)
    _library.impl(name, torch.no_grad()(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"cuqmv::{name}", describe_results, lib=_library)


_define(
    f"_product(Tensor x, {_WEIGHTS}, bool gated, {_OPTIONS}) -> Tensor[]",
    _product,
    _product_results,
)
_define(
    f"_moe(Tensor x, {_WEIGHTS}, Tensor ids, Tensor weights, {_OPTIONS}) -> Tensor",
    _moe,
    _moe_result,
)
_define(
    f"_route(Tensor x, Tensor? dense, {_WEIGHTS}, int top_k, Tensor? gain, float eps, str scoring, "
    "bool normalize, Tensor? bias, Tensor? correction_bias, int groups, int? top_groups, "
    "float scale) -> (Tensor, Tensor)",
    _route,
    _route_results,
)
_define(
    f"_take(Tensor ids, {_WEIGHTS}, ScalarType dtype) -> Tensor",
    lambda ids, memory, text, dtype: rows.take(put_together(memory, text)[0], ids, dtype=dtype),
    lambda ids, memory, text, dtype: ids.new_empty((*ids.shape, shapes(text)[0][-1]), dtype=dtype),
)
_define(
    f"_gather_linear(Tensor x, {_WEIGHTS}, Tensor ids) -> Tensor",
    lambda x, memory, text, ids: experts.gather_linear(x, put_together(memory, text)[0], ids),
    lambda x, memory, text, ids: x.new_empty((*ids.shape, shapes(text)[0][-2])),
)
_define(
    "_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) memory, int[] sizes, Tensor starts, "
    "float? scale, Tensor? sinks, Tensor? cos_sin, Tensor? q_gain, float q_eps, Tensor? k_gain, "
    "float k_eps, ScalarType dtype) -> Tensor",
    _attention,
    lambda q, *others: q.new_empty(q.shape, dtype=others[-1]),
)
