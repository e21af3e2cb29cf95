"""The planner, and every plan that it could choose, forced on ragged shapes."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._backends.gpu import program
from cuqmv._formats.fields import Floats
from cuqmv._formats.format import FLOAT_FORMATS, GGML_FORMATS, Format
from cuqmv._plan import batching, choice
from cuqmv._plan.work import Store, Work, XSource
from tests.support import (
    BFLOAT16,
    CARDS,
    CLUSTERS,
    DTYPES,
    check,
    each_plan,
    gaussian,
    multiply,
    pack_arguments,
    packed,
    quantized,
    steps_of,
)
from tests.support.formats import legal_formats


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


def test_the_most_blocks_that_split_k(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(processors=132, clusters=CLUSTERS))
    w, dense = quantized(150, 2100, "int4", kernels)
    x = gaussian((17, 2100), BFLOAT16)
    sizes = set()
    for plan in each_plan(w, x, lambda plan: plan.block_splits > 3 and plan.consumers < 16):
        check(multiply(x, w), x, dense)
        sizes.add(plan.block_splits)
    assert sizes == {4, 5, 6, 7, 8}


@pytest.mark.parametrize("wgmma", [True, False])
def test_a_last_wave_cut_into_slices(kernels, monkeypatch, wgmma):
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(processors=4, wgmma=wgmma))
    w, dense = quantized(1050, 300, "int4", kernels)
    x = gaussian((18, 300), BFLOAT16)
    is_even = set()
    for plan in each_plan(w, x, lambda plan: plan.output_tiles.slices > 1):
        check(multiply(x, w), x, dense)
        is_even.add(plan.block_strips % plan.output_tiles.slice_strips == 0)
    has_three_warpgroups = wgmma and kernels.facts.capability == 90
    assert is_even == ({True, False} if has_three_warpgroups else {True})


@pytest.mark.parametrize("tokens", [18, 50])
def test_stream_k(kernels, monkeypatch, tokens):
    if not (kernels.facts.wgmma and kernels.facts.capability == 90):
        pytest.skip("only the wgmma kernels have stream-K")
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(processors=4))
    w, dense = quantized(1050, 1200, "int4", kernels)
    x, residual = gaussian((tokens, 1200), BFLOAT16), gaussian((tokens, 1050), BFLOAT16)
    runs = set()
    for plan in each_plan(w, x, lambda plan: plan.streams):
        y = cuqmv.linear(kernels.upload(x), w, residual=kernels.upload(residual))
        check(y, x, dense, residual)
        runs.add(plan.run)
    assert runs == {7, 8, 12}  # An output tile has 5 k tiles, so these hold whole ones too.


def test_more_token_tiles_than_a_band(kernels):
    w, dense = quantized(270, 40, "int4", kernels)
    x = gaussian((1450, 40), FLOAT16)
    check(multiply(x, w), x, dense)


def assert_fits(chosen, facts):
    launch = chosen.launch
    assert launch.shared_bytes <= facts.shared_bytes
    assert launch.kernel in choice.kernels([plan.work for plan in chosen.plans], facts)
    assert facts.capability >= 90 or (launch.cluster, launch.pdl) == (1, False)
    assert 0 < launch.blocks < 2**31


# With a slice of an H100, one that refuses clusters, and one without PDL.
H100 = CARDS[90]
FACTS = [*CARDS.values(), H100._replace(processors=16, clusters=(8, 4, 4, 2, 2, 2, 2))]
FACTS += [H100._replace(clusters=(0,) * 7), H100._replace(pdl=False)]


@settings(max_examples=1000)
@given(
    format=legal_formats() | st.sampled_from(list(FLOAT_FORMATS.values())),
    other=legal_formats(),
    dtype=st.sampled_from(DTYPES),
    tokens=st.integers(1, 20) | st.integers(1, 70000),
    strips=st.integers(1, 600) | st.integers(1, 20000),
    k=st.integers(1, 70000),
    facts=st.sampled_from(FACTS),
)
def test_there_is_always_a_plan_that_fits_the_card(format, other, dtype, tokens, strips, k, facts):
    work = Work(format, dtype, tokens, strips, k)
    routed = work._replace(store=Store.GATED, strips=2 * strips, experts=64)
    sizes = batching.batch_sizes([routed], facts)
    for each in (
        work,
        work._replace(store=Store.GATED, strips=2 * strips),
        *(routed._replace(batch_tokens=size) for size in {0, *sizes[1:2], sizes[k % len(sizes)]}),
        *choice.with_x_source((work,), True, False, facts),
        *choice.with_x_source((work,), strips % 2, True, facts),
    ):
        assert_fits(choice.choose((each,), facts), facts)
    for works in (work,), choice.with_x_source((work,), strips % 2, True, facts):
        bounded = choice.choose(works, facts)
        assert_fits(choice.with_tokens(bounded, 1 + k % tokens, facts), facts)
    # Segments that cannot share a launch get one each.
    if together := choice.choose((work, work._replace(format=other, strips=k // 64 + 1)), facts):
        assert_fits(together, facts)


@pytest.mark.parametrize("facts", FACTS, ids=lambda facts: f"sm_{facts.capability}")
def test_the_largest_tiles_have_a_plan_at_every_m(facts):
    floats = Floats(FLOAT32)
    format = Format("int8", 8, 16, floats, floats, floats)
    for tokens, strips, k in itertools.product(range(1, 34), (1, 64, 5000), (256, 8192)):
        work = Work(format, FLOAT16, tokens, 2 * strips, k, XSource.PREPARED, store=Store.GATED)
        for each in work, Work(format, FLOAT16, tokens, strips, k):
            assert_fits(choice.choose((each,), facts), facts)


@pytest.mark.parametrize("facts", FACTS, ids=lambda facts: f"sm_{facts.capability}")
@pytest.mark.parametrize("store", [Store.BARE, Store.GATED])
def test_the_largest_experts_have_a_plan_for_every_batch(facts, store):
    floats = Floats(FLOAT32)
    formats = [Format("int8", 8, 16, floats, floats, floats), *FLOAT_FORMATS.values()]
    for format, dtype in itertools.product(formats, DTYPES):
        work = Work(format, dtype, 4096, 64, 1024, store=store, experts=8)
        for size in batching.batch_sizes([work], facts):
            assert_fits(choice.choose((work._replace(batch_tokens=size),), facts), facts)


@pytest.mark.parametrize("tokens", [9, 16])
def test_the_largest_tiles_run(kernels, tokens):
    large, dense = packed(kernels, **pack_arguments(40, 8192, 8, 16, "catch-all"))
    small, small_dense = quantized(20, 8192, "q4_0", kernels)
    x = gaussian((tokens, 8192), FLOAT16)
    check(multiply(x, large), x, dense)
    for y, d in zip(
        cuqmv.linear(kernels.upload(x), cuqmv.fuse(large, small)), (dense, small_dense), strict=True
    ):
        check(y, x, d)


def test_a_format_and_dtype_need_at_most_18_kernels():
    staging = 2
    for format, dtype, facts in itertools.product(GGML_FORMATS.values(), DTYPES, CARDS.values()):
        assert len(choice.kernels([Work(format, dtype, 4096, 0, 0)], facts)) + staging <= 18


def test_the_choice_follows_the_memorys_speed():
    works = [Work(GGML_FORMATS["q4_k"], FLOAT16, m, n, 4096) for m in (1, 12) for n in (256, 1792)]
    fast, slow = (CARDS[89]._replace(peak_bytes_per_ns=peak) for peak in (3352, 1008))
    costs = [[choice.choose((work,), facts).cost for work in works] for facts in (fast, slow)]
    assert all(b > a for a, b in zip(*costs, strict=True))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_scratch_is_only_for_awkward_arrays_and_partial_sums(kernels, dtype):
    x = gaussian((40, 2048), dtype)
    steps = steps_of(quantized(32, 2048, "q4_k", kernels)[0], x)
    partial = sum(plan.partial_bytes for step in steps.steps for plan in step.plans)
    assert steps.scratch_bytes == (x.nbytes if dtype == FLOAT32 else 0) + partial
    assert not (partial and kernels.facts.is_hopper_or_later)


def test_plans_are_printed_once_on_request(kernels, monkeypatch, capsys):
    monkeypatch.setattr(program, "_printed", set())
    x = kernels.upload(gaussian((3, 256), FLOAT16))
    cuqmv.linear(x, quantized(32, 256, "q4_k", kernels)[0])
    assert not capsys.readouterr().err
    monkeypatch.setenv("CUQMV_PRINT_PLANS", "1")
    for _ in range(2):
        cuqmv.linear(x, quantized(32, 256, "q4_k", kernels)[0])
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(r"cuqmv: q4_k, float16 x, M = 3, .*MatvecPlan\(.*consumers=\d+", line)
