"""Time whole mixture-of-experts layers: python -m benchmarks.experts"""

from typing import NamedTuple

import cupy as cp
import ml_dtypes
import numpy as np

import cuqmv
from benchmarks import peers
from benchmarks.timing import count_copies, read_bandwidth, rest, time_calls
from benchmarks.workload import BFLOAT16, clone, exact, gaussian, random_weight, stored_bytes

TOKENS = [1, 4, 16, 64, 512, 4096]
PEAK_FLOPS_PER_US = 798e6
HOT_EXPERTS, HOT_ROWS = 0.1, 0.7  # In skewed routing, this share of the experts gets this of rows.


class Shape(NamedTuple):
    experts: int
    choices: int
    width: int
    hidden: int


QWEN, MIXTRAL = Shape(128, 8, 2048, 768), Shape(8, 2, 4096, 14336)
QWEN_35B = Shape(256, 8, 2048, 512)


def draw_ids(shape, tokens, skewed, seed):
    """Each token's are all different."""
    random, scores = np.random.default_rng(seed), np.zeros(shape.experts)
    if skewed:  # The factor makes up for the hot experts that a token has already taken.
        odds = 1.4 * HOT_ROWS / (1 - HOT_ROWS) * (1 - HOT_EXPERTS) / HOT_EXPERTS
        scores[random.permutation(shape.experts)[: round(HOT_EXPERTS * shape.experts)]] = np.log(
            odds
        )
    drawn = np.argsort(-scores - random.gumbel(size=(tokens, shape.experts)))
    return drawn[:, : shape.choices].astype(np.int32)


class Layer:
    """In enough copies that no expert stays in L2, each with routes of its own."""

    def __init__(self, shape, format="q4_k"):
        self.shape, (experts, choices, width, hidden) = shape, shape
        up, down = (
            random_weight((experts, *s), format) for s in ((hidden, width), (width, hidden))
        )
        self.expert_bytes = 3 * stored_bytes(up)
        self.copies = [
            (cuqmv.fuse(clone(up), clone(up)), clone(down))
            for _ in range(count_copies(choices * self.expert_bytes))
        ]

    def routes(self, tokens, skewed):
        count = count_copies(
            min(tokens * self.shape.choices, self.shape.experts) * self.expert_bytes
        )
        return [draw_ids(self.shape, tokens, skewed, seed) for seed in range(count)]

    def floor(self, routes, bandwidth):
        distinct = np.mean([len(np.unique(ids)) for ids in routes])
        flops = routes[0].size * 6 * self.shape.width * self.shape.hidden
        return max(distinct * self.expert_bytes / bandwidth, flops / PEAK_FLOPS_PER_US)

    def time(self, routes):
        x = gaussian((len(routes[0]), self.shape.width))
        weights, y = abs(gaussian(routes[0].shape, cp.float32)), cp.empty(x.shape, BFLOAT16)
        calls = [(*copy, cp.asarray(ids)) for copy, ids in zip(self.copies, routes, strict=False)]
        rest(len(x))
        microseconds = time_calls(
            lambda call: cuqmv.moe(x, *call, weights, out=y), calls, lambda: y.fill(np.nan)
        )
        self.check(x, y, routes[-1], weights)
        return microseconds

    def time_routed(self, tokens):
        """`route` and then `moe`. Each copy of the layer has a float32 router of its own."""
        x, (experts, choices, width, _) = gaussian((tokens, self.shape.width)), self.shape
        random, y = cp.random.default_rng(0), cp.empty(x.shape, BFLOAT16)
        routers = 0.02 * random.standard_normal((len(self.copies), experts, width), cp.float32)

        def layer(call):
            router, weights = call
            return cuqmv.moe(x, *weights, *cuqmv.route(x, router, choices), out=y)

        calls = list(zip(routers, self.copies, strict=True))
        microseconds = time_calls(layer, calls, lambda: y.fill(np.nan))
        self.check(x, y, *cuqmv.route(x, routers[-1], choices))
        return microseconds

    def check(self, x, y, ids, weights):
        """The last token against float64."""
        (gate_up, down), expected = self.copies[0], 0
        for expert, weight in zip(ids[-1].tolist(), weights[-1], strict=True):
            sums = exact(x[-1], gate_up.parts[0][expert])
            expected += weight * exact(sums * sums / (1 + cp.exp(-sums)), down[expert])
        cuqmv.testing.assert_snr(y[-1], expected, 45)

    def time_gathering(self, routes):
        """The three products alone, by a `gather_linear` each."""
        x, (tokens, choices) = gaussian((len(routes[0]), self.shape.width)), routes[0].shape
        hidden, y = (cp.empty((tokens, choices, n), BFLOAT16) for n in self.shape[:1:-1])

        def products(call):
            gate_up, down, ids = call
            for part in gate_up.parts:
                cuqmv.gather_linear(x, part, ids, out=hidden)
            cuqmv.gather_linear(hidden, down, ids, out=y)

        calls = [(*copy, cp.asarray(ids)) for copy, ids in zip(self.copies, routes, strict=False)]
        rest(tokens)
        microseconds = time_calls(products, calls, lambda: y.fill(np.nan))
        down = self.copies[0][1][int(routes[-1][-1, -1])]
        cuqmv.testing.assert_snr(y[-1, -1], exact(hidden[-1, -1], down))
        return microseconds


def time_routing(shape, tokens):
    x = gaussian((tokens, shape.width))
    first = gaussian((shape.experts, shape.width), cp.float32, 0.02)
    routers, found = [first.copy() for _ in range(count_copies(first.nbytes))], []
    microseconds = time_calls(lambda r: found.append(cuqmv.route(x, r, shape.choices)), routers)
    assert int(found[-1][0][-1, 0]) == int((first @ x[-1].astype(cp.float32)).argmax())
    return microseconds


def measure_layer(layer, humming, skewed, bandwidth):
    found = {}
    for tokens in TOKENS:
        routes = layer.routes(tokens, skewed)
        times = found[tokens] = {"floor": layer.floor(routes, bandwidth), "moe": layer.time(routes)}
        times["gather_linear"] = layer.time_gathering(routes)
        if humming:
            rest(tokens)
            times["humming"] = humming.time(routes)
        print(tokens, *(f"{name} {time:.1f}" for name, time in times.items()), flush=True)
    return found


def measure():
    bandwidth, found = read_bandwidth(), {}
    for name, shape in {"Qwen3-30B-A3B": QWEN, "Mixtral-8x7B": MIXTRAL}.items():
        layer = Layer(shape)
        cuqmv.warmup(layer.copies[0], ml_dtypes.bfloat16, TOKENS[-1])
        humming = peers.HummingExperts(shape, TOKENS) if peers.installed("humming") else None
        for skewed in (False, True)[: 1 + (shape is QWEN)]:
            print(title := name + ", skewed" * skewed)
            found[title] = measure_layer(layer, humming, skewed, bandwidth)
    routing = {tokens: time_routing(QWEN, tokens) for tokens in (1, TOKENS[-1])}
    layer = Layer(QWEN_35B)
    routed = {tokens: layer.time_routed(tokens) for tokens in (1, 4)}
    print("route", routing, "route and moe", routed)
    return {"layers": found, "route": routing, "routed": routed}


if __name__ == "__main__":
    measure()
