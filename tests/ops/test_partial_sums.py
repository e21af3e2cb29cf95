"""Split-K among blocks on cards without clusters: see kernels_cu/gemm/partial_sums.cuh."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv.testing import assert_snr
from tests.conftest import GPUS
from tests.emulator import Emulator
from tests.support import BFLOAT16, check, each_plan, gaussian, multiply, quantized

N, K = 150, 1280

pytestmark = pytest.mark.parametrize("kernels", ["emulator", GPUS[0]], indirect=True)


@pytest.fixture
def ampere(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(capability=80, processors=16))
    return kernels


def each_split(w, x, **call):
    count = 0
    for plan in each_plan(w, x, lambda plan: plan.block_splits in (2, 5), **call):
        count += 1
        yield plan
    assert count > 1


@pytest.mark.parametrize(("tokens", "dtype"), [(17, BFLOAT16), (75, BFLOAT16), (21, FLOAT32)])
def test_with_a_bias_and_a_residual_in_place(ampere, tokens, dtype):
    (w, dense), x = quantized(N, K, "q4_k", ampere), gaussian((tokens, K), dtype)
    bias, residual = gaussian(N, seed=1), gaussian((tokens, N), dtype, seed=2)
    for _ in each_split(w, x):
        y = ampere.upload(residual.copy())
        cuqmv.linear(ampere.upload(x), w, bias=ampere.upload(bias), residual=y, out=y)
        check(y, x, dense, bias + residual.astype(float))


def test_gated(ampere):
    (gate, gates), (up, ups) = (quantized(N, K, "q4_k", ampere, seed) for seed in (1, 2))
    w, x = cuqmv.fuse(gate, up), gaussian((40, K), BFLOAT16)
    expected = np.maximum(x.astype(float) @ gates.T, 0) * (x.astype(float) @ ups.T)
    for _ in each_split(w, x, activation="relu", is_gated=True):
        assert_snr(cuqmv.glu(ampere.upload(x), w, activation="relu"), expected, 48)


def test_segments_keep_their_sums_apart(ampere):
    parts = [quantized(n, K, format, ampere) for n, format in [(N, "q4_k"), (21, "q6_k")] * 2]
    w, x = cuqmv.fuse(*(part for part, _ in parts)), gaussian((20, K), BFLOAT16)
    for _ in each_split(w, x):
        for y, (_, dense) in zip(cuqmv.linear(ampere.upload(x), w), parts, strict=True):
            check(y, x, dense)


def test_fewer_rows_get_the_same_bits(ampere):
    w, x = quantized(N, K, "q4_k", ampere)[0], gaussian((70, K), BFLOAT16)
    options = {"invariant_up_to": 70, "out_dtype": FLOAT32}
    for _ in each_split(w, x, invariant_up_to=70):
        few, many = (cuqmv.linear(ampere.upload(rows), w, **options) for rows in (x[-3:], x))
        np.testing.assert_array_equal(to_numpy(few), to_numpy(many)[-3:])


def test_a_lost_source_is_noticed(ampere):
    faulty = Emulator(lambda text: text.replace("int source = 0;", "int source = 1;"))
    faulty.facts = ampere.facts
    (w, dense), x = quantized(N, K, "q4_k", faulty), gaussian((20, K), BFLOAT16)
    for _ in each_split(w, x):
        with pytest.raises(AssertionError, match="out of bounds"):
            check(multiply(x, w), x, dense)
