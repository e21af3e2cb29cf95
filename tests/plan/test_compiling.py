"""Kernels compile for every card, and keep to their registers."""

import re

import pytest

from cuqmv._backends.gpu import blend
from cuqmv._runtime import jit as _source
from tests.support import CARDS

pytest.importorskip("cuda.bindings", reason="NVRTC comes with the cuda12 and cuda13 extras")

from tests.support.instantiations import for_the_suite
from tests.support.nvrtc import registers_without_spills

COVERING_SET = for_the_suite()
assert len(COVERING_SET) <= 310, "each takes most of a second: leave more to `make spills`"


@pytest.mark.parametrize(
    ("kernel", "card"), COVERING_SET, ids=[f"sm_{card} {k.name}" for k, card in COVERING_SET]
)
def test_no_spills(kernel, card, cache):
    registers = registers_without_spills(kernel, card, cache)
    if donation := re.search(
        r"product<(\d+), Gemm<(?:Wgmma|Bare)Loop<.*?, (\d+), (\d+)(?:, \d)?>, X", kernel.name
    ):
        # Consumers would wait for ever for registers that the block does not have.
        warps, taken, left = map(int, donation.groups())
        assert warps * registers >= (warps - 4) * taken + 4 * left


@pytest.mark.parametrize(("types", "width"), [("F32, void, BF16", 5376), ("F32, F32, BF16", 2816)])
def test_gemmas_blends_fit_beside_a_matvec(types, width, cache):
    """A quarter of an SM has 512 registers for a lane. It holds four warps of the blend, and up to
    three of the matvec."""
    registers = registers_without_spills(blend.kernel(types, width, CARDS[90]), 90, cache)
    assert 4 * registers + 3 * 96 <= 512


def test_local_memory_is_noticed(monkeypatch, cache):
    text = """__global__ void spill(int* p) {
      int a[64] = {};
      for (int i = 0; i < p[0]; ++i) a[p[i]] += i;
      p[0] = a[p[1]];
    }"""
    read = _source.read
    monkeypatch.setattr(_source, "read", lambda header: read(header) if header else text)
    with pytest.raises(AssertionError, match="256 bytes stack frame"):
        registers_without_spills(_source.Kernel("", "spill"), 90, cache)
