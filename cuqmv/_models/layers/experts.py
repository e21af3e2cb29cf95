"""A mixture of experts: a router gives each token to a few of many gated MLPs."""

from typing import NamedTuple

import numpy as np

from cuqmv._arrays import FLOAT32, Array
from cuqmv._models.config import Config
from cuqmv._models.layers.mlp import read_gate_up_down
from cuqmv._models.layers.records import Norm, Projection
from cuqmv._models.passes import Pass
from cuqmv._models.tensors import Tensors
from cuqmv._ops.routing import MOST_EXPERTS
from cuqmv._weights.appending import append_expert, can_append


class Routing(NamedTuple):
    experts: int
    choices: int  # For each token.
    normalize: bool  # Whether a token's weights are divided by their sum.


class Router(NamedTuple):
    matrix: Array
    norm: Norm  # That of its input.
    bias: Array | None = None
    scales: Array | None = None  # Each multiplies its expert's weight, after the softmax.


class Experts:
    def __init__(
        self,
        t: Tensors,
        norm: Norm,
        hidden: int,
        activation: str,
        routing: Routing,
        *,
        router: Router | None = None,
        bias: bool = False,
    ) -> None:
        """`norm` is that of the input, and `hidden` the size of one expert."""
        self._norm, self._activation, self._routing = norm, activation, routing
        count, width = routing.experts, len(norm.gain)
        self._router = router or Router(t.router("gate", count, width), norm)
        self._routed = t.experts("experts", count, hidden, width, bias)
        self._shared_ids = range(0)

    def __call__(self, p: Pass, x: Array, out: Array | None = None) -> None:
        """Adds its result to x, or else writes it to `out`."""
        out, residual = (x, x) if out is None else (out, None)
        ids, weights = self._route(p, x)
        p.moe(x, *self._routed, ids, weights, out, self._activation, self._norm, residual)

    def _route(self, p: Pass, x: Array) -> tuple[Array, Array]:
        (matrix, norm, bias, scales), (_, choices, normalize) = self._router, self._routing
        ids = p.buffer("expert ids", choices + len(self._shared_ids), np.dtype(np.int32))
        weights = p.buffer("expert weights", ids.shape[1], FLOAT32)
        p.route(x, matrix, ids, weights, normalize, norm, bias, scales, self._shared_ids)
        return ids, weights


class ExpertsWithShared(Experts):
    """Every token also takes a shared expert, whose weight is the sigmoid of one more logit.

    If that has the shape and the formats of the others it joins them, and so takes no launch.
    """

    def __init__(
        self,
        t: Tensors,
        norm: Norm,
        hidden: int,
        shared_hidden: int,
        activation: str,
        routing: Routing,
    ) -> None:
        count, width = routing.experts, len(norm.gain)
        router = Router(t.router("gate", count, width, last_row="shared_expert_gate"), norm)
        super().__init__(t, norm, hidden, activation, routing, router=router)
        matrices = read_gate_up_down(t.under("shared_expert"), shared_hidden, width)
        gate_up, down = (t.as_expert(each) for each in matrices)
        self._apart: tuple[Projection, Projection] | None = gate_up, down
        self._shared_ids = range(1)
        routed = [part for each in self._routed for part in each.parts]
        shared = *gate_up.parts, *down.parts
        has_bias = any(bias is not None for bias in gate_up.biases + down.biases)
        if all(map(can_append, routed, shared)) and not has_bias:
            del self._routed  # Each of its weights is then freed as soon as it has been copied.
            gate, up, last = (append_expert(routed.pop(0), each) for each in shared)
            self._routed = Projection((gate, up), (None, None)), Projection((last,), (None,))
            self._apart, self._shared_ids = None, range(count, count + 1)

    def __call__(self, p: Pass, x: Array, out: Array | None = None) -> None:
        if not self._apart:
            return super().__call__(p, x, out)
        out, residual = (x, x) if out is None else (out, None)
        (ids, weights), options = self._route(p, x), (self._activation, self._norm)
        first = p.buffer("with the shared expert", x.shape[1])  # x must last for the others.
        p.moe(x, *self._apart, ids[:, -1:], weights[:, -1:], first, *options, residual)
        p.moe(x, *self._routed, ids[:, :-1], weights[:, :-1], out, *options, first)
        return None


def read_routing(c: Config, normalize: bool, choices_key: str = "num_experts_per_tok") -> Routing:
    experts = c.count("num_local_experts", most=MOST_EXPERTS)
    return Routing(experts, c.count(choices_key, most=experts), normalize)
