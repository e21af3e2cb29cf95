"""Attention against float64."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._backends.operations.attend import Attend
from cuqmv._ops.kv_cache import memory_of
from cuqmv._plan.attention import AttentionWork, CacheLayout, plan_decode
from cuqmv._runtime.device import CPU
from cuqmv.testing import assert_snr
from tests.emulator import Emulator
from tests.support import BFLOAT16, CARDS, gaussian, strided
from tests.support.attention import Texts, check_heads, run
from tests.support.streams import strictly_captured


def near(*edges):
    return st.sampled_from([edge + step for edge in edges for step in (-3, -1, 0, 1)])


# Each kind of kernel, with the head sizes that it serves.
KINDS = {
    "64": (BFLOAT16, [2, 40, 64]),
    "128": (FLOAT32, [66, 80, 128]),
    "256": (FLOAT16, [130, 192, 256]),
    "512": (BFLOAT16, [258, 512]),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data())
def test_texts_round_every_edge(device, kind, data):
    """Sequences grow, rest and go back. The edges are those of a tile, a stage, a round of teams,
    a block of queries, a split and a page."""
    draw, (dtype, sizes) = data.draw, KINDS[kind]
    size, first = draw(st.sampled_from(sizes)), draw(near(4, 16, 32, 64, 96, 128, 192, 256))
    is_slow = device.name == "emulator" and first * size > 6000
    texts = Texts(
        device,
        context=first + 60,
        sequences=(sequences := draw(st.integers(1, 2 if is_slow else 3))),
        kv_heads=1 if is_slow else draw(st.integers(1, 2)),
        group=1 if is_slow else draw(st.sampled_from([1, 3, 4, 7])),
        size=size,
        window=draw(st.none() | near(4, 16, 64)),
        dtype=dtype,
        rotated=draw(st.sampled_from([size, size // 8 * 2, 0])),
        normed=draw(st.booleans()),
        sinks=draw(st.booleans()),
        scale=draw(st.sampled_from([None, 0.03])),
    )
    lengths = [0] * sequences
    for tokens in first, *draw(st.lists(st.integers(1, 5) | near(16), min_size=1, max_size=3)):
        backs = draw(st.tuples(*[st.sampled_from([0, 0, 1, 16, None])] * sequences))
        pairs = list(zip(lengths, backs, strict=True))
        starts = [-1 if back is None else max(length - back, 0) for length, back in pairs]
        texts.check(starts, tokens)
        lengths = [n if s < 0 else s + tokens for n, s in zip(lengths, starts, strict=True)]


@pytest.mark.parametrize("window", [None, 500, 20])
def test_a_tokens_bits_do_not_depend_on_its_step(device, window):
    """The steps cross the edge at which the context gets one more split."""
    group = 1 if device.name == "emulator" else 7
    texts = Texts(device, 800, group=group, window=window, dtype=BFLOAT16)
    texts.check([0], 765)
    inputs = texts.inputs(1, 6)
    results = [
        np.hstack([texts.attend(*(a[:, i:j] for a in inputs), [765 + i]) for i, j in steps])
        for steps in ([(i, i + 1) for i in range(6)], [(0, 4), (4, 6)])
    ]
    assert results[0].tobytes() == results[1].tobytes()
    check_heads(results[0], texts.expected(*inputs, [765]), device)


def test_a_window_goes_round_its_ring(device):
    texts = Texts(device, 2000, sequences=2, window=40, dtype=BFLOAT16)
    whole = cuqmv.KvCache(2, 2000, 1, 64, device=device)
    assert texts.cache.nbytes < 0.27 * whole.nbytes
    for starts, tokens in ([0, -1], 1023), ([1023, 0], 2), ([1009, 2], 30), ([0, 32], 3):
        texts.check(starts, tokens)


def test_going_back_past_a_ring_is_never_silent(device):
    texts = Texts(device, 2000, window=40, dtype=BFLOAT16)
    texts.check([0], 600)
    for tokens in 1, 20, 1:
        inputs = texts.inputs(1, tokens)
        if device is CPU:
            with pytest.raises(ValueError, match=r"starts holds 100.*before position 88"):
                texts.attend(*inputs, [100])
        else:
            assert np.isnan(texts.attend(*inputs, [100])).all()
    texts.check_in_chunks([50, 1])


@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("start", [-2, 39, 2**40])
def test_a_bad_start_spoils_nothing_else(device, start, tokens):
    texts = Texts(device, 40, sequences=2, dtype=BFLOAT16)
    texts.check([0, 0], 9)
    inputs = texts.inputs(2, tokens)
    if device is CPU:
        with pytest.raises(ValueError, match=f"starts holds {start}, for {tokens} tokens"):
            texts.attend(*inputs, [3, start])
    else:
        y = texts.attend(*inputs, [3, start])
        check_heads(y[0], texts.expected(*inputs, [3, -1])[0], device)
        assert np.isnan(y[1]).all()
    texts.check([9 if device is CPU else 5, 9], 1)


@pytest.mark.parametrize("tokens", [2, 20])
def test_stale_nans_stay_unseen(device, tokens):
    texts = Texts(device, 64, dtype=BFLOAT16)
    texts.attend(*(np.full_like(a, np.nan) for a in texts.inputs(1, 64)), [0])
    texts.check_in_chunks([tokens, tokens])


def test_keys_may_come_rotated_or_not(device):
    """The cache's order of columns must not depend on the options of a call."""
    texts = Texts(device, 32, rotated=16, dtype=BFLOAT16)
    texts.check([0], 20)
    texts.cos_sin = None
    texts.check([20], 1)


