"""Other libraries' kernels, timed by the same method. All of them need PyTorch."""

import copy
import csv
import importlib.util
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import cupy as cp

from benchmarks import foreign
from benchmarks.timing import count_copies, time_replays

# A peer is compared with the format of the same bits and group size.
SCHEMES = {"q4_k": (4, 32), "q5_k": (5, 32), "q6_k": (6, 16), "int4": (4, 128)}
GGML_SCHEMES = {"Q4_K": (4, 32), "Q5_K": (5, 32), "Q6_K": (6, 16)}


def installed(name):
    return importlib.util.find_spec(name) is not None


if installed("torch"):
    import torch


def read_stored(path):
    """{(format, N, K, M): {peer: microseconds}} from a table of earlier measurements."""
    formats, found = {scheme: name for name, scheme in SCHEMES.items()}, {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            numbers = re.match(r"u?int(\d)_g(\d+)", row["format"])
            scheme = (
                tuple(map(int, numbers.groups())) if numbers else GGML_SCHEMES.get(row["format"])
            )
            if scheme in formats and "fpzp" not in row["format"]:
                cell = found.setdefault((formats[scheme], *(int(row[c]) for c in "NKM")), {})
                peer = row["peer"].split("+")[0]
                cell[peer] = min(cell.get(peer, float("inf")), float(row["us"]))
    return found


def _gaussian(*shape, scale=1.0):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale


def _time(call, operands, x, dense):
    """`call(x, operand)` must come near `x @ dense.T`: as near as 4-bit weights allow."""
    call(x, operands[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for operand in operands:
            y = call(x, operand)
    with torch.cuda.stream(torch.cuda.Stream()):
        stream = cp.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
        microseconds = time_replays(graph.replay, stream) / len(operands)
    expected = (x[:16] @ dense.T).float()
    assert (y[:16] - expected).norm() < 0.2 * expected.norm()
    return microseconds


def time_cublas(shape, tokens):
    dense = _gaussian(*shape, scale=0.02)
    copies = [dense.clone() for _ in range(count_copies(dense.nbytes))]
    return _time(torch.nn.functional.linear, copies, _gaussian(tokens, shape[1]), dense)


def time_cublas_chain(shapes, tokens):
    """The sum over one matrix of each shape, in one graph."""
    inputs = {k: _gaussian(tokens, k) for _, k in shapes}
    matrices = [_gaussian(*shape, scale=0.02) for shape in shapes]

    def call(_, dense):
        return torch.nn.functional.linear(inputs[dense.shape[1]], dense)

    return len(shapes) * _time(call, matrices, inputs[shapes[-1][1]], matrices[-1])


class Humming:
    def __init__(self, shape, format):
        from humming.layer import HummingLayer

        bits, group = SCHEMES[format]
        scheme = {"dtype": f"uint{bits}", "group_size": group, "has_zero_point": group == 32}
        self.layer = HummingLayer(
            shape_n=shape[0], shape_k=shape[1], torch_dtype=torch.bfloat16, weight_config=scheme
        ).cuda()
        self.dense = _gaussian(*shape, scale=0.02)
        self.layer.load_from_unquantized(self.dense)
        self.layer.transform()

    def tunings(self, tokens):
        """Its own choice for this many tokens, without PDL and with it."""
        from humming.tune import get_heuristics_config

        table = get_heuristics_config(self.layer.humming_config)
        chosen = next(tuning for low, high, tuning in table if low < tokens <= high)
        return [json.dumps(chosen | {"use_pdl": pdl}) for pdl in (False, True)]

    @staticmethod
    def compile_all(cells):
        """Fill its disk cache for (Humming, tokens) pairs; one kernel takes seconds."""
        from humming.kernel.humming import HummingKernel

        jobs = {(h.layer.humming_config.to_str(), t) for h, m in cells for t in h.tunings(m)}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: HummingKernel.prepare_kernels(job[0], None, job[1], 0), jobs))

    def time(self, tokens, after_norm=False):
        x = _gaussian(tokens, self.dense.shape[1])

        def call(tuning, x, layer):
            if after_norm:
                foreign.rms_norm(x, x, stream=torch.cuda.current_stream().cuda_stream)
            return layer(x, tuning_config=tuning)

        calls = (partial(call, tuning) for tuning in self.tunings(tokens))
        return min(_time(each, self.copies, x, self.dense) for each in calls)

    @cached_property
    def copies(self):
        nbytes = sum(tensor.nbytes for tensor in self.layer.state_dict().values())
        return [copy.deepcopy(self.layer) for _ in range(count_copies(nbytes))]


class HummingExperts:
    """A layer's two products alone, for rows that were sorted beforehand."""

    COMPUTE = '{"gemm_type": "indexed"}'

    def __init__(self, shape, token_counts):
        from humming.kernel.humming import HummingKernel
        from humming.layer import HummingLayer

        self.experts, self.choices, width, hidden = shape
        self.layers, self.dense = [], []
        for n, k in (2 * hidden, width), (width, hidden):
            layer = HummingLayer(
                shape_n=n,
                shape_k=k,
                num_experts=self.experts,
                torch_dtype=torch.bfloat16,
                weight_config={"dtype": "uint4", "group_size": 32, "has_zero_point": True},
            ).cuda()
            self.dense.append(_gaussian(self.experts, n, k, scale=0.02))
            layer.load_from_unquantized(self.dense[-1])
            layer.transform()
            self.layers.append(layer)
        self.copies = []
        jobs = {
            (layer.humming_config.to_str(), self.COMPUTE, json.dumps(self.tuning(layer, m, pdl)), 0)
            for layer in self.layers
            for m in token_counts
            for pdl in (False, True)
        }
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda job: HummingKernel.prepare_kernels(*job), jobs))

    def tuning(self, layer, tokens, pdl):
        from humming.tune import get_heuristics_config

        table = get_heuristics_config(layer.humming_config, gemm_type="indexed")
        chosen = next(tuning for low, high, tuning in table if low < tokens * self.choices <= high)
        return chosen | {"use_pdl": pdl}

    def time(self, routes):
        """The faster of its own choices without PDL and with it."""
        self.copies += [copy.deepcopy(self.layers) for _ in routes[len(self.copies) :]]
        return min(self._time(routes, pdl) for pdl in (False, True))

    def _time(self, routes, pdl):
        from humming.testing.data import generate_moe_tensors

        tokens, calls = len(routes[0]), []
        rows = tokens, tokens * self.choices
        inputs = [_gaussian(m, dense.shape[2]) for m, dense in zip(rows, self.dense, strict=True)]
        for layers, ids in zip(self.copies, routes, strict=False):
            for layer, x, top_k in zip(layers, inputs, (self.choices, 1), strict=True):
                tuning, own = self.tuning(layer, tokens, pdl), torch.tensor(ids).long().cuda()
                sorting = generate_moe_tensors(
                    own, self.experts, "indexed", tuning["block_shape"][0]
                )
                names = "sorted_ids", "expert_ids", "num_tokens_padded"
                options = dict(zip(names, sorting[2:], strict=True), top_k=top_k)
                options |= {"compute_config": self.COMPUTE, "tuning_config": json.dumps(tuning)}
                calls.append(partial(layer, x, **options))
        calls[0](), calls[1]()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in calls:
                y = call()
        with torch.cuda.stream(torch.cuda.Stream()):
            stream = cp.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream)
            microseconds = time_replays(graph.replay, stream) / len(routes)
        expected = (self.dense[1][routes[-1][-1, -1]] @ inputs[1][-1]).float()
        assert (y.reshape(rows[1], -1)[-1] - expected).norm() < 0.2 * expected.norm()
        return microseconds
