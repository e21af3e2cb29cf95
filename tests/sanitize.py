"""Launch every kind of kernel and plan, for compute-sanitizer: see `make sanitize`."""

import sys
import tempfile
from pathlib import Path

import cupy
import numpy as np

import cuqmv
from cuqmv._arrays import FLOAT32
from cuqmv._models.runner import GpuRunner, Runner
from cuqmv._plan.delta import DeltaLayout
from cuqmv._runtime.facts import Override
from cuqmv._runtime.lookup import find_gpu
from cuqmv.testing import assert_snr
from tests.models.test_sampling import sample
from tests.models.test_speculation import look_up
from tests.ops.test_blend import check_blend
from tests.ops.test_options import gains, normed
from tests.support import (
    BFLOAT16,
    FP8_FORMATS,
    check,
    delta,
    each_plan,
    gaussian,
    pack_arguments,
    packed,
    quantized,
    random_weight,
    strided,
)
from tests.support.attention import Texts
from tests.support.checkpoint_files import gptq, write
from tests.support.experts import Layer
from tests.support.models import write_model


def launch_each_plan(gpu):
    kinds = set()

    def is_new(plan):
        kind = plan.launch.kernel, plan.block_splits > 1, getattr(plan, "warp_splits", 1) > 1
        return kind not in kinds and not kinds.add(kind)

    whole_row = packed(gpu, **pack_arguments(37, 1032, 5, -1, "integer zero"))
    k_quant = quantized(37, 1280, "q4_k", gpu)
    floats = quantized(37, 1032, "bfloat16", gpu)
    cases = [(whole_row, 1), (k_quant, 3), (k_quant, 11), (whole_row, 19), (k_quant, 230)]
    fp8 = random_weight(FP8_FORMATS["fp8 by block"], (37, 1032))
    fp8 = fp8.to(gpu), cuqmv.dequantize(fp8)
    cases += [(floats, 2), (floats, 19), (fp8, 2), (fp8, 19)]
    for capability in 80, gpu.facts.capability:
        gpu.facts = gpu.facts._replace(capability=capability)
        for (w, dense), tokens in cases:
            x = gaussian((tokens, w.shape[1]), BFLOAT16)
            for _ in each_plan(w, x, is_new):
                check(cuqmv.linear(gpu.upload(x), w), x, dense)

    # With two SMs, pipelines go round, and a block has several output tiles.
    facts, gpu.facts = gpu.facts, gpu.facts._replace(processors=2, clusters=(1, 0, 0, 0, 0, 0, 0))
    w, dense = quantized(520, 1280, "q4_k", gpu)
    for tokens in 2, 20:
        x = gaussian((tokens, 1280), BFLOAT16)
        for _ in each_plan(w, x, lambda plan: plan.consumers == 8 and plan.block_splits == 1):
            check(cuqmv.linear(gpu.upload(x), w), x, dense)
    for _ in each_plan(w, x, lambda plan: plan.streams):
        check(cuqmv.linear(gpu.upload(x), w), x, dense)
    gpu.facts = facts
    print(f"{len(kinds)} kinds of plan gave right results")


def launch_each_option(gpu):
    w, dense = quantized(38, 1280, "q4_k", gpu)
    for tokens in 3, 50:
        x, y = gaussian((tokens, 1280), BFLOAT16), gaussian((tokens, 38), BFLOAT16)
        check(cuqmv.linear(gpu.upload(x), w, bias=gpu.upload(y[0])), x, dense, y[0])
        check(cuqmv.linear(gpu.upload(x), w, residual=gpu.upload(y)), x, dense, y)

    w, dense = packed(gpu, **pack_arguments(37, 1032, 5, -1, "integer zero"))
    x = gaussian((2, 2, w.shape[1]))
    out = strided(gaussian((2, 2, 37), FLOAT32), "spread", gpu)[0]
    check(cuqmv.linear(strided(x, "fortran", gpu)[0], w, out=out), x, dense)
    assert (cuqmv.dequantize(w).get() == cuqmv.dequantize(w.to("cpu"))).all()
    experts = cuqmv.quantize(gaussian((3, 21, 296)), "int4").to(gpu)
    for tokens in 2, 600:
        ids = gpu.upload(np.arange(2 * tokens).reshape(-1, 2) % 5 - 1)
        y = cuqmv.gather_linear(gpu.upload(gaussian((tokens, 296), BFLOAT16)), experts, ids)
        assert (np.isnan(y.get().astype(FLOAT32)).all(axis=2) == (ids.get() % 4 == 3)).all()
        cuqmv.take(experts[0], 20 * ids)
    x = gpu.upload(gaussian((3, 1280), BFLOAT16))
    gate, other = (quantized(37, 1280, format, gpu)[0] for format in ("q4_k", "q6_k"))
    for up in gate, other:
        assert np.isfinite(cuqmv.glu(x, cuqmv.fuse(gate, up)).get().astype(FLOAT32)).all()
    with tempfile.TemporaryDirectory() as folder:
        tensors, config, dense = gptq(n=4400, k=600, group_size=128, desc_act=True)
        w = cuqmv.load(write(Path(folder), tensors, config), device="cuda")["a.weight"]
    for tokens in 1, 5, 20:
        x = gaussian((tokens, 600), BFLOAT16)
        check(cuqmv.linear(gpu.upload(x), w), x, dense)
    assert (cuqmv.dequantize(w.shard(1, 0, 2)).get() == dense[:, :300]).all()
    cuqmv.quantize(gpu.upload(dense[:40]), "int4")
    launch_norms(gpu, w, dense)
    launch_norms(gpu, *quantized(300, 4999, "float16", gpu))