@pytest.mark.parametrize("layout", ["fortran", "spread"])
@pytest.mark.parametrize("tokens", [3, 18])
def test_any_strides(device, layout, tokens):
    texts = Texts(
        device, 40, sequences=2, kv_heads=2, group=2, dtype=BFLOAT16, normed=True, sinks=True
    )
    inputs = texts.inputs(2, tokens)

    def awkward(array):
        return strided(array, layout, device)[0]

    starts = device.upload(np.int32([0, 9, 0]))[::2]
    out = awkward(np.full(inputs[0].shape, np.nan, BFLOAT16))
    cuqmv.attention(*map(awkward, inputs), texts.cache, starts, **texts.options(awkward), out=out)
    right = texts.expected(*inputs, [0, 0])
    check_heads(to_numpy(out), right, device)
    q, k, v = map(device.upload, inputs)
    assert cuqmv.attention(q, k, v, texts.cache, starts, **texts.options(awkward), out=q) is q
    check_heads(to_numpy(q), right, device)


@pytest.mark.parametrize("tokens", [3, 21])
def test_what_only_the_record_takes(device, tokens):
    """Seats with padding, interleaved RoPE from frequencies, a gate, and reading only."""
    texts, upload = (
        Texts(device, 300, sequences=3, group=2, dtype=BFLOAT16, rotated=32),
        device.upload,
    )
    memory, order = memory_of(texts.cache), np.r_[np.arange(32).reshape(2, 16).T.ravel(), 32:64]
    frequencies = np.uint64(100.0 ** (-np.arange(16) / 16) / math.tau * 2.0**64)
    for start, count in (0, 260), (260, tokens):
        q, k, v = texts.inputs(1, count)
        gate, y = gaussian(q.shape, BFLOAT16), upload(np.full(q.shape, np.nan, BFLOAT16))
        right = texts.expected(q[:, 2:], k[:, 2:], v[:, 2:], [max(start - 2, 0)])
        right = np.pad(right, [(0, 0), (2, 0), (0, 0), (0, 0)])
        op = Attend(
            cache=memory.layout,
            state=memory.arrays,
            q=upload(q[..., order]),
            k=upload(k[..., order]),
            v=upload(v),
            starts=upload(np.int32([max(start - 2, 0)])),
            seats=upload(np.int32([[2, 2]])),
            scale=0.125,
            frequencies=upload(frequencies),
            interleaved=True,
            results=(y,),
        )
        run(device, op)
        check_heads(to_numpy(y), right, device)
    run(device, replace(op, k=None, v=None, gate=upload(gate)))
    check_heads(to_numpy(y), right / (1 + np.exp(-np.float64(gate))), device)


def record(texts, q, k, v, starts, **fields):
    memory, upload = memory_of(texts.cache), texts.device.upload
    k, v = (same := upload(k), same) if v is k else (upload(k), upload(v))
    fields = {"cache": memory.layout, "state": memory.arrays, "scale": 0.125} | fields
    y = upload(np.full(q.shape, np.nan, q.dtype))
    op = Attend(q=upload(q), k=k, v=v, starts=upload(np.int32(starts)), results=(y,), **fields)
    run(texts.device, op)
    return to_numpy(y)


def test_values_that_are_the_keys_under_a_norm(device):
    texts = Texts(device, 30, group=2, dtype=BFLOAT16, rotated=0)
    for start, tokens in (0, 20), (20, 2):
        q, k, _ = texts.inputs(1, tokens)
        v = np.float64(k) / np.sqrt(np.mean(np.float64(k) ** 2, -1, keepdims=True) + 0.5)
        y = record(texts, q, k, k, [start], v_eps=0.5)
        check_heads(y, texts.expected(q, k, v, [start]), device)


