"""A mixture of experts: a router gives each token to a few of many gated MLPs."""

from typing import NamedTuple

import numpy as np

from cuqmv._arrays import FLOAT32, Array
from cuqmv._models.config import Config
from cuqmv._models.layers.records import Norm
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors
from cuqmv._ops.routing import MOST_EXPERTS


class Routing(NamedTuple):
    experts: int
    choices: int  # For each token.
    normalize: bool  # Whether a token's weights are divided by their sum.


class Experts:
    def __init__(
        self, t: Tensors, norm: Norm, hidden: int, activation: str, routing: Routing
    ) -> None:
        """`norm` is that of the input, and `hidden` the size of one expert."""
        self._norm, self._activation, self._routing = norm, activation, routing
        self._gate_up, self._down = t.experts("experts", routing.experts, hidden, len(norm.gain))
        self._router = t.router("gate", routing.experts, len(norm.gain))

    def __call__(self, p: Pass, x: Array) -> None:
        """Adds its result to x."""
        norm, (_, choices, normalize) = self._norm, self._routing
        ids = p.buffer("expert ids", choices, np.dtype(np.int32))
        weights = p.buffer("expert weights", choices, FLOAT32)
        p.route(x, self._router, ids, weights, normalize, norm=norm)
        p.moe(
            x, self._gate_up, self._down, ids, weights, x, self._activation, norm=norm, residual=x
        )


def read_routing(c: Config, normalize: bool) -> Routing:
    experts = c.count("num_local_experts", most=MOST_EXPERTS)
    return Routing(experts, c.count("num_experts_per_tok", most=experts), normalize)
