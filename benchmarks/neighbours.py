"""Time a layer with other kernels between its calls: python -m benchmarks.neighbours"""

import cupy as cp

import cuqmv
from benchmarks import foreign
from benchmarks.modes import LAUNCHES
from benchmarks.timing import count_copies, read_bandwidth, time_calls
from benchmarks.workload import BFLOAT16, clone, exact, gaussian, random_weight, stored_bytes
from cuqmv.testing import assert_snr

# The widths of the hidden state, of K and V, and of the feed-forward part.
MODELS = {"Llama-3-8B": (4096, 1024, 14336), "Llama-3.2-1B": (2048, 512, 8192)}


class Layers:
    """In `q4_k`, with V in `q6_k`."""

    def __init__(self, hidden, kv, wide):
        shapes = [(hidden, hidden), (kv, hidden), (kv, hidden), (hidden, hidden)]
        shapes += [(wide, hidden), (wide, hidden), (hidden, wide)]
        self.first = [random_weight(s, "q6_k" if i == 2 else "q4_k") for i, s in enumerate(shapes)]
        self.bytes, self.layers = sum(map(stored_bytes, self.first)), []
        for _ in range(count_copies(self.bytes)):
            q, k, v, o, gate, up, down = map(clone, self.first)
            cache = gaussian((kv // 128, 16, 256, 8)), gaussian((kv // 128, 256, 128))
            self.layers.append((cuqmv.fuse(q, k, v), o, cuqmv.fuse(gate, up), down, cache))
        self.x, self.norm = gaussian((1, hidden), scale=3), cuqmv.RmsNorm(cp.ones(hidden, "f2"))
        widths = dict.fromkeys(["normed", "q", "attended", "h", "y"], hidden)
        widths |= {"k": kv, "v": kv, "gated": wide}
        self.out = {name: cp.empty((1, width), BFLOAT16) for name, width in widths.items()}

    def enqueue(self, layer, norms, attention):
        (qkv, o, gate_up, down, cache), out = layer, self.out
        norm = self.norm if norms == "fused" else None

        def normed(x):
            return foreign.rms_norm(x, out["normed"], norms) if norms in LAUNCHES else x

        x = cuqmv.linear(normed(self.x), qkv, norm=norm, out=(out["q"], out["k"], out["v"]))[0]
        x = foreign.attention(x, *cache, out["attended"], attention) if attention else x
        h = cuqmv.linear(x, o, residual=self.x, out=out["h"])
        gated = cuqmv.glu(normed(h), gate_up, norm=norm, out=out["gated"])
        cuqmv.linear(gated, down, residual=h, out=out["y"])

    def time(self, norms=None, attention=None):
        """Each is None or a key of LAUNCHES. `norms` may also be "fused"."""

        def poison():
            for array in self.out.values():
                array.view(cp.uint8).fill(0xFF)

        microseconds = time_calls(lambda w: self.enqueue(w, norms, attention), self.layers, poison)
        out, x = self.out, self.x.astype(float)
        assert_snr(out["v"], exact(x / cp.sqrt(cp.mean(x * x)) if norms else x, self.first[2]))
        if attention:
            assert_snr(out["attended"], foreign.exact_attention(out["q"], *self.layers[-1][-1]))
        assert_snr(out["y"], exact(out["gated"], self.first[-1]) + out["h"].astype(float))
        return microseconds


def measure():
    report, bandwidth = {}, read_bandwidth()
    for name, widths in MODELS.items():
        layers = Layers(*widths)
        found = {"floor": layers.bytes / bandwidth, "bare": layers.time()}
        found["fused"] = layers.time("fused")
        print(name, *(f"{key} {time:.1f}" for key, time in found.items()))
        found["ways"] = {}
        for way in LAUNCHES:
            cases = (way, None), (None, way), (way, way), ("fused", way)
            times = found["ways"][way] = [layers.time(*case) for case in cases]
            line = "norms {:.1f}, attention {:.1f}, both {:.1f}, with norm= {:.1f}".format(*times)
            print(f"  {way:36}{line}", flush=True)
        report[name] = found
    return report


if __name__ == "__main__":
    measure()