def test_a_tokens_bits_do_not_depend_on_its_batch(device):
    sequences = 2 * getattr(device, "facts", CARDS[90]._replace(processors=1)).processors
    length = 1600 if device.name == "emulator" else 3000
    texts = Texts(device, length + 1, sequences=sequences, dtype=BFLOAT16, rotated=0)
    texts.skip(length)
    inputs, ys = texts.inputs(1, 1), []
    for rows, is_skewed in (1, False), (3, False), (sequences, False), (sequences, True):
        seats = device.upload(np.int32([(slot, 0) for slot in reversed(range(rows))]))
        batch, starts = (a.repeat(rows, 0) for a in inputs), [-1] * (rows - 1) + [length]
        options = {"seats": seats, "planned_sequences": sequences, "is_skewed": is_skewed}
        ys.append(record(texts, *batch, starts, **options)[-1])
    assert len({y.tobytes() for y in ys}) == 1
    check_heads(ys[0], texts.expected(*inputs, [length])[0], device)


def test_a_skewed_batch_spreads_each_context_over_more_blocks():
    work = AttentionWork(CacheLayout(32768, 8, 128, 32768), 16, 1, 4, BFLOAT16, BFLOAT16, False, 16)
    even, skewed = (plan_decode(work._replace(is_skewed=s), CARDS[90]).shares for s in (0, 1))
    assert (even.unit_blocks, skewed) == (1, even._replace(unit_blocks=16))


def test_pages_behind_a_window_may_be_gone(device):
    texts = Texts(device, 600, dtype=BFLOAT16, rotated=0)
    texts.window, memory = 20, memory_of(texts.cache)
    layout = memory.layout._replace(window=20, has_ring=False)
    for start, tokens in (0, 275), (275, 30), (305, 2):
        inputs = texts.inputs(1, tokens)
        y = record(texts, *inputs, [start], cache=layout)
        check_heads(y, texts.expected(*inputs, [start]), device)
        memory.arrays.offsets[:, 0] = 1 << 45


@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_a_context_that_goes_round_all_splits(gpu, size):
    dtype = KINDS[str(size)][0]
    Texts(gpu, 3400, kv_heads=2, size=size, dtype=dtype).check_in_chunks([1024, 2300, 1, 4, 16])
    (texts := Texts(gpu, 60000, group=5, size=size, dtype=dtype, rotated=0)).skip(59000)
    texts.check([59000], 1), texts.check([59001], 4)


@pytest.mark.parametrize("window", [None, 2100])
def test_splits_that_meet_twice_and_share_blocks(kernels, monkeypatch, window):
    """More than 16 splits meet on two levels. With four tokens, a block takes several."""
    monkeypatch.setattr(kernels, "facts", kernels.facts._replace(processors=19))
    texts = Texts(kernels, 2300, group=9, size=258, window=window, dtype=BFLOAT16, rotated=0)
    texts.skip(2250)
    inputs = texts.inputs(1, 4)
    y = texts.attend(*inputs, [2250])
    check_heads(y, texts.expected(*inputs, [2250]), kernels)
    assert texts.attend(*(a[:, :1] for a in inputs), [2250]).tobytes() == y[:, :1].tobytes()


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_the_accuracy_that_the_docs_give(gpu, dtype):
    texts = Texts(gpu, 600, kv_heads=2, group=4, size=64 if dtype == BFLOAT16 else 128, dtype=dtype)
    for start, tokens in (0, 500), (500, 4):
        inputs = texts.inputs(1, tokens)
        assert_snr(texts.attend(*inputs, [start]), texts.expected(*inputs, [start]), 50)


def test_many_sequences(gpu):
    texts = Texts(gpu, 300, sequences=70, kv_heads=4, group=2, dtype=BFLOAT16)
    texts.check([0] * 70, 270)
    texts.check([-1 if b % 9 == 0 else 270 - 3 * b for b in range(70)], 2)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_graph_after_kernels_that_write_every_input(gpu, tokens):
    """Each call reads the start and the keys that the kernels just before it wrote."""
    texts, steps = Texts(gpu, 700, group=4, dtype=BFLOAT16), 30
    inputs = texts.inputs(1, steps * tokens)
    q, k, v = map(gpu.upload, inputs)
    starts, options = gpu.upload(np.int32([-tokens])), texts.options(gpu.upload)
    (_, ys) = starts + 1, []  # This compiles the addition.
    with strictly_captured(gpu):
        for rows in (slice(i * tokens, (i + 1) * tokens) for i in range(steps)):
            starts += tokens
            ys.append(
                cuqmv.attention(q[:, rows], k[:, rows], v[:, rows], texts.cache, starts, **options)
            )
    check_heads(np.hstack(list(map(to_numpy, ys))), texts.expected(*inputs, [0]), gpu)


