"""Arrays of other libraries: they come in without a copy, and results come back in their type."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT16, FLOAT32
from cuqmv._interop.caller import on_host
from cuqmv._runtime.device import CPU
from tests.support import (
    BFLOAT16,
    DTYPES,
    check,
    formula,
    gaussian,
    keep_busy,
    pack_arguments,
    quantized,
)
from tests.support.frameworks import Bare, to_jax, to_torch

MAKERS = pytest.mark.parametrize("make", [to_torch, to_jax], ids=["torch", "jax"])


def host(array):
    return on_host(array, "the result")


@MAKERS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [3, 40])
def test_linear(library, make, dtype, tokens):
    w, dense = quantized(70, 256, "q4_k", library)
    bias = gaussian(70)
    for seed in range(3):  # Later calls are replayed.
        x, residual = gaussian((tokens, 256), dtype, seed), gaussian((tokens, 70), dtype, seed)
        given = make(x, library)
        y = cuqmv.linear(given, w, bias=library.upload(bias), residual=make(residual, library))
        assert (type(y), y.device) == (type(given), given.device)
        check(host(y), x, dense, residual.astype(float) + bias)


@MAKERS
def test_the_other_operations(library, make):
    w, dense = quantized(64, 64, "int4", library)
    experts = cuqmv.quantize(gaussian((3, 20, 64)), "int5").to(library)
    x, ids = gaussian((2, 64), BFLOAT16), np.int32([[2, 0], [1, 1]])
    router = quantized(8, 64, "float16", library)[0]
    operations = [
        lambda x, ids: x @ w.T,
        lambda x, ids: w @ x.T,
        lambda x, ids: w @ x[0],
        lambda x, ids: cuqmv.linear(x[:0], w),
        lambda x, ids: cuqmv.linear(x, cuqmv.fuse(w, w))[1],
        lambda x, ids: cuqmv.glu(x, cuqmv.fuse(w, w)),
        lambda x, ids: cuqmv.gather_linear(x, experts, ids),
        lambda x, ids: cuqmv.take(w, ids, dtype=BFLOAT16),
        lambda x, ids: cuqmv.route(x, router, 2, groups=2, top_groups=1)[1],
    ]
    for operation in operations:
        given = make(x, library)
        result = operation(given, make(ids, library))
        expected = operation(library.upload(x), library.upload(ids))
        assert type(result) is type(given)
        assert cuqmv.testing.snr_db(result, expected) == np.inf
    check(host(w @ make(x.T.copy(), library)).T, x, dense)


@MAKERS
def test_constructors(library, make):
    arguments = pack_arguments(20, 64, 5, 32, "zero and offset")
    given = {k: make(v, library) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    w = cuqmv.pack(**given | {"zeros": make(np.array(16, FLOAT32), library)})
    assert w.device == library.name
    np.testing.assert_array_equal(host(cuqmv.dequantize(w)), formula(**arguments))

    dense, nibbles = gaussian((20, 64), BFLOAT16), arguments["codes"][:, :32]
    for build in (
        lambda to: cuqmv.quantize(to(dense), "q4_0"),
        lambda to: cuqmv.from_executorch(to(nibbles), to(arguments["scales"])),
    ):
        ours, theirs = build(library.upload), build(lambda array: make(array, library))
        np.testing.assert_array_equal(*(host(cuqmv.dequantize(w)) for w in (ours, theirs)))


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_a_producer_that_has_nothing_but_dlpack(library, dtype):
    w, dense = quantized(40, 64, "int4", library)
    x, y = gaussian((3, 64), dtype), library.empty((3, 80), dtype)
    check(cuqmv.linear(Bare(library.upload(x)), w), x, dense)
    out = Bare(y[:, ::2])
    assert cuqmv.linear(Bare(library.upload(x)), w, out=out) is out
    check(y[:, ::2], x, dense)


def test_a_jax_array_cannot_be_out(library):
    w, _ = quantized(8, 64, "int4", library)
    x, y = (to_jax(gaussian((1, n)), library) for n in (64, 8))
    with pytest.raises(TypeError, match="cannot be written"):
        cuqmv.linear(x, w, out=y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_inside_jit(library, dtype):
    jax = pytest.importorskip("jax")
    import cuqmv.jax

    w, dense = quantized(64, 64, "int4", library)
    x, bias = gaussian((2, 20, 64), dtype), gaussian(64, seed=1)
    given = to_jax(x, library), to_jax(bias, library)

    def layer(x, bias):
        return cuqmv.jax.linear(2 * x, w, bias=bias, residual=x) * 4

    for function in layer, jax.jit(layer), jax.jit(jax.vmap(layer, (0, None))):
        check(host(function(*given) / 4), x + x, dense, x.astype(float) + bias)
    with pytest.raises(TypeError, match=r"cuqmv\.jax\.linear"):
        jax.jit(lambda x: cuqmv.linear(x, w))(given[0])
    with pytest.raises(ValueError, match=r"x has shape \(2, 20, 63\)"):
        jax.jit(layer)(given[0][..., 1:], None)


def test_a_jax_input_may_go_while_the_work_waits(gpu):
    w, dense = quantized(256, 512, "q4_k", gpu)
    inputs = [gaussian((4, 512), BFLOAT16, seed) for seed in range(20)]
    cuqmv.linear(to_jax(inputs[0], gpu), w)
    keep_busy(gpu)
    results = [cuqmv.linear(to_jax(x, gpu), w) for x in inputs]
    for x, y in zip(inputs, results, strict=True):
        check(np.asarray(y), x, dense)


def test_mixing_devices_names_the_mend(gpu):
    w, _ = quantized(16, 64, "int4", gpu)
    with pytest.raises(ValueError, match=r"x is on cpu .* x\.to\('cuda:0'\)"):
        cuqmv.linear(to_torch(gaussian((1, 64)), CPU), w)
