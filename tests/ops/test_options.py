"""norm, activation, out_dtype and invariant_up_to, alone and together."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv.testing import assert_snr, snr_db
from tests.ops.test_fused import REFERENCES
from tests.support import (
    BFLOAT16,
    DTYPES,
    LAYOUTS,
    PROMISED_DB,
    each_plan,
    gaussian,
    quantized,
    steps_of,
    strided,
)
from tests.support.checkpoint_files import gptq, write

ROUNDING = {BFLOAT16: 2.0**-8, FLOAT16: 2.0**-11, FLOAT32: 2.0**-15}


def normed(x, gain, eps=1e-5):
    x = x.astype(float)
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * gain.astype(float)


def gains(k, dtype=FLOAT32):
    return np.geomspace(0.02, 10, k)[np.random.default_rng(0).permutation(k)].astype(dtype)


def weight(n, k, format, device, folder, seed=1):
    if format != "act-order":
        return quantized(n, k, format, device, seed)
    tensors, config, dense = gptq(n=-(-n // 8) * 8, k=k, desc_act=True, seed=seed)
    return cuqmv.load(write(folder, tensors, config), device=device)["a.weight"][:n], dense[:n]


@settings(max_examples=30)
@given(
    formats=st.lists(
        st.sampled_from(["int4", "float16", "bfloat16", "act-order"]), min_size=1, max_size=2
    ),
    shape=st.tuples(st.sampled_from([1, 2, 4, 7, 12, 19]), st.integers(1, 70), st.integers(2, 700)),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 3),
    norms=st.booleans(),
    activation=st.sampled_from([None, *REFERENCES]),
    spare_rows=st.sampled_from([None, 0, 3, 100]),
    layout=st.sampled_from(LAYOUTS),
)
def test_any_options_together(
    device, tmp_path, formats, shape, dtypes, norms, activation, spare_rows, layout
):
    (tokens, n, k), (dtype, other, out_dtype) = shape, dtypes
    parts = [weight(n, k, format, device, tmp_path, seed) for seed, format in enumerate(formats)]
    x, gain = gaussian((tokens, k), dtype), gains(k, other)
    bias, residual = gaussian(n, other, 1), gaussian((tokens, n), other, 2)
    options = {"activation": activation, "out_dtype": out_dtype}
    options["invariant_up_to"] = None if spare_rows is None else tokens + spare_rows
    options["norm"] = cuqmv.RmsNorm(strided(gain, layout, device)[0]) if norms else None
    given = strided(x, layout, device)[0]
    if len(parts) == 1:
        addends = {"bias": device.upload(bias), "residual": device.upload(residual)}
        results = [cuqmv.linear(given, parts[0][0], **addends, **options)]
    else:
        w, residual = cuqmv.fuse(*(w for w, _ in parts)), 0 * residual
        results = cuqmv.linear(given, w, bias=(device.upload(bias),) * 2, **options)

    exact = normed(x, gain) if norms else x.astype(float)
    for y, (_, dense) in zip(results, parts, strict=True):
        sums = exact @ dense.T + bias.astype(float)
        expected = REFERENCES.get(activation, lambda s: s)(sums) + residual.astype(float)
        # x and the weights may each be rounded, and no activation is steeper than 1.2.
        spread = np.sqrt(exact**2 @ (np.abs(dense) + np.abs(dense).max() / 64).T ** 2)
        bound = 4 * ROUNDING[dtype] * spread + ROUNDING[out_dtype] * (np.abs(expected) + 1e-2)
        assert y.dtype == out_dtype
        assert (np.abs(to_numpy(y).astype(float) - expected) <= bound).all()


RANGES = [(FLOAT16, 40000), (FLOAT16, 0.001), (BFLOAT16, 1e12), (BFLOAT16, 1e37), (FLOAT32, 1e30)]
RANGES.append((BFLOAT16, 1e-30))


@pytest.mark.parametrize(("dtype", "size"), RANGES, ids=str)
@pytest.mark.parametrize("tokens", [4, 20])
def test_the_norm_keeps_the_range(device, dtype, size, tokens):
    """The last row is ordinary, and must not be judged by the others."""
    (w, dense), eps = quantized(520, 512, "q4_k", device), 0 if size < 1e-10 else 1e-5
    x = np.random.default_rng(0).uniform(-1.5, 1.5, (tokens, 512)) * size
    x[-1] /= size
    x, gain = x.astype(dtype), gains(512)
    y = to_numpy(
        cuqmv.linear(device.upload(x), w, norm=cuqmv.RmsNorm(device.upload(gain), eps=eps))
    )
    expected = normed(x, gain, eps) @ dense.T
    assert_snr(y, expected, PROMISED_DB[dtype])
    assert min(map(snr_db, y, expected)) > PROMISED_DB[dtype] - 2


@pytest.mark.parametrize(("format", "tokens"), [("int4", 1), ("int4", 16), ("act-order", 3)])
def test_every_plan_with_a_norm(kernels, tmp_path, format, tokens):
    (gate, gate_dense), (up, up_dense) = (
        weight(70, 9000 // tokens, format, kernels, tmp_path) for _ in "ab"
    )
    w, k = cuqmv.fuse(gate, up), gate.shape[1]
    x, gain, splits = gaussian((tokens, k), FLOAT16), gains(k, FLOAT16), set()
    call = {"gain": gain, "activation": "relu", "is_gated": True}
    expected = np.maximum(normed(x, gain) @ gate_dense.T, 0) * (normed(x, gain) @ up_dense.T)
    for plan in each_plan(w, x, **call):
        assert ("XNormed" in plan.launch.kernel.name) == (tokens < 16)
        norm = cuqmv.RmsNorm(kernels.upload(gain))
        y = cuqmv.glu(kernels.upload(x), w, activation="relu", norm=norm, out_dtype=FLOAT32)
        assert_snr(y, expected, 62)
        splits.add(plan.block_splits)
    assert splits == ({1, 2} if kernels.facts.is_hopper_or_later else {1})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_norm_of_two_tokens_is_no_launch_of_its_own(kernels, dtype):
    w = cuqmv.fuse(*(quantized(32, 1024, format, kernels)[0] for format in ("q4_k", "q6_k")))
    for tokens in 1, 2, 3, 17:
        steps = steps_of(w, gaussian((tokens, 1024), dtype), gain=gains(1024)).steps
        adding = sum(getattr(plan, "leaves_sums", False) for step in steps for plan in step.plans)
        assert len(steps) == 1 + (tokens > 2) + adding


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_a_norm_at_every_m(kernels, dtype):
    (w, dense), gain = quantized(40, 256, "q4_k", kernels), gains(256)
    for tokens in range(1, 18):
        x = gaussian((tokens, 256), dtype)
        y = cuqmv.linear(kernels.upload(x), w, norm=cuqmv.RmsNorm(kernels.upload(gain)))
        assert min(map(snr_db, to_numpy(y), normed(x, gain) @ dense.T)) > 60


def test_rows_of_zeros_and_of_nans_leave_the_others(device):
    (w, dense), gain = quantized(300, 256, "q4_k", device), gains(256, float)
    x = gaussian((4, 256), BFLOAT16)
    x[1], x[2, 7] = 0, np.nan
    y = to_numpy(cuqmv.linear(device.upload(x), w, norm=cuqmv.RmsNorm(device.upload(gain))))
    assert (not y[1].any(), np.isnan(y[2].astype(FLOAT32)).all()) == (True, True)
    assert_snr(y[::3], normed(x[::3], gain) @ dense.T)


def test_a_repeated_call_takes_the_new_gain_and_eps(device):
    (w, dense), x = quantized(300, 256, "q4_k", device), gaussian((2, 256), FLOAT16)
    for seed, eps in enumerate([1, 1, 0.1]):
        gain = gaussian(256, seed=seed)
        y = cuqmv.linear(device.upload(x), w, norm=cuqmv.RmsNorm(device.upload(gain), eps=eps))
        assert_snr(y, normed(x, gain, eps) @ dense.T, 60)


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_float32_residual_stream(device, tokens):
    w = cuqmv.pack(np.full((24, 256), 9), np.full((24, 2), 512)).to(device)
    x, stream = (
        device.upload(np.ones((tokens, 256), FLOAT16)),
        device.upload(np.ones((tokens, 24), FLOAT32)),
    )
    for _ in range(2):
        assert cuqmv.linear(x, w, residual=stream, out=stream) is stream
    assert (to_numpy(stream) == 2 * 256 * 512 + 1).all()


def check_invariance(device, w, dtype, bound, counts, call=cuqmv.linear, **options):
    """float32 results show the last bits of the sums."""
    k = getattr(w, "parts", [w])[0].shape[1]
    x = device.upload(gaussian((max(counts), k), dtype))

    def run(rows):
        y = call(rows, w, invariant_up_to=bound, out_dtype=FLOAT32, **options)
        return np.hstack([to_numpy(part) for part in y]) if isinstance(y, tuple) else to_numpy(y)

    whole = run(x)
    assert np.isfinite(whole).all()
    for count in counts:
        np.testing.assert_array_equal(run(x[-count:]), whole[-count:])


@pytest.mark.parametrize(
    ("format", "dtype", "bound"),
    [
        ("q4_k", BFLOAT16, 3),
        ("int4", FLOAT32, 4),
        ("act-order", FLOAT16, 13),
        ("q4_0", BFLOAT16, 40),  # Up to 32 rows alone would take the bare loop.
        ("q6_k", BFLOAT16, 10**12),
    ],
    ids=str,
)
def test_a_rows_bits_are_its_own(device, tmp_path, format, dtype, bound):
    w, norm = (
        weight(40, 1024, format, device, tmp_path)[0],
        cuqmv.RmsNorm(device.upload(gains(1024))),
    )
    counts = [count for count in (1, 2, 3, 4, 9, 13, 40) if count <= bound]
    check_invariance(device, w, dtype, bound, counts)
    check_invariance(device, cuqmv.fuse(w, w), dtype, bound, counts, cuqmv.glu, norm=norm)


@pytest.mark.parametrize("bound", [2, 4, 8, 16, 24, 100, 700])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_invariance_on_real_tensor_cores(gpu, dtype, bound):
    parts = [quantized(n, 4096, f, gpu)[0] for n, f in [(1024, "q4_k"), (256, "q6_k")]]
    counts = [m for m in (1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 33, 100, 300, 700) if m <= bound]
    check_invariance(gpu, cuqmv.fuse(*parts), dtype, bound, counts)


@pytest.mark.parametrize(
    ("format", "dtype", "bound"),
    [
        ("q4_k", FLOAT16, 4),
        ("q6_k", BFLOAT16, 4),
        ("q4_0", BFLOAT16, 4),
        ("q2_k", BFLOAT16, 2),
        ("iq4_xs", FLOAT32, 2),
    ],
    ids=str,
)
def test_the_folds_change_no_bit(kernels, format, dtype, bound):
    """These have 8 or 16 groups in a tile, with a shift and without."""
    w, dense = quantized(40, 1280, format, kernels)
    x, options = gaussian((bound, 1280), dtype), {"invariant_up_to": bound}
    counts = [count for count in (1, 2, 4) if count <= bound]
    names = [steps_of(w, x[:count], **options).steps[-1].launch.kernel.name for count in counts]
    assert len({re.search(r"(\d), true>, \w+>, X", name)[1] for name in names}) == len(counts)
    given, options = kernels.upload(x), options | {"out_dtype": FLOAT32}
    ys = [to_numpy(cuqmv.linear(given[-count:], w, **options)) for count in counts]
    assert len({y[-1].tobytes() for y in ys}) == 1
    assert_snr(ys[-1], np.float64(x) @ dense.T, 80)


@pytest.mark.parametrize("bound", [1, 3, 8, 16])
def test_a_bound_takes_the_plan_of_that_many_tokens(kernels, bound):
    w, x = quantized(300, 1024, "q4_k", kernels)[0], gaussian((bound, 1024), BFLOAT16)
    (ordinary,), (bounded,) = steps_of(w, x).steps, steps_of(w, x[:1], invariant_up_to=bound).steps
    (full,), (fewer,) = ordinary.plans, bounded.plans
    assert (fewer.blocks, fewer.consumers) == (full.blocks, full.consumers)