@pytest.mark.parametrize(("card", "size"), [(80, 128), (86, 512), (120, 256)])
def test_other_cards(card, size):
    emulator = Emulator()
    emulator.facts = CARDS[card]._replace(processors=2)
    Texts(emulator, 560, size=size).check_in_chunks([530 * 128 // size, 2, 16])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (")) >= window)", ")) > window)"),
        ("a.appends()) append_to_cache()", "false) append_to_cache()"),
        ("const int left = kMasked ?", "const int left = false ?"),
        ("math::min(end - key, kKeys)", "kKeys"),
        ("return exp2f(sink[0]", "return 0 * exp2f(sink[0]"),
    ],
)
def test_a_planted_fault_is_noticed(old, new):
    texts = Texts(Emulator(lambda text: text.replace(old, new)), 30, group=2, window=4, sinks=True)
    texts.attend(*(np.full_like(a, np.nan) for a in texts.inputs(1, 30)), [0])
    with pytest.raises(AssertionError, match=r"0\.012"), np.errstate(invalid="ignore"):
        texts.check_in_chunks([2, 3, 1, 17])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache": None}, TypeError, "cache is a NoneType"),
        ({"q": np.ones((1, 2, 3, 8), FLOAT32)}, ValueError, "heads a multiple of 2"),
        ({"q": np.ones((3, 2, 4, 8), FLOAT32)}, ValueError, "with B at most 2"),
        ({"q": np.ones((2, 4, 8), FLOAT32)}, ValueError, r"q has shape \(2, 4, 8\)"),
        ({"k": np.ones((1, 2, 2, 8), FLOAT16)}, TypeError, "k is float16; it must have q's"),
        ({"k": None}, TypeError, "k is a NoneType"),
        ({"v": np.ones((1, 1, 2, 8), FLOAT32)}, ValueError, r"v has shape \(1, 1, 2, 8\)"),
        ({"starts": [0]}, TypeError, "starts is a list"),
        ({"starts": np.zeros(1)}, TypeError, "starts is float64"),
        ({"starts": np.zeros(2, int)}, ValueError, r"starts has shape \(2,\)"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"sinks": np.ones(2, FLOAT32)}, ValueError, r"sinks has shape \(2,\); it must be \(4,\)"),
        ({"cos_sin": np.ones((9, 4, 2), FLOAT32)}, ValueError, "at least 10 positions"),
        ({"cos_sin": np.ones((10, 5, 2), FLOAT32)}, ValueError, "R from 2 to 8"),
        ({"norms": cuqmv.RmsNorm(np.ones(8))}, TypeError, "norms is a RmsNorm"),
        ({"norms": (None, cuqmv.RmsNorm(np.ones(9)))}, ValueError, "the gain of K's norm has"),
        ({"out": np.ones((1, 2, 32), FLOAT32)}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments(changes, error, message):
    k, cache = np.ones((1, 2, 2, 8), FLOAT32), cuqmv.KvCache(2, 10, 2, 8, device="cpu")
    arguments = {"q": k.repeat(2, 2), "k": k, "v": k, "cache": cache, "starts": np.zeros(1, int)}
    with pytest.raises(error, match=message):
        cuqmv.attention(**arguments | changes)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: cuqmv.KvCache(0, 8, 1, 8), ValueError, "sequences is 0"),
        (lambda: cuqmv.KvCache(1, 8.0, 1, 8), TypeError, r"context is 8\.0"),
        (lambda: cuqmv.KvCache(1, 2**31, 1, 8), ValueError, r"at most 2\*\*30"),
        (lambda: cuqmv.KvCache(1, 8, 1, 7), ValueError, "head_size is 7; it must be even"),
        (lambda: cuqmv.KvCache(1, 8, 1, 514), ValueError, "at most 512"),
        (lambda: cuqmv.KvCache(1, 8, 1, 8, window=0), ValueError, "window is 0"),
        (lambda: cuqmv.KvCache(10**9, 10**9, 1, 8), MemoryError, r"the limit is 2\*\*40"),
        (lambda: copy.deepcopy(cuqmv.KvCache(1, 8, 1, 8)), TypeError, "cannot be pickled"),
    ],
)
def test_bad_caches(make, error, message):
    with pytest.raises(error, match=message):
        make()
