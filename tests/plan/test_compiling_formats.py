"""The kernels of tables and of narrow codes that have the fewest registers to spare."""

import pytest

from cuqmv._formats.format import GGML_FORMATS
from cuqmv._plan import gemm_kernels, matvec
from cuqmv._plan.work import Store, Work
from tests.support import BFLOAT16, CARDS
from tests.support.formats import READ_ONLY

pytest.importorskip("cuda.bindings", reason="NVRTC comes with the cuda12 and cuda13 extras")

from tests.support.nvrtc import registers_without_spills

CASES = [("q2_k", 4), ("q2_k", 16), ("q3_k", 4), ("iq2_s", 8), ("mxfp4", 8), ("nvfp4 over", 4)]
CASES += [("q2_k", 96), ("q3_k", 128), ("iq4_xs", 128), ("nf4", 128)]
CASES += [("mxfp8", 8), ("fp8 by block", 128)]


@pytest.mark.parametrize(("format", "tokens"), CASES)
def test_no_spills(format, tokens, cache):
    work = Work((GGML_FORMATS | READ_ONLY)[format], BFLOAT16, tokens, 0, 0, store=Store.GATED)
    if tokens <= matvec.most_tokens(BFLOAT16):
        kernel = matvec.kernel([work._replace(norms=tokens <= 8)], CARDS[90])
    else:
        kernel = gemm_kernels.kernel([work], gemm_kernels.Tiling(tokens), CARDS[90])
    assert registers_without_spills(kernel, 90, cache) > 0
