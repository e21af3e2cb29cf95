"""Shards are exact, and their products recombine."""

import numpy as np
import pytest

import cuqmv
from cuqmv._arrays import FLOAT32, to_numpy
from cuqmv._formats.format import FORMATS
from tests.support import SCHEMES, check, gaussian, multiply, pack_arguments, packed, quantized
from tests.support.checkpoint_files import gptq, write


def check_shards(w, dense, ranks, tokens=2):
    x = gaussian((tokens, dense.shape[1]), FLOAT32 if tokens == 2 else np.float16)
    for axis in 0, 1:
        shards = [w.shard(axis, rank, ranks) for rank in range(ranks)]
        assert {(shard.device, shard.format) for shard in shards} == {(w.device, w.format)}
        pieces = [to_numpy(cuqmv.dequantize(shard)) for shard in shards]
        np.testing.assert_array_equal(np.concatenate(pieces, axis), dense)
        inputs = np.split(x, ranks, 1) if axis else [x] * ranks
        results = list(map(multiply, inputs, shards))
        if x.dtype == FLOAT32:
            check(sum(results) if axis else np.hstack(results), x, dense)
        check(results[-1], inputs[-1], pieces[-1])


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(library, format, ranks):
    check_shards(*quantized(24, 2048, format, library), ranks)


@pytest.mark.parametrize("group_size", [16, -1])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme(library, scheme, group_size):
    k = 192 if group_size > 0 else 100
    check_shards(*packed(library, **pack_arguments(12, k, 5, group_size, scheme)), 4)


@pytest.mark.parametrize(("ranks", "tokens"), [(1, 1), (2, 2), (4, 20), (8, 1)])
def test_act_order(device, tmp_path, ranks, tokens):
    tensors, config, dense = gptq(n=16, k=1000, group_size=128, desc_act=True)
    w = cuqmv.load(write(tmp_path, tensors, config), device=device)["a.weight"]
    check_shards(w, dense, ranks, tokens)
    assert w.shard(1, 0, ranks).bits_per_weight < 2 * w.bits_per_weight
    cuqmv.save(tmp_path / "m", {"w": w.shard(1, 0, ranks).shard(-1, 4, 5)})
    again = cuqmv.load(tmp_path / "m", device="cpu")["w"]
    np.testing.assert_array_equal(cuqmv.dequantize(again), dense[:, 800 // ranks : 1000 // ranks])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_experts(library, axis):
    w = cuqmv.quantize(gaussian((4, 6, 128)), "q5_1")
    piece = to_numpy(cuqmv.dequantize(w.to(library).shard(axis, 1, 2)))
    np.testing.assert_array_equal(piece, np.split(cuqmv.dequantize(w), 2, axis)[1])


def test_an_mlp_by_columns_and_then_by_rows(library):
    gate, up, down = (quantized(512, 512, "q4_0", library, seed)[0] for seed in range(3))
    x, pair = library.upload(gaussian((4, 512))), cuqmv.fuse(gate, up)
    parts = [cuqmv.linear(cuqmv.glu(x, pair.shard(0, r, 8)), down.shard(1, r, 8)) for r in range(8)]
    cuqmv.testing.assert_snr(sum(parts), cuqmv.linear(cuqmv.glu(x, pair), down), 80)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0, 4), "K = 1536 into whole groups of 256 columns; these sizes do: 1, 2, 3, 6$"),
        ((0, 0, 4), "N = 10 into equal shards; these sizes do: 1, 2, 5, 10$"),
        ((2, 0, 1), "axis is 2"),
        ((0, 2, 2), "rank is 2"),
        ((0, 0, 0), "world_size 0"),
        ((0, 0.0, 2), "rank is 0.0"),
    ],
)
def test_errors(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantized(10, 1536, "q4_k", "cpu")[0].shard(*arguments)
