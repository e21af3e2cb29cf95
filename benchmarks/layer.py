"""Time a transformer layer's products: python -m benchmarks.layer"""

import cupy as cp
import ml_dtypes

import cuqmv
from benchmarks.timing import count_copies, in_mode, read_bandwidth, time_calls
from benchmarks.workload import (
    Product,
    card_name,
    clone,
    exact,
    gaussian,
    random_weight,
    stored_bytes,
)
from cuqmv.testing import assert_snr

# Llama-3-8B, with V in Q6_K as in a Q4_K_M file.
LAYER = {"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)}
LAYER |= {"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)}
TOKENS = 1, 2, 4, 8


def empty(*shape):
    return cp.empty(shape, ml_dtypes.bfloat16)


def random_layer():
    return {name: random_weight(s, "q6_k" if name == "v" else "q4_k") for name, s in LAYER.items()}


class Layer:
    """A layer's arrays, and its calls on the weights `w`."""

    def __init__(self, tokens):
        self.x, self.stream = gaussian((tokens, 4096)), gaussian((tokens, 4096), scale=2)
        self.y = {name: empty(tokens, shape[0]) for name, shape in LAYER.items()}

    def qkv(self, w):
        y = self.y
        cuqmv.linear(self.x, cuqmv.fuse(w["q"], w["k"], w["v"]), out=(y["q"], y["k"], y["v"]))

    def fused(self, w):
        y = self.y
        self.qkv(w)
        cuqmv.linear(y["q"], w["o"], residual=self.stream, out=y["o"])
        cuqmv.glu(y["o"], cuqmv.fuse(w["gate"], w["up"]), out=y["up"])
        cuqmv.linear(y["up"], w["down"], residual=y["o"], out=y["down"])

    def unfused(self, w):
        for name in LAYER:
            cuqmv.linear(self.y["up"] if name == "down" else self.x, w[name], out=self.y[name])

    def poison(self):
        for array in self.y.values():
            array.view(cp.uint8).fill(0xFF)


def time_layer(layers, tokens):
    layer = Layer(tokens)
    times, y = {"unfused": time_calls(layer.unfused, layers)}, layer.y
    with in_mode("isolated"):
        times["isolated"] = time_calls(layer.fused, layers)
    times["fused"] = time_calls(layer.fused, layers, layer.poison)
    assert_snr(y["v"], exact(layer.x, layers[0]["v"]))
    assert_snr(y["down"], exact(y["up"], layers[0]["down"]) + y["o"].astype(cp.float64))

    # What a second format costs: against one weight of one format and as many bytes.
    parts = [{name: layers[0][name] for name in "qkv"}]
    nbytes = sum(w.nbytes for w in parts[0].values())
    parts += [{name: clone(w) for name, w in parts[0].items()} for _ in range(count_copies(nbytes))]
    times["mixed_qkv"] = time_calls(layer.qkv, parts)
    times["one_format"] = Product.random((nbytes // 2304 // 16 * 16, 4096), "q4_k").time(tokens)
    return times


def warm_up(w):
    fused = cuqmv.fuse(w["q"], w["k"], w["v"]), cuqmv.fuse(w["gate"], w["up"])
    cuqmv.warmup([fused, w], ml_dtypes.bfloat16, 8)


def measure():
    warm_up(first := random_layer())
    layers = [{name: clone(w) for name, w in first.items()} for _ in range(8)]
    floor, times = sum(map(stored_bytes, first.values())) / read_bandwidth(), {}
    print(f"{card_name()}: microseconds. The layer's floor is {floor:.1f}.")
    for tokens in TOKENS:
        times[tokens] = time_layer(layers, tokens)
        print(f"M={tokens}", *(f"{name} {time:.1f}" for name, time in times[tokens].items()))
    return {"floor": floor, "times": times}


if __name__ == "__main__":
    measure()
