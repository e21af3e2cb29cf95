"""The planner, and every plan that it could choose, forced on ragged shapes."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv import _plan
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._formats.format import GGML_FORMATS
from tests.support import (
    BFLOAT16,
    CARDS,
    CLUSTERS,
    DTYPES,
    all_formats,
    check,
    each_plan,
    gaussian,
    multiply,
    quantized,
)

FORMATS = all_formats()


@pytest.mark.parametrize(
    ("format", "n", "k", "tokens", "dtype"),
    [
        ("q4_k", 150, 1280, 1, BFLOAT16),
        ("q5_0", 5, 2400, 3, FLOAT16),
        ("int6", 530, 1030, 7, BFLOAT16),
        ("q5_k", 70, 2304, 13, BFLOAT16),
        ("int4", 270, 1030, 19, FLOAT16),
        ("q6_k", 21, 1024, 35, FLOAT32),
        ("q4_0", 37, 544, 227, BFLOAT16),
    ],
    ids=str,
)
def test_every_plan(kernels, monkeypatch, format, n, k, tokens, dtype):
    if kernels.facts.capability < 90:  # Most such cards have less memory, and so other plans.
        monkeypatch.setattr(kernels, "facts", kernels.facts._replace(shared_bytes=99 << 10))
    w, dense = quantized(n, k, format, kernels)
    x = gaussian((tokens, k), dtype)
    plans = 0
    for _ in each_plan(w, x):
        check(multiply(x, w), x, dense)
        plans += 1
    assert plans > 1


@pytest.mark.parametrize("tokens", [20, 70])
def test_every_mma_plan_with_clusters(kernels, monkeypatch, tokens):
    """As on sm_100 and sm_120, and on Hopper with an NVRTC before 12.9."""
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(wgmma=False))
    w, dense = quantized(45, 1030, "int5", kernels)
    x = gaussian((tokens, 1030), BFLOAT16)
    for plan in each_plan(w, x):
        assert "MmaLoop" in plan.launch.kernel.name
        check(multiply(x, w), x, dense)


@pytest.mark.parametrize("threshold", [4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256])
@settings(max_examples=3)
@given(n=st.integers(1, 140), k=st.integers(1, 600), dtype=st.sampled_from(DTYPES))
def test_both_sides_of_each_threshold(kernels, threshold, n, k, dtype):
    w, dense = quantized(n, k, "int4", kernels)
    for tokens in threshold - 1, threshold, threshold + 1:
        x = gaussian((tokens, k), dtype, tokens)
        check(multiply(x, w), x, dense)


def test_the_largest_clusters(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(processors=132, clusters=CLUSTERS))
    w, dense = quantized(150, 2100, "int4", kernels)
    x = gaussian((17, 2100), BFLOAT16)
    sizes = set()
    for plan in each_plan(w, x, lambda plan: plan.splits > 3 and plan.consumers < 16):
        check(multiply(x, w), x, dense)
        sizes.add(plan.splits)
    assert sizes == ({4, 5, 6, 7, 8} if kernels.facts.capability >= 90 else set())


@pytest.mark.parametrize("wgmma", [True, False])
def test_a_last_wave_cut_into_parts(kernels, monkeypatch, wgmma):
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(processors=4, wgmma=wgmma))
    w, dense = quantized(1050, 300, "int4", kernels)
    x = gaussian((18, 300), BFLOAT16)
    is_even = set()
    for plan in each_plan(w, x, lambda plan: plan._places.parts > 1):
        check(multiply(x, w), x, dense)
        is_even.add(plan.block_strips % plan._places.part_strips == 0)
    has_three_warpgroups = wgmma and kernels.facts.capability == 90
    assert is_even == ({True, False} if has_three_warpgroups else {True})


def test_more_token_tiles_than_a_band(kernels):
    w, dense = quantized(270, 40, "int4", kernels)
    x = gaussian((1450, 40), FLOAT16)
    check(multiply(x, w), x, dense)


@settings(max_examples=500)
@given(
    format=st.sampled_from(FORMATS),
    other=st.sampled_from(FORMATS),
    dtype=st.sampled_from(DTYPES),
    tokens=st.integers(1, 20) | st.integers(1, 70000),
    strips=st.integers(1, 600) | st.integers(1, 20000),
    k=st.integers(1, 70000),
    facts=st.sampled_from(list(CARDS.values())),
)
def test_there_is_always_a_plan_that_fits_the_card(format, other, dtype, tokens, strips, k, facts):
    work = _plan.Work(format, dtype, tokens, strips, k)
    launch = _plan.choose(work, facts).launch
    assert launch.shared_bytes <= facts.shared_bytes
    assert launch.kernel in _plan.kernels([work], facts)
    assert facts.capability >= 90 or (launch.cluster, launch.overlap) == (1, False)

    others = [
        work._replace(epilogue="Glu", strips=2 * strips),
        work._replace(epilogue="Experts", experts=64),
    ]
    launches = [_plan.choose(each, facts).launch for each in others]
    launches.append(
        _plan.choose_together((work, work._replace(format=other, strips=k // 64 + 1)), facts).launch
    )
    assert all(launch.shared_bytes <= facts.shared_bytes for launch in launches)


def test_a_format_and_dtype_need_at_most_16_kernels():
    staging = 2
    for format, dtype, facts in itertools.product(GGML_FORMATS.values(), DTYPES, CARDS.values()):
        assert len(_plan.kernels([_plan.Work(format, dtype, 4096, 0, 0)], facts)) + staging <= 16


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_scratch_is_only_for_awkward_arrays(kernels, monkeypatch, dtype):
    sizes, scratch = [], kernels.scratch
    monkeypatch.setattr(kernels, "scratch", lambda size: (sizes.append(size), scratch(size))[1])
    x = kernels.upload(gaussian((40, 2048), dtype))
    cuqmv.linear(x, quantized(32, 2048, "q4_k", kernels)[0])
    assert sizes == ([x.nbytes] if dtype == FLOAT32 else [])
