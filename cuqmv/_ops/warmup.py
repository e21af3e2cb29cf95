"""Compiling in advance, by preparing the calls that a weight can get."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from cuqmv._arrays import DType
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.layouts import Layout, Placement, WeightLayout, describe
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._interop.frameworks import FloatType, number_type
from cuqmv._plan import matvec
from cuqmv._plan.choice import kernels
from cuqmv._plan.gemm import GemmPlan
from cuqmv._runtime.device import Gpu
from cuqmv._runtime.facts import Facts
from cuqmv._runtime.jit import Kernel
from cuqmv._weights.fused import FusedWeight
from cuqmv._weights.weight import QuantizedWeight, check_weight

_IDS = np.dtype(np.int64)
# Between them, these two need every kernel that stages an array of x's type.
_PLACEMENTS = Placement(), Placement(overlaps=frozenset({("out 0", "residual")}))


def warmup(weights: object, dtype: FloatType, max_tokens: int) -> None:
    """Compile every product that these weights need for x of `dtype` and up to `max_tokens` rows.

    `weights` is a weight, a torch module, or a collection or mapping of them. Arrays among them are
    passed over. Kernels compile in parallel.
    """
    checked = number_type(dtype)
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int | np.integer):
        raise TypeError(f"max_tokens is {max_tokens!r}; it must be an integer")
    if max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens}; it must be 1 or more")
    if hasattr(weights, "dtype") and not _is_module(weights):
        check_weight(weights)
    kinds = {
        (gpu, describe(Call(tuple(part._stored for part in parts), None, ())).weights)
        for parts in _find_weights(weights)
        if isinstance(gpu := parts[0]._device, Gpu)
    }
    jobs = {
        (gpu, kernel)
        for gpu, layouts in kinds
        for kernel in kernels_for(layouts, checked, int(max_tokens), gpu.facts)
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: job[0].compile(job[1]), jobs))


def kernels_for(
    weights: tuple[WeightLayout, ...], dtype: DType, max_tokens: int, facts: Facts
) -> Iterator[Kernel]:
    for call in _calls(weights, dtype, max_tokens):
        for step in (
            step for placement in _PLACEMENTS for step in prepare(call, placement, facts).steps
        ):
            yield step.launch.kernel
            if step.plans and isinstance(step.plans[0], GemmPlan):  # Fewer rows, other tilings.
                found = kernels([plan.work for plan in step.plans], facts)
                yield from (
                    kernel for kernel in found if kernel.header == step.launch.kernel.header
                )


def _calls(weights: tuple[WeightLayout, ...], dtype: DType, max_tokens: int) -> Iterator[Call]:
    """One weight may be a table for `take`, and two a gate and an up."""

    def floats(*shape: int) -> Layout:
        return Layout.contiguous(shape, dtype)

    first, sizes = weights[0], [w.shape[-2] for w in weights]
    # With experts, each token may have an id for every one.
    experts = first.shape[0] if len(first.shape) == 3 else 0
    most = min(max_tokens * max(experts, 1), 1 << 30)
    for tokens in {*range(1, min(most, matvec.most_tokens(dtype)) + 1), most}:
        x = floats(tokens, first.k)
        if experts:
            yield Call(
                weights, x, (floats(tokens, 1, sizes[0]),), ids=Layout.contiguous((tokens, 1), _IDS)
            )
            continue
        yield Call(weights, x, tuple(floats(tokens, n) for n in sizes))
        if len(sizes) == 2 and sizes[0] == sizes[1]:
            yield Call(weights, x, (floats(tokens, sizes[0]),), activation="silu")
    if len(weights) == 1 and not experts:
        yield Call(weights, None, (floats(1, first.k),), ids=Layout.contiguous((1,), _IDS))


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
