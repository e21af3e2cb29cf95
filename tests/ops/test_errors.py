"""Bad arguments and missing hardware get messages that name the value and the rule."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import cuqmv
from cuqmv import (
    dequantize,
    from_executorch,
    fuse,
    gather_linear,
    glu,
    linear,
    pack,
    quantize,
    take,
    warmup,
)
from tests.emulator import Emulator
from tests.support import gaussian

DENSE = gaussian((4, 64))
W = quantize(DENSE, "int4")
X = gaussian((2, 64), np.float16)
Y = np.empty((2, 4), np.float16)
CODES, SCALES = np.zeros((4, 64), np.uint8), np.ones((4, 2), np.float16)
QL, BYTES, STEPS = CODES[:, :32], CODES[:, :2], SCALES[:, :1]

WRONG_TYPES = {
    "x is a list": lambda: linear([1.0] * 64, W),
    "x is float64": lambda: linear(X.astype(float), W),
    "x is >f2": lambda: linear(X.astype(">f2"), W),
    "weight is a ndarray": lambda: linear(X, DENSE),
    "bias is int64": lambda: linear(X, W, bias=np.arange(4)),
    "out is float64": lambda: linear(X, W, out=Y.astype(float)),
    "out is float16; it must have the result's": lambda: linear(X, W, out=Y, out_dtype="float32"),
    "out is float32": lambda: linear(X, fuse(W, W), out=(Y, Y.astype(np.float32))),
    "out_dtype is int8": lambda: linear(X, W, out_dtype=np.int8),
    "norm is a ndarray": lambda: linear(X, W, norm=X[0]),
    "gain is uint8": lambda: cuqmv.RmsNorm(CODES[0]),
    "gain is a list": lambda: cuqmv.RmsNorm([1.0]),
    "eps is '1'": lambda: cuqmv.RmsNorm(X[0], eps="1"),
    "invariant_up_to is True": lambda: linear(X, W, invariant_up_to=True),
    "the index is 1.5": lambda: W[1.5],
    r"the index is \(0, 1\)": lambda: W[0, 1],
    r"the index is \[True\]": lambda: W[[True]],
    "the weight is on emulator": lambda: np.asarray(W.to(Emulator())),
    "as x @ w.T": lambda: X @ W,
    "dtype is int8": lambda: dequantize(W, dtype=np.int8),
    "not a NumPy dtype": lambda: dequantize(W, dtype="nonsense"),
    "dense is uint8": lambda: quantize(CODES, "int4"),
    "format is 4": lambda: quantize(DENSE, 4),
    "group_size is 32.0": lambda: quantize(DENSE, "int4", group_size=32.0),
    "symmetric is 'no'": lambda: quantize(DENSE, "int4", symmetric="no"),
    "codes is float32": lambda: pack(DENSE, SCALES),
    "scales is complex64": lambda: pack(CODES, SCALES.astype(np.complex64)),
    "ql is int32": lambda: from_executorch(QL.astype(np.int32), SCALES),
    "device is 0": lambda: W.to(0),
    "path is 3": lambda: cuqmv.load(3),
    "take an index": lambda: W[0],
    "comes from load": cuqmv.QuantizedWeight,
    "max_tokens is 1.5": lambda: warmup(W, np.float16, 1.5),
    "part 1 is a ndarray": lambda: fuse(W, DENSE),
    "tuple of 2": lambda: linear(X, fuse(W, W), bias=Y[0]),
    r"glu needs fuse\(gate, up\)": lambda: glu(X, W),
    "ids is uint8": lambda: take(W, CODES),
    "weight is a str": lambda: warmup([W, "w"], np.float16, 1),
}

WRONG_VALUES = {
    r"x has shape \(2, 63\)": lambda: linear(X[:, 1:], W),
    r"x has shape \(\)": lambda: linear(np.array(1, np.float16), W),
    r"such as w\[0\]": lambda: linear(X, quantize(DENSE[None], "int4")),
    r"bias has shape \(1, 4\)": lambda: linear(X, W, bias=Y[:1]),
    r"out has shape \(4, 2\)": lambda: linear(X, W, out=Y.T),
    "its own memory": lambda: linear(X, W, out=np.broadcast_to(Y[0], (2, 4))),
    "read-only": lambda: linear(X, W, out=np.broadcast_to(Y, (2, 4))),
    r"needs v of shape \(..., 64, M\)": lambda: W @ X,
    "format is 'q7_k'": lambda: quantize(DENSE, "q7_k"),
    "K is 64; q4_k needs a multiple of 256": lambda: quantize(DENSE, "q4_k"),
    "q4_0 has groups of 32": lambda: quantize(DENSE, "q4_0", group_size=16),
    "symmetric is True": lambda: quantize(DENSE, "q4_1", symmetric=True),
    "group_size is 48": lambda: quantize(DENSE, "int4", group_size=48),
    "dense holds nan": lambda: quantize(DENSE * np.nan, "int4"),
    "limit weights to 65504": lambda: quantize(DENSE * 1e9, "q4_0"),
    r"dense has shape \(0, 64\)": lambda: quantize(DENSE[:0], "int4"),
    "bits is 7": lambda: pack(CODES, SCALES, bits=7),
    "codes holds 16": lambda: pack(CODES + 16, SCALES),
    "codes holds -1": lambda: pack(CODES.astype(np.int8) - 1, SCALES),
    "scales holds inf": lambda: pack(CODES, SCALES * np.inf),
    r"scales have shape \(2, 4\)": lambda: pack(CODES, SCALES.T),
    "pass group_size": lambda: pack(CODES[:, 1:], SCALES),
    r"it must be \(4, 4\)": lambda: pack(CODES, SCALES, group_size=16),
    r"zeros has shape \(2,\)": lambda: pack(CODES, SCALES, zeros=SCALES[0]),
    "needs scale_step": lambda: from_executorch(QL, BYTES),
    "needs zero_step": lambda: from_executorch(QL, BYTES, scale_step=STEPS, zero=BYTES),
    "takes no zero": lambda: from_executorch(QL, SCALES, zero=BYTES),
    r"qh has shape \(4, 2\)": lambda: from_executorch(QL, BYTES, qh=BYTES),
    "part 1 has K = 32": lambda: fuse(W, quantize(DENSE[:, :32], "int4")),
    "part 1 is on emulator": lambda: fuse(W, W.to(Emulator())),
    "given no weights": fuse,
    "out has 1 entries": lambda: linear(X, fuse(W, W), out=(Y,)),
    "residual was given": lambda: linear(X, fuse(W, W), residual=Y),
    r"residual has shape \(4,\)": lambda: linear(X, W, residual=Y[0]),
    "needs two, of the same shape": lambda: glu(X, fuse(W, quantize(DENSE[:3], "int4"))),
    "activation is 'tanh'": lambda: glu(X, fuse(W, W), activation="tanh"),
    r"it must be \(E, N, K\)": lambda: gather_linear(X, W, np.zeros((2, 1), int)),
    r"and ids \(3, 1\)": lambda: gather_linear(
        X, quantize(DENSE[None], "int4"), np.zeros((3, 1), int)
    ),
    "activation is 'swish'": lambda: linear(X, W, activation="swish"),
    "activation is None": lambda: glu(X, fuse(W, W), activation=None),
    r"gain has shape \(63,\); it must be \(64,\)": lambda: linear(
        X, W, norm=cuqmv.RmsNorm(X[0, 1:])
    ),
    r"gain has shape \(2, 64\)": lambda: cuqmv.RmsNorm(X),
    "eps is nan": lambda: cuqmv.RmsNorm(X[0], eps=np.nan),
    "eps is -1": lambda: cuqmv.RmsNorm(X[0], eps=-1),
    "x has 2 rows, but invariant_up_to is 1": lambda: linear(X, W, invariant_up_to=1),
    "invariant_up_to is 0": lambda: linear(X, W, invariant_up_to=0),
    "picks no rows": lambda: W[2:2],
    "must be finite in float16": lambda: quantize(DENSE * 1e9, "float16"),
    "bfloat16 has no groups": lambda: quantize(DENSE, "bfloat16", group_size=32),
    "copy is False": lambda: np.asarray(W, copy=False),
    "device is 'gpu'": lambda: W.to("gpu"),
    "max_tokens is 0": lambda: warmup(W, np.float16, 0),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
def test_wrong_types(message):
    with pytest.raises(TypeError, match=message):
        WRONG_TYPES[message]()


@pytest.mark.parametrize("message", WRONG_VALUES)
def test_wrong_values(message):
    with pytest.raises(ValueError, match=message):
        WRONG_VALUES[message]()


def test_missing_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "cuqmv._runtime.cuda", raising=False)
    monkeypatch.delattr(cuqmv._runtime, "cuda", raising=False)
    with pytest.raises(RuntimeError, match=r"needs CuPy.*cuqmv\[cuda13\]"):
        W.to("cuda")
    assert W.to(None).device == "cpu"


def test_missing_driver(monkeypatch):
    cupy = pytest.importorskip("cupy")

    def no_driver():
        raise cupy.cuda.runtime.CUDARuntimeError(35)

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match=r"no NVIDIA driver.*InsufficientDriver"):
        W.to("cuda")


def test_a_card_before_ampere(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 64)
    monkeypatch.setattr(cupy.cuda, "Device", lambda _: SimpleNamespace(compute_capability="75"))
    with pytest.raises(RuntimeError, match="cuda:63 is an sm_75 card; cuqmv needs sm_80"):
        W.to("cuda:63")
