"""Operands and references. References are float64 NumPy, and use nothing of the kernels."""

import itertools
import math
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32, to_numpy
from cuqmv._backends.gpu.layouts import Placement, describe
from cuqmv._backends.gpu.prepare import prepare
from cuqmv._backends.operations.product import Product
from cuqmv._formats.fields import E4M3, E8M0, Floats, Integers, Stepped, StripFloats
from cuqmv._formats.format import (
    BITSANDBYTES_FORMATS,
    GGUF_FORMATS,
    GROUP_SIZES,
    MXFP8,
    Format,
    fp8,
    nvfp4,
)
from cuqmv._formats.plain import Plain
from cuqmv._plan.choice import choices
from cuqmv._runtime.device import CPU
from cuqmv._runtime.facts import Facts
from cuqmv._weights.handle import handle
from cuqmv._weights.weight import wrap
from cuqmv.testing import assert_snr

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = [BFLOAT16, FLOAT16, FLOAT32]
PROMISED_DB = {BFLOAT16: 50, FLOAT16: 60, FLOAT32: 60}
WIDTHS = [2, 3, 4, 5, 6, 8]
FP8_FORMATS = {
    "fp8 by block": replace(fp8(128, FLOAT32), scales=StripFloats(FLOAT32)),
    "fp8 by row": fp8(-1, BFLOAT16),
    "mxfp8": MXFP8,
}

CLUSTERS = 66, 39, 30, 22, 17, 15, 15  # Of one H100.
CARDS = {
    80: Facts(80, 108, (), 163 << 10, 1555, pdl=True, wgmma=False),
    86: Facts(86, 84, (), 99 << 10, 936, pdl=True, wgmma=False),
    89: Facts(89, 128, (), 99 << 10, 1008, pdl=True, wgmma=False),
    90: Facts(90, 132, CLUSTERS, 227 << 10, 3352.32, pdl=True, wgmma=True),
    100: Facts(100, 148, CLUSTERS, 227 << 10, 7672, pdl=True, wgmma=False),
    120: Facts(120, 170, CLUSTERS, 99 << 10, 1792, pdl=True, wgmma=False),
}


class Scheme(NamedTuple):
    """The types of what goes into pack."""

    scales: np.dtype
    zeros: object = None  # A scalar, int for small integers, or a float type.
    offsets: np.dtype | None = None


SCHEMES = {
    "symmetric": Scheme(FLOAT16),
    "bfloat16": Scheme(BFLOAT16, zeros=3),
    "integer zero": Scheme(FLOAT16, zeros=int),
    "float zero": Scheme(FLOAT16, zeros=FLOAT16),
    "offset": Scheme(FLOAT16, zeros=0, offsets=FLOAT16),
    "zero and offset": Scheme(BFLOAT16, offsets=BFLOAT16),
    "catch-all": Scheme(FLOAT32, zeros=FLOAT32, offsets=FLOAT32),
}


def gaussian(shape, dtype=FLOAT32, seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype)


@lru_cache(maxsize=64)
def _searched(n, k, format, seed):
    return handle(cuqmv.quantize(gaussian((n, k), seed=seed, scale=0.05), format)).stored


def quantized(n, k, format, device, seed=1):
    """A new weight on `device`, and its dense form. The slow search for scales is cached."""
    plain = _searched(n, k, format, seed)
    w = wrap(replace(plain, streams=deepcopy(plain.streams)), CPU)
    return w.to(device), cuqmv.dequantize(w)


def formula(codes, scales, *, bits=4, zeros=None, offsets=None, group_size=None):
    """What pack promises, in float32."""
    k = codes.shape[-1]
    group = np.arange(k) // (k if group_size == -1 else group_size or k // scales.shape[-1])

    def by_column(values):
        return np.broadcast_to(np.asarray(values).astype(FLOAT32), scales.shape)[..., group]

    zeros = 2 ** (bits - 1) if zeros is None else zeros
    dense = by_column(scales) * (codes.astype(FLOAT32) - by_column(zeros))
    return dense if offsets is None else dense + by_column(offsets)


