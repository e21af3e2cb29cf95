"""Compiling in advance, by preparing the calls that a weight can get."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from cuqmv._arrays import DType
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.layouts import Layout, Placement, WeightLayout, describe
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._interop.frameworks import FloatType, number_type
from cuqmv._ops import checks
from cuqmv._plan import matvec
from cuqmv._plan.choice import kernels
from cuqmv._plan.gemm import GemmPlan
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight, check_weight

_IDS = np.dtype(np.int64)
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

    `weights` is a weight, a torch module, or a collection or mapping of them. Arrays among them are
    passed over. Kernels compile in parallel. Each set of the other options, which are those of
    `linear`, needs kernels of its own; `norm` only says whether there is one.
    """
    most = checks.check_count(max_tokens, "max_tokens")
    if activation is not None:
        checks.check_activation(activation)
    if invariant_up_to is not None:
        invariant_up_to = checks.check_count(invariant_up_to, "invariant_up_to")
        most = min(most, invariant_up_to)
    result = number_type(dtype) if out_dtype is None else number_type(out_dtype, "out_dtype")
    use = _Use(number_type(dtype), result, most, bool(norm), activation, invariant_up_to)
    if hasattr(weights, "dtype") and not _is_module(weights):
        check_weight(weights)
    kinds = {
        (gpu, describe(Call(tuple(part._stored for part in parts), None, ())).weights)
        for parts in _find_weights(weights)
        if isinstance(gpu := parts[0]._device, Gpu)
    }
    jobs = {(gpu, kernel) for gpu, layouts in kinds for kernel in _kernels(layouts, use, gpu.facts)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: job[0].compile(job[1]), jobs))


def _kernels(weights: tuple[WeightLayout, ...], use: _Use, facts: Facts) -> Iterator[Kernel]:
    for call in _calls(weights, use):
        for step in (
            step for placement in _PLACEMENTS for step in prepare(call, placement, facts).steps
        ):
            yield step.launch.kernel
            if step.plans and isinstance(step.plans[0], GemmPlan):  # Fewer rows, other tilings.
                found = kernels([plan.work for plan in step.plans], facts)
                yield from (
                    kernel for kernel in found if kernel.header == step.launch.kernel.header
                )


def _calls(weights: tuple[WeightLayout, ...], use: _Use) -> Iterator[Call]:
    """One weight may be a table for `take`, and two a gate and an up."""
    make, dtype = Layout.contiguous, use.dtype
    first, sizes = weights[0], [w.shape[-2] for w in weights]
    # With experts, each token may have an id for every one.
    experts = first.shape[0] if len(first.shape) == 3 else 0
    most = min(use.max_tokens * max(experts, 1), 1 << 30)
    for tokens in {*range(1, min(most, matvec.most_tokens(dtype)) + 1), most}:
        x = make((tokens, first.k), dtype)
        if experts:
            y, ids = make((tokens, 1, sizes[0]), dtype), make((tokens, 1), _IDS)
            yield Call(weights, x, (y,), ids=ids)
            continue
        call = Call(
            weights,
            x,
            tuple(make((tokens, n), use.result) for n in sizes),
            activation=use.activation,
            gain=make((first.k,), dtype) if use.norms else None,
            invariant_up_to=use.invariant_up_to,
        )
        yield call
        if len(sizes) == 2 and sizes[0] == sizes[1]:
            yield call._replace(results=call.results[:1], activation="silu", is_gated=True)
    if len(weights) == 1 and not experts:
        yield Call(weights, None, (make((1, first.k), dtype),), ids=make((1,), _IDS))


def _find_weights(value: Any) -> Iterator[tuple[QuantizedWeight, ...]]:
    """The parts of each weight in a nest of collections."""
    if isinstance(value, FusedWeight):
        yield value.parts
    elif _is_module(value):
        held = (each for module in value.modules() for each in vars(module).values())
        yield from _find_weights([w for w in held if isinstance(w, QuantizedWeight | FusedWeight)])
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
