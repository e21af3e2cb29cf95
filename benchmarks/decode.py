"""Time all the products of a Llama-3-8B decode step: python -m benchmarks.decode

It leaves out attention, the norms and sampling, so it is not the speed of a whole model.
"""

import cuqmv
from benchmarks import peers
from benchmarks.layer import LAYER, TOKENS, Layer, empty, random_layer, warm_up
from benchmarks.timing import in_mode, read_bandwidth, time_calls
from benchmarks.workload import card_name, clone, exact, random_weight, stored_bytes

LAYERS, HEAD = 32, (128256, 4096)


def time_step(layers, head, tokens):
    arrays, logits = Layer(tokens), empty(tokens, HEAD[0])

    def step(_):
        for layer in layers:
            arrays.fused(layer)
        cuqmv.linear(arrays.y["down"], head, out=logits)

    microseconds = time_calls(step, [None], lambda: logits.fill(float("nan")))
    cuqmv.testing.assert_snr(logits[:, :2004], exact(arrays.y["down"], head.shard(0, 0, 64)))
    return microseconds


def time_dense(tokens):
    """With Q, K and V as one matrix, and gate and up as another."""
    n = {name: shape[0] for name, shape in LAYER.items()}
    shapes = [(n["q"] + n["k"] + n["v"], 4096), LAYER["o"], (2 * n["up"], 4096), LAYER["down"]]
    return peers.time_cublas_chain(shapes * LAYERS + [HEAD], tokens)


def measure():
    first, head = random_layer(), random_weight(HEAD, "q6_k")
    warm_up(first)
    layers = [{name: clone(w) for name, w in first.items()} for _ in range(LAYERS)]
    floor = (
        LAYERS * sum(map(stored_bytes, first.values())) + stored_bytes(head)
    ) / read_bandwidth()
    print(f"{card_name()}: microseconds, without attention. The floor is {floor:.0f}.")
    times = {}
    for tokens in TOKENS:
        found = times[tokens] = {"chained": time_step(layers, head, tokens)}
        with in_mode("isolated"):
            found["isolated"] = time_step(layers, head, tokens)
        found["cublas"] = time_dense(tokens) if peers.installed("torch") else None
        print(f"M={tokens}", *(f"{name} {time:.0f}" for name, time in found.items() if time))
    return {"floor": floor, "times": times}


if __name__ == "__main__":
    measure()