def pack_arguments(n, k, bits, group_size, scheme, seed=1):
    random, scheme = np.random.default_rng(seed), SCHEMES[scheme]
    shape = (n, 1 if group_size == -1 else -(-k // group_size))
    scales = random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape) / 2**bits
    arguments = {"bits": bits, "group_size": group_size, "zeros": scheme.zeros}
    arguments["codes"] = random.integers(0, 2**bits, (n, k), np.uint8)
    arguments["scales"] = scales.astype(scheme.scales)
    if scheme.zeros is int:
        arguments["zeros"] = random.integers(0, 2**bits, shape)
    elif isinstance(scheme.zeros, np.dtype):
        arguments["zeros"] = random.uniform(0, 2**bits, shape).astype(scheme.zeros)
    if scheme.offsets is not None:
        centre = 2 ** (bits - 1) if scheme.zeros == 0 else 0
        offsets = random.normal(0, 0.1, shape) - centre * scales
        arguments["offsets"] = offsets.astype(scheme.offsets)
    return arguments


def random_plain(format, shape, xp=np):
    """Random codes and fields of any format, as arrays of `xp`. Floats are near 1 and steps near
    1 / 16, so that sums stay in the range of float16. The scales of FP8 are 256 times smaller."""
    lower = 8 if format.is_fp8 else 0
    random, rows = xp.random.default_rng(0), math.prod(shape[:-1])

    def values(plane, count):
        field, size = format.fields.get(plane.name), (count, plane.length(shape[-1]))
        if plane.is_repeated:
            return xp.full(size, 0.3, FLOAT32)
        if plane.name.endswith("_steps"):
            return ((1 + random.random(size)) / 32).astype(FLOAT16)
        if isinstance(field, Floats):
            return ((1 + random.random(size)) / (2 << lower)).astype(FLOAT32).astype(field.dtype)
        if format.is_fp8 and not field:  # Any code but the two NaNs.
            codes = random.integers(0, 254, size).astype(np.uint8)
            return codes + (codes >= 0x7F)
        low, high = {E8M0: (124 - lower, 130 - lower), E4M3: (0, 72)}.get(
            type(field), (0, 2**plane.bits)
        )
        return random.integers(low, high, size).astype(np.uint8)

    def some_rows(some):
        return {plane.name: values(plane, len(range(rows)[some])) for plane in format.planes}

    plain = Plain.build(format.by_row, shape, xp, some_rows)
    if format != format.by_row:
        each = xp.arange(rows)
        plain.streams["scales"] = plain.streams["scales"][each - each % shape[-2] % 16]
    return plain


def random_weight(format, shape):
    return wrap(random_plain(format, shape), CPU)


def all_formats():
    two_level = Stepped(Integers(8))
    formats = [*GGUF_FORMATS.values()]
    formats[8:8] = [Format(f"int{bits}", bits, 32, two_level, two_level) for bits in (4, 5)]
    formats += [nvfp4(1), nvfp4(-1), *BITSANDBYTES_FORMATS.values()]
    formats += [replace(BITSANDBYTES_FORMATS["nf4"], group_size=size) for size in (16, 32, 256)]
    for bits, group_size, scheme in itertools.product(WIDTHS, GROUP_SIZES, SCHEMES):
        formats.append(
            handle(cuqmv.pack(**pack_arguments(16, 256, bits, group_size, scheme))).stored.format
        )
    return [*formats, *FP8_FORMATS.values(), fp8(128, FLOAT32), fp8(16, FLOAT32)]


def packed(device, **arguments):
    return cuqmv.pack(**arguments).to(device), formula(**arguments)


def multiply(x, w):
    """linear on host arrays, into a poisoned result."""
    device = handle(w).device
    out = device.upload(np.full((*x.shape[:-1], w.shape[0]), np.nan, x.dtype))
    assert cuqmv.linear(device.upload(x), w, out=out) is out
    return to_numpy(out)


def steps_of(w, x, ids=None, **options):
    """Of the call on contiguous arrays like these, with the facts that the GPU has now."""
    parts = getattr(w, "parts", [w])
    leading = x.shape[:-1] if ids is None else ids.shape
    results = [
        np.empty((*leading, p.shape[-2]), x.dtype)
        for p in parts[: 1 if options.get("is_gated") else None]
    ]
    stored = tuple(handle(part).stored for part in parts)
    call = describe(Product(weights=stored, x=x, results=tuple(results), ids=ids, **options))
    return prepare(call, Placement(), stored[0].gpu.facts)


def each_plan(w, x, wanted=lambda plan: True, **call):
    """Forces one plan after another on the body of a loop."""
    gpu = handle(getattr(w, "parts", [w])[0]).device
    facts = gpu.facts

    def chosen():
        return next(step.plans for step in steps_of(w, x, **call).steps if step.plans)

    ranked = choices([plan.work for plan in chosen()], facts)
    try:
        for rank, choice in enumerate(ranked):
            gpu.facts = facts._replace(override=facts.override._replace(rank=rank))
            if wanted(choice.plans[0]):
                assert repr(chosen()) == repr(choice.plans)
                yield chosen()[0]
    finally:
        gpu.facts = facts


def check(y, x, dense, bias=0.0, alike=1):
    """Each element against its own bound, and the promised SNR where there are enough of them.

    The roundings of a sum's terms are independent, so they grow as the root of the sum of the
    terms' squares. Three roundings of that root are about seven standard deviations, and only
    1% of a typical result in bfloat16, whatever K is. Up to `alike` terms may be equal.
    """
    y, x = to_numpy(y), to_numpy(x)
    assert (y.shape, y.dtype) == ((*x.shape[:-1], len(dense)), x.dtype)
    rounding = {BFLOAT16: 2.0**-8, FLOAT16: 2.0**-11, FLOAT32: 2.0**-15}[x.dtype]
    x, dense, bias = (np.asarray(a).astype(np.float64) for a in (x, dense, bias))
    expected = x @ dense.T + bias
    error = np.abs(y.astype(np.float64) - expected)
    # A weight near 0 can be the difference of a large code and a large zero.
    sizes = np.abs(dense) + np.abs(dense).max() / 64
    terms = np.minimum(3 * np.sqrt(alike * x**2 @ sizes.T**2), np.abs(x) @ sizes.T)
    bound = rounding * (terms + np.abs(expected)) + (2.0**-24 if y.dtype == FLOAT16 else 0)
    wrong = ~(error <= bound)
    assert not wrong.any(), f"{wrong.sum()} of {y.size} results are out of bounds"
    if y.size >= 1024:
        assert_snr(y, expected, PROMISED_DB[y.dtype])


def takes_the_gemm(device, x):
    """Whether weights are rounded, and sums stay in the tensor cores, for this x."""
    return device is not CPU and x.size // x.shape[-1] > (8 if x.dtype == FLOAT32 else 16)


def keep_busy(gpu):
    """Occupies the current stream for about 0.1 s."""
    code = 'extern "C" __global__ void spin() { for (auto t = clock64(); clock64() - t < 2e8;); }'
    gpu.xp.RawKernel(code, "spin")((1,), (1,), ())


def strided(array, layout, device):
    """The same values on `device`, with these strides, among NaNs. Also gives the whole buffer."""
    *leading, k = array.shape
    shape, view = {
        "plain": ((*leading, k), lambda a: a),
        "every other": ((2 * len(array), *array.shape[1:]), lambda a: a[::2]),
        "padded": ((*leading, k // 8 * 8 + 16), lambda a: a[..., :k]),
        "misaligned": ((*leading, k // 8 * 8 + 16), lambda a: a[..., 1 : k + 1]),
        "fortran": (array.shape[::-1], lambda a: a.T),
        "rows reversed": (array.shape, lambda a: a[::-1]),
        "columns reversed": (array.shape, lambda a: a[..., ::-1]),
        "spread": ([3 * size for size in array.shape], lambda a: a[(slice(1, None, 3),) * a.ndim]),
    }[layout]
    buffer = np.full(shape, np.nan, array.dtype)
    view(buffer)[...] = array
    buffer = device.upload(buffer)
    return view(buffer), buffer


LAYOUTS = ["plain", "every other", "padded", "misaligned", "fortran"]
LAYOUTS += ["rows reversed", "columns reversed", "spread"]
