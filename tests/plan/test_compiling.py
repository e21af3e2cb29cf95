"""Kernels compile for every card, and keep to their registers."""

import itertools
import re

import pytest

import cuqmv
from cuqmv._arrays import FLOAT32
from cuqmv._runtime import jit as _source
from tests.support import BFLOAT16, check, gaussian, multiply, quantized

pytest.importorskip("cuda.bindings", reason="NVRTC comes with the cuda12 and cuda13 extras")

from tests.support.instantiations import covering_set
from tests.support.nvrtc import compile_kernel

COVERING_SET = covering_set()
assert len(COVERING_SET) <= 150


@pytest.mark.parametrize(
    ("kernel", "card"), COVERING_SET, ids=[f"sm_{card} {k.name}" for k, card in COVERING_SET]
)
def test_no_spills(kernel, card):
    compiled = compile_kernel(kernel, card)
    assert compiled.local_bytes == 0
    assert "Performance Loss" not in compiled.log
    if donation := re.search(r"product<(\d+), Gemm<WgmmaLoop<.*?, ([1-9]\d+)>, Hop", kernel.name):
        # Consumers would wait for ever for registers that the block does not have.
        warps, taken = map(int, donation.groups())
        assert warps * compiled.registers >= (warps - 4) * taken + 4 * 32


def test_local_memory_is_noticed(monkeypatch):
    text = """__global__ void spill(int* p) {
      int a[64] = {};
      for (int i = 0; i < p[0]; ++i) a[p[i]] += i;
      p[0] = a[p[1]];
    }"""
    monkeypatch.setattr(_source, "read", lambda header: text)
    assert compile_kernel(_source.Kernel("", "spill"), 90).local_bytes >= 256


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_nothing_compiles_after_warmup(kernels, monkeypatch, dtype):
    compiled, compile = set(), kernels.compile
    monkeypatch.setattr(kernels, "compile", lambda k: (compiled.add(k), compile(k))[1])
    w, dense = quantized(48, 256, "q4_k", kernels)
    pairs = cuqmv.fuse(w, w), cuqmv.fuse(w, quantized(48, 256, "q6_k", kernels)[0])
    cuqmv.warmup({"w": w, "norm": dense[0], "pairs": pairs}, dtype, 70)
    warmed = set(compiled)
    for tokens in 1, 2, 3, 4, 5, 9, 17, 33, 70:
        x = gaussian((tokens, 256), dtype)
        check(multiply(x, w), x, dense)
        for pair, operation in itertools.product(pairs, (cuqmv.linear, cuqmv.glu)):
            operation(kernels.upload(x), pair)
    assert compiled == warmed
