"""Projections that share an input, gated units, and residuals."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._formats.format import FORMATS
from cuqmv.testing import assert_snr
from tests.support import (
    BFLOAT16,
    DTYPES,
    LAYOUTS,
    check,
    each_plan,
    gaussian,
    quantized,
    strided,
    takes_the_gemm,
)
from tests.support import gguf_files as files

REFERENCES = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x * (x > 0),
}
GLU_DB = {BFLOAT16: 50, FLOAT16: 60, FLOAT32: 90}


def make_parts(device, sizes_and_formats, k):
    made = [quantized(n, k, f, device, seed) for seed, (n, f) in enumerate(sizes_and_formats)]
    return cuqmv.fuse(*(w for w, _ in made)), [dense for _, dense in made]


@settings(max_examples=25)
@given(
    parts=st.lists(
        st.tuples(st.integers(1, 150), st.sampled_from(FORMATS)), min_size=1, max_size=5
    ),
    k=st.sampled_from([256, 1280]),
    tokens=st.sampled_from([1, 3, 8, 13, 20, 70]),
    dtype=st.sampled_from(DTYPES),
)
def test_any_mix_of_parts(device, parts, k, tokens, dtype):
    w, denses = make_parts(device, parts, k)
    x = device.upload(gaussian((tokens, k), dtype))
    biases = [gaussian(n, seed=n) if n % 2 else None for n, _ in parts]
    uploaded = tuple(None if bias is None else device.upload(bias) for bias in biases)
    results = cuqmv.linear(x, w, bias=uploaded)
    assert isinstance(results, tuple)
    for y, part, dense, bias, on_device in zip(
        results, w.parts, denses, biases, uploaded, strict=True
    ):
        assert y.flags.c_contiguous
        check(y, x, dense, 0.0 if bias is None else bias)
        # On the emulator each part alone would take another build, so only the last runs alone.
        if device.name == "emulator" and part is not w.parts[-1]:
            continue
        alone = to_numpy(cuqmv.linear(x, part, bias=on_device)).astype(float)
        np.testing.assert_allclose(to_numpy(y).astype(float), alone, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize("formats", [["q4_k", "q4_k", "q6_k"], ["q4_0"] * 9], ids=["mixed", "nine"])
@pytest.mark.parametrize("tokens", [1, 40])
def test_one_launch_and_no_copy(kernels, monkeypatch, formats, tokens):
    w, denses = make_parts(kernels, [(20 + 30 * i, f) for i, f in enumerate(formats)], 512)
    assert all(a is b for a, b in zip(cuqmv.fuse(*w.parts).parts, w.parts, strict=True))
    launches, bind = [], kernels.bind
    monkeypatch.setattr(kernels, "bind", lambda *a: (launches.append(a), bind(*a))[1])
    x = kernels.upload(gaussian((tokens, 512), BFLOAT16))
    ends = np.cumsum([0, *map(len, denses)]).tolist()
    buffer = kernels.empty((tokens, ends[-1]), BFLOAT16)
    outs = tuple(buffer[:, a:b] for a, b in itertools.pairwise(ends))
    cuqmv.linear(x, w, out=outs)
    assert len(launches) == 1
    check(buffer, x, np.vstack(denses))


def check_glu(device, y, x, denses, activation="silu", biases=(0, 0)):
    gate, up = (to_numpy(x).astype(float) @ d.T + b for d, b in zip(denses, biases, strict=True))
    assert y.dtype == x.dtype
    # A gated result has the errors of two sums, so the GEMM's is 2 dB short of a plain product's.
    allowance = 2 if x.dtype == BFLOAT16 and takes_the_gemm(device, x) else 0
    assert_snr(y, REFERENCES[activation](gate) * up, GLU_DB[x.dtype] - allowance)


@pytest.mark.parametrize("activation", REFERENCES)
@pytest.mark.parametrize("formats", [("q4_k", "q4_k"), ("q5_k", "int8")], ids=str)
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(4, BFLOAT16), (3, FLOAT32), (21, FLOAT16), (50, BFLOAT16)], ids=str
)
def test_glu(device, activation, formats, tokens, dtype):
    w, denses = make_parts(device, [(277, f) for f in formats], 256)
    x, biases = gaussian((tokens, 256), dtype), [gaussian(277, seed=seed) for seed in (1, 2)]
    y = cuqmv.glu(
        device.upload(x), w, activation=activation, bias=tuple(map(device.upload, biases))
    )
    check_glu(device, y, x, denses, activation, biases)


@pytest.mark.parametrize("tokens", [2, 11, 70])
def test_glu_with_every_plan(kernels, tokens):
    w, denses = make_parts(kernels, [(75, "int4")] * 2, 1030)
    x = kernels.upload(gaussian((tokens, 1030), FLOAT16))
    for _ in each_plan(w, x, activation="silu", is_gated=True):
        check_glu(kernels, cuqmv.glu(x, w), x, denses)


@pytest.mark.parametrize("activation", REFERENCES)
def test_gate_and_up_may_pass_the_range_of_float16(device, activation):
    scales = [np.float32([[2.0**17], [-(2.0**17)]]), np.float32([[2.0**-17], [2.0**-17]])]
    w = cuqmv.fuse(*(cuqmv.pack(np.full((2, 1), 9), s).to(device) for s in scales))
    y = cuqmv.glu(device.upload(np.float16([3])), w, activation=activation)
    np.testing.assert_array_equal(to_numpy(y), [9, 0])


@pytest.mark.parametrize("tokens", [2, 10])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("in_place", [False, True])
def test_residual(device, tokens, layout, in_place):
    w, dense = quantized(45, 296, "int4", device)
    x, bias = gaussian((2, tokens, 296), BFLOAT16), gaussian(45, seed=1)
    values = gaussian((2, tokens, 45), BFLOAT16 if in_place else FLOAT32, seed=2)
    residual = strided(values, layout, device)[0]
    out = residual if in_place else None
    y = cuqmv.linear(device.upload(x), w, bias=device.upload(bias), residual=residual, out=out)
    check(y, x, dense, values.astype(float) + bias)


@pytest.mark.parametrize("tokens", [5, 37])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_addends_of_each_type(kernels, tokens, dtype):
    w, dense = quantized(46, 296, "int4", kernels)
    x = gaussian((tokens, 296), FLOAT16)
    bias, residual = gaussian(46, dtype, seed=1), gaussian((tokens, 46), dtype, seed=2)
    addends = {"bias": kernels.upload(bias), "residual": kernels.upload(residual)}
    check(cuqmv.linear(kernels.upload(x), w, **addends), x, dense, residual.astype(float) + bias)


def test_out_may_overlap_the_residual_in_part(device):
    w, dense = quantized(45, 296, "int4", device)
    x, values = gaussian((3, 296), FLOAT16), gaussian((4, 45), FLOAT16, seed=2)
    buffer = device.upload(values.copy())
    y = cuqmv.linear(device.upload(x), w, residual=buffer[:3], out=buffer[1:])
    check(y, x, dense, values[:3])


def test_a_real_block_loads_fused(device, data):
    path = data / "checkpoints" / "gguf" / "block-Q4_K_M.gguf"
    fused, plain = cuqmv.load(path, device=device, fuse=True), cuqmv.load(path, device="cpu")
    parts = [
        f"blk.0.{name}.weight" for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
    ]
    assert set(plain) ^ set(fused) == {*parts, "blk.0.attn_qkv.weight", "blk.0.ffn_gate_up.weight"}
    denses = [cuqmv.dequantize(plain[name]) for name in parts]
    x = device.upload(gaussian((4, 256), FLOAT16))
    for y, dense in zip(cuqmv.linear(x, fused["blk.0.attn_qkv.weight"]), denses[:3], strict=True):
        check(y, x, dense)
    check_glu(device, cuqmv.glu(x, fused["blk.0.ffn_gate_up.weight"]), x, denses[3:])


def test_load_fuses_biases_and_leaves_what_does_not_fit(tmp_path):
    tensors = [files.q8_0(f"blk.0.attn_{name}.weight")[0] for name in "qkv"]
    tensors.append(("blk.0.attn_k.bias", (2,), files.F32, np.float32([1, 2]).tobytes()))
    left = [files.q8_0("blk.0.ffn_gate.weight")[0], files.q8_0("blk.0.ffn_up.weight", k=32)[0]]
    left += [files.q8_0(f"blk.1.attn_{name}.weight")[0] for name in "qk"]
    (tmp_path / "model.gguf").write_bytes(files.gguf(tensors + left))
    model = cuqmv.load(tmp_path / "model.gguf", device="cpu", fuse=True)
    assert set(model) == {"blk.0.attn_qkv.weight", "blk.0.attn_qkv.bias", *(t[0] for t in left)}
    x = np.zeros(64, FLOAT32)
    results = cuqmv.linear(x, model["blk.0.attn_qkv.weight"], bias=model["blk.0.attn_qkv.bias"])
    np.testing.assert_array_equal(results, [[0, 0], [1, 2], [0, 0]])
    cuqmv.warmup(model, FLOAT16, 1)
