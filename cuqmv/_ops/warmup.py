"""Compiling in advance, by preparing the calls that a weight can get."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import FLOAT32, DType
from cuqmv._backends.gpu import router
from cuqmv._backends.gpu.layouts import Layout, Placement, WeightLayout, describe_weights
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._backends.gpu.staging import copying_kernel
from cuqmv._backends.operations.base import Operation
from cuqmv._backends.operations.product import Mixture, Product
from cuqmv._backends.operations.route import Route
from cuqmv._backends.operations.rows import Rows
from cuqmv._interop.frameworks import FloatType, number_type
from cuqmv._ops import checks, routing
from cuqmv._ops.kv_cache import CacheMemory, KvCache, memory_of
from cuqmv._plan import chosen, matvec
from cuqmv._plan.attention import AttentionWork, attention_kernels
from cuqmv._plan.batching import MOST_SIZES
from cuqmv._plan.choice import kernels
from cuqmv._plan.gemm import GemmPlan
from cuqmv._plan.gemm_kernels import adding_kernel, may_leave_sums
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import QuantizedWeight, check_weight

_IDS = np.dtype(np.int64)
_PLENTY_TOKENS = 8192  # More need no other kernels for experts.
# The second needs every kernel that stages x or a result.
_PLACEMENTS = Placement(), Placement(frozenset({"x"}), frozenset({("out 0", "residual")}))


class _Use(NamedTuple):
    dtype: DType
    result: DType
    max_tokens: int
    norms: bool
    activation: str | None
    invariant_up_to: int | None


def warmup(
    weights: object,
    dtype: FloatType,
    max_tokens: int,
    *,
    norm: bool = False,
    activation: str | None = None,
    out_dtype: FloatType | None = None,
    invariant_up_to: int | None = None,
) -> None:
    """Compile every product that these weights need for x of `dtype` and up to `max_tokens` rows.

    `weights` is a weight, a KvCache, a torch module, or a collection or mapping of them. Arrays
    among them are passed over. A cache is prepared for `attention`, with q of `dtype`.

    Kernels compile in parallel. Each set of the other options, which are those of
    `linear`, needs kernels of its own; `norm` only says whether there is one. Experts are
    prepared for `gather_linear`, and for `moe` along with any fused pair of experts that fits them.
    A weight of 16-bit floats with few enough rows is prepared for `route` too.
    """
    most = checks.check_count(max_tokens, "max_tokens")
    if activation is not None:
        checks.check_activation(activation, is_gated=True)
    if invariant_up_to is not None:
        invariant_up_to = checks.check_count(invariant_up_to, "invariant_up_to")
        most = min(most, invariant_up_to)
    result = number_type(dtype) if out_dtype is None else number_type(out_dtype, "out_dtype")
    use = _Use(number_type(dtype), result, most, bool(norm), activation, invariant_up_to)
    if hasattr(weights, "dtype") and not _is_module(weights):
        check_weight(weights)
    found = list(_find_weights(weights))
    kinds = {
        (gpu, describe_weights([handle(part).stored for part in parts]))
        for parts in found
        if isinstance(parts, tuple) and isinstance(gpu := handle(parts[0]).device, Gpu)
    }
    kinds |= {
        (gpu, (*pair, down))
        for gpu, pair in kinds
        for other, (down, *rest) in kinds
        if other is gpu and not rest and _make_a_layer(pair, down)
    }
    jobs = {(gpu, kernel) for gpu, layouts in kinds for kernel in _kernels(layouts, use, gpu.facts)}
    for cache in found:
        if isinstance(cache, CacheMemory) and isinstance(gpu := cache.device, Gpu):
            work = AttentionWork(cache.layout, 1, 1, 1, use.dtype, use.result)
            jobs |= {(gpu, kernel) for kernel in attention_kernels(work, gpu.facts)}
            jobs.add((gpu, copying_kernel(use.result)))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: job[0].compile(job[1]), jobs))


def _make_a_layer(pair: tuple[WeightLayout, ...], down: WeightLayout) -> bool:
    return down.has_experts and [w.shape[:-1] for w in pair] == [down.shape[::2]] * 2


def _kernels(weights: tuple[WeightLayout, ...], use: _Use, facts: Facts) -> Iterator[Kernel]:
    calls, each_facts = _calls(weights, use), [facts]
    if weights[0].has_experts:  # Any size of batch may be chosen.
        calls = _calls_of_experts(weights, use)
        each_facts = [
            facts._replace(override=facts.override._replace(batch_rank=i))
            for i in (None, *range(MOST_SIZES))
        ]
    for call, placement, forced in itertools.product(calls, _PLACEMENTS, each_facts):
        for step in prepare(call, placement, forced).steps:
            yield step.launch.kernel
            if step.plans and isinstance(step.plans[0], GemmPlan):  # Fewer rows, other tilings.
                found = kernels([plan.work for plan in step.plans], facts)
                yield from (k for k in found if k.header == step.launch.kernel.header)
                if may_leave_sums(work := step.plans[0].work, facts):
                    yield adding_kernel(work)


def _calls(weights: tuple[WeightLayout, ...], use: _Use) -> Iterator[Operation]:
    """One weight may be a table for `take`, and two a gate and an up."""
    make, dtype = Layout.contiguous, use.dtype
    first, sizes = weights[0], [w.shape[-2] for w in weights]
    most = min(use.max_tokens, 1 << 30)
    for tokens in {*range(1, min(most, matvec.most_tokens(dtype)) + 1), most}:
        call = Product(
            weights=weights,
            x=make((tokens, first.k), dtype),
            results=tuple(make((tokens, n), use.result) for n in sizes),
            activation=use.activation,
            gain=make((first.k,), dtype) if use.norms else None,
            invariant_up_to=use.invariant_up_to,
        )
        yield call
        if len(sizes) == 2 and sizes[0] == sizes[1]:
            yield replace(call, results=call.results[:1], activation="silu", is_gated=True)
    if len(weights) == 1:
        yield Rows(weights=weights, results=(make((1, first.k), dtype),), ids=make((1,), _IDS))
    if len(weights) == 1 and routing.can_route(first) and sizes[0] <= routing.MOST_EXPERTS:
        yield from _calls_of_a_router(first, use)


def _calls_of_a_router(w: WeightLayout, use: _Use) -> Iterator[Operation]:
    """Its kernels depend on the type of the norm's gain."""
    make, sizes = Layout.contiguous, (1, 2, router.FEW_TOKENS + 1, router.INVARIANT_TOKENS + 1)
    gains = [make((w.k,), dtype) for dtype in (use.dtype, FLOAT32)] if use.norms else [None]
    for tokens, gain in itertools.product(sizes, gains):
        if tokens <= use.max_tokens:
            results = (make((tokens, 1), FLOAT32),) * 2
            yield Route(weights=(w,), x=make((tokens, w.k), use.dtype), gain=gain, results=results)


