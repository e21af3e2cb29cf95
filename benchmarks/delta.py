"""The gated delta net of Qwen3.5: what it adds to a chain of its two projections, and alone."""

from functools import partial

import cupy as cp
import numpy as np

from benchmarks.timing import time_replays
from benchmarks.workload import BFLOAT16, card_name, clone, gaussian, random_weight
from cuqmv._backends.gpu.program import Program, plan
from cuqmv._backends.gpu.steps import SCRATCH
from cuqmv._backends.operations.delta import Delta
from cuqmv._backends.operations.product import Product
from cuqmv._plan.delta import STEP_TOKENS, DeltaLayout
from cuqmv._runtime.lookup import find_gpu
from cuqmv._weights.handle import handle

MODELS = {"27B": (5120, 48), "35B-A3B": (2048, 32)}  # The hidden size, and the value heads.
CASES = [(1, 1), (1, 4), (32, 1), (1, 8), (1, 128), (1, 1024)]  # Sequences and tokens.
LAYERS = 12  # So many that no state stays in L2.
PASSES = 4  # The matrix is written back once in so many steps.


class Layers:
    def __init__(self, hidden, heads):
        self.hidden, self.layout = hidden, DeltaLayout(16, heads, 128, 128, 4, is_tiled=True)
        self.ends = np.cumsum([0, self.layout.channels, 128 * heads, heads, heads]).tolist()
        first = [random_weight(s, "q4_k") for s in [(self.ends[-1], hidden), (hidden, 128 * heads)]]
        self.weights = [[handle(clone(w)).stored for w in first] for _ in range(LAYERS)]
        self.convs = gaussian((LAYERS, self.layout.channels, 4), cp.float32, 0.5)

    def operations(self, sequences, tokens):
        """Each layer's projection, delta net and projection."""
        rows, size = sequences * tokens, self.layout.memory.itemsize
        x, out = gaussian((rows, self.hidden)), cp.empty((rows, self.hidden), BFLOAT16)
        projected = gaussian((sequences, tokens, self.ends[-1]), cp.float32)
        y = gaussian((sequences, tokens, 128 * self.layout.value_heads))
        views = (projected[..., a:b] for a, b in zip(self.ends, self.ends[1:], strict=False))
        alike = dict(zip(("qkv", "gate", "beta", "alpha"), views, strict=True))
        ones, offsets = cp.ones(128, cp.float32), cp.arange(sequences) * size
        alike |= {"rates": -ones / 8, "dt_bias": ones, "gain": ones, "eps": 1e-6, "results": (y,)}
        alike["starts"] = cp.zeros(sequences, cp.int32)
        alike["seats"] = cp.array([(slot, 0) for slot in range(sequences)], cp.int32)
        gain = cp.ones(self.hidden, cp.float32)
        product = partial(Product, is_settled=True, invariant_up_to=max(rows, STEP_TOKENS))
        for (up, down), conv in zip(self.weights, self.convs, strict=True):
            state = cp.empty(sequences * size, cp.uint8), offsets
            yield product(x=x, weights=(up,), results=(projected.reshape(rows, -1),), gain=gain)
            yield Delta(layout=self.layout, conv=conv, state=state, **alike)
            yield product(x=y.reshape(rows, -1), weights=(down,), results=(out,), residual=x)


def time_chain(operations, starts, tokens, wanted=slice(None)):
    """Microseconds for each layer, while the text grows. `wanted` chooses among the launches."""
    gpu, starts[...] = find_gpu(), 0
    planned = [plan(operation, gpu) for operation in operations]
    scratch = cp.empty(max(each.steps.scratch_bytes for each in planned) + 1, cp.uint8)
    program = Program(gpu, planned, [SCRATCH])
    program.fill([gpu.address(scratch)])
    graph, stream = gpu.chain(program.launches[wanted]), cp.cuda.get_current_stream()

    def replay():
        for _ in range(PASSES):
            graph(stream.ptr)
            cp.add(starts, tokens, out=starts)

    return time_replays(replay, stream) / (PASSES * LAYERS)


def main():
    print(f"{card_name()}, microseconds for a layer")
    for name, shape in MODELS.items():
        layers = Layers(*shape)
        for sequences, tokens in CASES:
            operations = list(layers.operations(sequences, tokens))
            deltas, products = operations[1::3], [o for o in operations if isinstance(o, Product)]
            starts, line = deltas[0].starts, f"{name}, {sequences} x {tokens} tokens:"
            if sequences * tokens <= STEP_TOKENS:
                both, less = (time_chain(each, starts, tokens) for each in (operations, products))
                print(f"{line} it adds {both - less:.2f} to the projections' {less:.2f}")
            else:
                print(f"{line} {time_chain(deltas, starts, tokens):.1f}")
            assert cp.isfinite(deltas[0].results[0].astype(cp.float32)).all()


if __name__ == "__main__":
    main()
