"""After warmup, nothing compiles."""

import itertools

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT32
from tests.support import BFLOAT16, check, gaussian, multiply, quantized, steps_of, strided
from tests.support.attention import Texts
from tests.support.checkpoint_files import gptq, write
from tests.support.experts import Layer


@pytest.fixture
def compiled(kernels, monkeypatch):
    """The kernels that have been asked for. The emulator builds one only if it is launched."""
    asked, compile = set(), kernels.compile

    def note(kernel):
        asked.add(kernel)
        if kernels.name == "emulator":
            return lambda *arguments: compile(kernel)(*arguments)
        return compile(kernel)

    monkeypatch.setattr(kernels, "compile", note)
    return asked


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_products_of_every_kind(kernels, compiled, dtype, tmp_path, monkeypatch):
    w, dense = quantized(48, 256, "q4_k", kernels)
    pairs = cuqmv.fuse(w, w), cuqmv.fuse(w, quantized(48, 256, "q6_k", kernels)[0])
    experts = cuqmv.quantize(gaussian((40, 16, 256)), "q4_k").to(kernels)
    path = write(tmp_path, *gptq(k=256, desc_act=True)[:2])
    shuffled = cuqmv.load(path, device=kernels)["a.weight"]
    cuqmv.warmup({"w": w, "norm": dense[0], "others": [pairs, experts, shuffled]}, dtype, 70)
    warmed = set(compiled)
    inputs = [gaussian((tokens, 256), dtype) for tokens in (1, 2, 3, 4, 5, 9, 17, 33, 70)]
    for x in inputs:
        check(multiply(x, w), x, dense)
    if kernels.name == "emulator":  # No later result is read, so a launch only asks for its kernel.
        monkeypatch.setattr(kernels, "run", lambda launch, _: kernels.compile(launch.kernel))
    for x in inputs:
        multiply(x, shuffled)
        for pair, operation in itertools.product(pairs, (cuqmv.linear, cuqmv.glu)):
            operation(kernels.upload(x), pair)
    for ids in np.zeros((70, 20), int), np.ones((2, 1), int):
        cuqmv.gather_linear(kernels.upload(x[: len(ids)]), experts, kernels.upload(ids))
    cuqmv.take(w, kernels.upload(ids), dtype=dtype)
    out = strided(gaussian((2, 35, 48), dtype), "fortran", kernels)[0]
    cuqmv.linear(strided(x.reshape(2, 35, 256), "fortran", kernels)[0], w, out=out)
    assert compiled == warmed


def test_split_k_without_clusters(kernels, compiled, monkeypatch):
    """The most tokens need no split-K here, and fewer do."""
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(capability=80, processors=4))
    w, dense = quantized(48, 8192, "q4_k", kernels)
    cuqmv.warmup(w, BFLOAT16, 4096)
    warmed, x = set(compiled), gaussian((17, 8192), BFLOAT16)
    assert steps_of(w, x).steps[0].plans[0].leaves_sums
    check(multiply(x, w), x, dense)
    assert compiled == warmed


def test_a_layer_of_experts(kernels, compiled):
    layer = Layer(kernels)
    cuqmv.warmup([layer.gate_up, layer.down], BFLOAT16, 12)
    warmed = set(compiled)
    for tokens, choices in (1, 2), (3, 2), (12, 2), (12, 5):
        layer.check(*layer.inputs(tokens, choices))
    assert compiled == warmed


def test_a_router(kernels, compiled, monkeypatch):
    router = cuqmv.quantize(gaussian((8, 64)), "bfloat16").to(kernels)
    cuqmv.warmup(router, BFLOAT16, 65, norm=True)
    warmed, norm = set(compiled), cuqmv.RmsNorm(kernels.upload(gaussian(64)))
    if kernels.name == "emulator":  # No result is read, so a launch only asks for its kernel.
        monkeypatch.setattr(kernels, "run", lambda launch, _: kernels.compile(launch.kernel))
    for tokens in 1, 3, 40, 65:
        cuqmv.route(kernels.upload(gaussian((tokens, 64), BFLOAT16)), router, 2, norm=norm)
    assert compiled == warmed


@pytest.mark.parametrize("bound", [None, 5, 40])
def test_the_options_of_linear(kernels, compiled, bound):
    w, options = quantized(48, 256, "int4", kernels)[0], {"out_dtype": FLOAT32}
    options |= {"activation": "relu", "invariant_up_to": bound}
    cuqmv.warmup(w, BFLOAT16, 20, norm=True, **options)
    warmed, norm = set(compiled), cuqmv.RmsNorm(kernels.upload(gaussian(256)))
    for tokens in 1, 3, min(bound or 20, 20):
        cuqmv.linear(kernels.upload(gaussian((tokens, 256), BFLOAT16)), w, norm=norm, **options)
    assert compiled == warmed


def test_a_torch_module(kernels, compiled):
    torch = pytest.importorskip("torch")
    (w, dense), model = quantized(48, 256, "q4_k", kernels), torch.nn.Module()
    model.dtype, model.inner = torch.bfloat16, torch.nn.Sequential(torch.nn.Module())
    model.inner[0].weight = w
    cuqmv.warmup(model, torch.bfloat16, 2)
    warmed, x = set(compiled), gaussian((2, 256), BFLOAT16)
    check(multiply(x, w), x, dense)
    assert compiled == warmed


def test_attention(kernels, compiled):
    texts = Texts(kernels, 64, sequences=2, group=3, dtype=BFLOAT16, normed=True)
    cuqmv.warmup({"cache": texts.cache}, BFLOAT16, 64)
    warmed = set(compiled)
    for start, tokens in (0, 30), (30, 1), (31, 9):
        texts.check([start, -1], tokens)
    assert compiled == warmed