def launch_norms(gpu, w, dense):
    """Squares of x overflow, so that the norm makes its second attempt."""
    gain = gains(w.shape[1])
    options = {"norm": cuqmv.RmsNorm(gpu.upload(gain)), "activation": "relu", "out_dtype": FLOAT32}
    for tokens, bound in (1, None), (3, 8), (20, None):
        x = gaussian((tokens, w.shape[1]), BFLOAT16, scale=1e30)
        y = cuqmv.linear(gpu.upload(x), w, invariant_up_to=bound, **options)
        assert_snr(y, np.maximum(normed(x, gain) @ dense.T, 0), 45)


def launch_experts(gpu):
    """With two SMs, a persistent block has several output tiles."""
    facts, layer = gpu.facts, Layer(gpu, k=520)
    ranks = (facts.capability, None), *((facts.capability, rank) for rank in (0, 1, 3))
    for capability, rank in (80, None), (80, 1), (80, 2), *ranks:
        override = facts.override._replace(batch_rank=rank)
        gpu.facts = facts._replace(capability=capability, processors=2, override=override)
        x, ids, weights = layer.inputs({None: 5, 0: 1}.get(rank, 30))
        layer.check(x, ids - 1, weights)
    gpu.facts = facts
    x, ids, weights = layer.inputs(2100)
    layer.check(x, np.where(np.arange(2100)[:, None] % 50, -1, ids), weights)
    norm, router = cuqmv.RmsNorm(gpu.upload(gains(520))), gpu.upload(gaussian((36, 520), seed=1))
    layer.run(*layer.inputs(1), norm=norm)
    uneven = Layer(gpu, k=256, hidden=1536, n=16)  # Its down product takes split-K.
    uneven.check(*uneven.inputs(2, 8))
    limits = {"correction_bias": router[:, 0], "groups": 4, "top_groups": 2}
    for tokens, options in (2, {}), (35, limits), (70, {}):
        _, weights = cuqmv.route(gpu.upload(x[:tokens]), router, 3, norm=norm, **options)
        assert abs(weights.sum() - tokens) < 1e-3


def launch_attention_and_sampling(gpu):
    """With two SMs, each warp fills its stages again."""
    facts = gpu.facts
    for capability, size in (80, 64), (facts.capability, 128), (80, 256), (facts.capability, 512):
        gpu.facts = facts._replace(capability=capability, processors=2)
        texts = Texts(gpu, 900, size=size, normed=True, sinks=True)
        texts.check_in_chunks([830 * 128 // max(size, 128), 3, 16])
    gpu.facts = facts._replace(processors=4)  # Blocks take splits in turn, or share out queries.
    Texts(gpu, 400, size=256, group=9).check_in_chunks([20, 1, 300, 4])
    texts = Texts(gpu, 900, sequences=2, window=30)
    for starts, tokens in ([0, -1], 520), ([515, 0], 2), ([-1, 2], 1):
        texts.check(starts, tokens)
    gpu.facts = facts
    logits = gaussian((2, 5000))
    assert sample(gpu, logits, temperature=1, top_k=1, top_p=0.5) == logits.argmax(1).tolist()


def launch_delta(gpu):
    """The prompt is long enough for the scan's pipeline to go round."""
    facts = gpu.facts
    for capability, sizes in (80, (64, 96)), (facts.capability, (128, 128)):
        gpu.facts = facts._replace(capability=capability)
        net = delta.Net(gpu, DeltaLayout(1, 2, *sizes, 4, is_tiled=True))
        text, lengths = delta.random_text(net.layout, 181), [3, 4, 2, 170, 2]
        y = net.read_in_passes(text, lengths, padding=1)
        assert_snr(y, delta.reference(net.layout, net.weights, text), 45)
    gpu.facts = facts


def launch_drafts_and_batches(gpu):
    for rows, normed_terms in (3, (1, 0)), (140, (1, 1, 1)):
        check_blend(gpu, rows, 1001, normed_terms, padding=1)
    assert look_up(gpu, [5, 6, 5]) == [6, 5, 6]
    if gpu.facts.override.racecheck:  # With whole models, that tool takes over 100 GB on the host.
        return
    options = {"max_tokens": 6, "presence_penalty": -8.0, "temperature": 1, "min_p": 0.01}
    with tempfile.TemporaryDirectory() as folder:
        path = write_model(Path(folder))
        for draft in None, path:
            model = cuqmv.models.load(path, device="cuda", sequences=3, draft=draft)
            tokens = list(model.generate([1, 2, 3], speculate=3, **options))
            pairs = model.generate_many([[1, 2, 3], [4]], **options)
            assert [token for index, token in pairs if index == 0] == tokens


LAUNCHES = launch_each_plan, launch_each_option, launch_experts, launch_delta
LAUNCHES += launch_attention_and_sampling, launch_drafts_and_batches


def main():
    """The first argument names the tool, since racecheck needs a build of its own. Any others name
    the functions to run."""
    gpu = find_gpu()
    gpu.facts = gpu.facts._replace(override=Override(racecheck="racecheck" in sys.argv[1:]))
    cupy.cuda.set_allocator(None)  # A pool would hide reads past the end of an array.
    GpuRunner.prepare_later = Runner.prepare_later  # Only the passes that run are needed.
    for launch in LAUNCHES:
        if launch.__name__ in sys.argv[2:] or not sys.argv[2:]:
            print(launch.__name__, flush=True)
            launch(gpu)


if __name__ == "__main__":
    main()