def _calls_of_experts(weights: tuple[WeightLayout, ...], use: _Use) -> Iterator[Operation]:
    """Each number of few tokens, and the most rows: a token may have an id for every expert."""
    make, dtype, first, n = Layout.contiguous, use.dtype, weights[0], weights[-1].shape[1]
    few = range(1, min(use.max_tokens, chosen.MOST_ROWS if len(weights) == 3 else 1) + 1)
    most = min(use.max_tokens, _PLENTY_TOKENS), first.shape[0]
    for tokens, choices in *((tokens, 1) for tokens in few), most:
        x, ids = make((tokens, first.k), dtype), make((tokens, choices), _IDS)
        if len(weights) == 1:
            yield Product(weights=weights, x=x, results=(make((*ids.shape, n), dtype),), ids=ids)
        elif len(weights) == 3 and _make_a_layer(weights[:2], weights[2]):
            yield Mixture(
                weights=weights,
                x=x,
                results=(make((tokens, n), use.result),),
                ids=ids,
                activation="silu",
                gain=make((first.k,), dtype) if use.norms else None,
                expert_weights=make(ids.shape, dtype),
                invariant_up_to=use.invariant_up_to,
            )


def _find_weights(value: Any) -> Iterator[tuple[QuantizedWeight, ...] | CacheMemory]:
    """The parts of each weight in a nest of collections, and the memory of each cache."""
    if isinstance(value, KvCache):
        yield memory_of(value)
    elif isinstance(value, FusedWeight):
        yield value.parts
    elif _is_module(value):
        for module in value.modules():
            held = [*vars(module).values(), *getattr(module, "launched_weights", list)()]
            kinds = QuantizedWeight, FusedWeight, KvCache
            yield from _find_weights([w for w in held if isinstance(w, kinds)])
    elif isinstance(value, QuantizedWeight):  # That of a module has a dtype, as arrays do.
        yield (value,)
    elif value is None or hasattr(value, "dtype"):
        return
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _find_weights(item)
    else:
        yield (check_weight(value),)


def _is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)
