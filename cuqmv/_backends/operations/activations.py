"""The activations on the CPU. Their twins are in kernels_cu/product/activations.cuh."""

import math
from collections.abc import Callable

import numpy as np

from cuqmv._arrays import Array

_erfc = np.vectorize(math.erfc, otypes=[np.float32])

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def _swiglu_oai(gate: Array, up: Array) -> Array:
    gate = np.minimum(gate, 7)
    return gate / (1 + np.exp(-1.702 * gate)) * (np.clip(up, -7, 7) + 1)


def _gate_of(activate: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda gate, up: activate(gate) * up


GATES = {name: _gate_of(each) for name, each in ACTIVATIONS.items()} | {"swiglu_oai": _swiglu_oai}
