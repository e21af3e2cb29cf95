"""Kernel instantiations, and a sweep for spills over all of them: see `make spills`."""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

from rich.progress import track

from cuqmv._arrays import FLOAT16, FLOAT32, number
from cuqmv._backends.gpu import blend, grouping, mixture, sampling, tiled
from cuqmv._formats.fields import Fixed, Floats
from cuqmv._formats.format import FLOAT_FORMATS, GGML_FORMATS, MXFP4, Format
from cuqmv._plan import batching, choice, gemm_kernels, matvec
from cuqmv._plan.attention import PADDED_HEADS, AttentionWork, CacheLayout, attention_kernels
from cuqmv._plan.chosen import MOST_ROWS, choose
from cuqmv._plan.delta import SIZES, DeltaLayout, delta_kernels
from cuqmv._plan.gemm_kernels import Tiling
from cuqmv._plan.work import Store, Work, XSource
from cuqmv._quantize.search import MOMENTS
from cuqmv._runtime.device import SPIN
from cuqmv._runtime.jit import Kernel
from tests.support import BFLOAT16, CARDS, DTYPES, all_formats
from tests.support.nvrtc import compile_kernel

USES = {
    "linear": {},
    "glu": {"store": Store.GATED},
    "experts": {"store": Store.BARE, "experts": 8},
    "gate and up of experts": {"store": Store.GATED, "experts": 8, "scatters": False},
    "down of experts": {"store": Store.BARE, "experts": 8, "gathers": False, "scatters": False},
    "act-order": {"x_source": XSource.SCATTERED},
    "norm": {"norms": True},
    "normed before": {"x_source": XSource.NORMED},
    "invariant": {"folds": 1},
    "invariant up to four": {"is_invariant": True},
    "norm and act-order": {"norms": True, "x_source": XSource.SCATTERED, "store": Store.GATED},
    "activation": {"store": Store.ACTIVATED, "result": FLOAT32},
}


def product_kernels(format, dtype, card, use="linear", beside=()):
    """`beside` names the formats of further segments."""
    work = Work(format, dtype, 1 << 30, 0, 0, **USES[use])
    if use == "act-order" and work.terms > 1:
        work = work._replace(x_source=XSource.PREPARED)
    if work.experts:
        sizes = batching.batch_sizes([work], CARDS[card])
        return [
            k for n in sizes for k in choice.kernels([work._replace(batch_tokens=n)], CARDS[card])
        ]
    return choice.kernels([work, *(work._replace(format=other) for other in beside)], CARDS[card])


def chosen_kernels(format, dtype, card, tokens=range(1, MOST_ROWS + 1)):
    """Those of `moe` with few tokens: gate and up with a norm and without, and down."""
    uses = {"store": Store.GATED, "norms": True}, {"store": Store.GATED}, {"store": Store.BARE}
    for count, use in itertools.product(tokens, uses):
        work = Work(format, dtype, count, 2, 256, is_invariant=count <= 4, **use)
        if plan := choose(work, 8, 2, CARDS[card]):
            yield plan.launch.kernel


def dequantize_kernel(format, dtype):
    return Kernel("utility/dequantize.cuh", f"dequantize<{format.cuda}, {number(dtype)}>")


def nearest_to_spilling():
    """Where the limits in cuqmv/_plan/registers.py are tested."""
    q6_k, q5_1 = GGML_FORMATS["q6_k"], GGML_FORMATS["q5_1"]
    float_zero = Format("int4", 4, 64, Floats(FLOAT16), Floats(FLOAT16))
    small_groups, large_groups = (
        Format("int4", 4, g, Floats(FLOAT16), Fixed(8)) for g in (16, 128)
    )

    def of_gemm(format, dtype, tiling, card, store=Store.LINEAR, **fields):
        work = Work(format, dtype, 4096, 0, 0, store=store, **fields)
        return gemm_kernels.kernel([work], tiling, CARDS[card]), card

    for dtype in BFLOAT16, FLOAT16:
        yield matvec.kernel([Work(float_zero, dtype, 16, 0, 0, store=Store.GATED)], CARDS[90]), 90
    for format in q6_k, small_groups:
        yield of_gemm(format, BFLOAT16, Tiling(128), 90)
    for rows in 64, 96:
        yield of_gemm(q6_k, FLOAT16, Tiling(rows), 90, Store.GATED)
    for rows in 96, 128:
        yield of_gemm(q6_k, FLOAT16, Tiling(rows), 90, Store.ACTIVATED)
    for format in GGML_FORMATS["q4_k"], GGML_FORMATS["q8_0"], large_groups:
        yield of_gemm(format, BFLOAT16, Tiling(64), 90, **USES["activation"])
    for card, dtype in itertools.product((86, 89), (BFLOAT16, FLOAT16)):
        yield of_gemm(q5_1, dtype, Tiling(96), card)
    for format in GGML_FORMATS["q4_k"], GGML_FORMATS["q5_k"], large_groups:
        yield product_kernels(format, BFLOAT16, 80, "glu")[-1], 80  # Its last tiling.
    for tokens in 1, 4, 8, 16:
        work = Work(GGML_FORMATS["q4_1"], FLOAT16, tokens, 0, 0, XSource.SCATTERED)
        yield matvec.kernel([work], CARDS[90]), 90


def of_experts():
    """All that a layer in q4_k needs on an H100, and the smaller kernels elsewhere."""
    for use in "gate and up of experts", "down of experts":
        yield from ((k, 90) for k in product_kernels(GGML_FORMATS["q4_k"], BFLOAT16, 90, use))
    yield from ((k, 90) for k in chosen_kernels(GGML_FORMATS["q4_k"], BFLOAT16, 90, [1, 4, 8]))
    for card, format, dtype in (90, MXFP4, BFLOAT16), (86, GGML_FORMATS["q6_k"], FLOAT32):
        facts, router = CARDS[card], "DenseRouter<F32>, F32"
        yield from ((k, card) for k in chosen_kernels(format, dtype, card, [4]))
        names = {
            f"route<BF16, {router}, 1, 1, 12, 32, {facts.card}>": "route",
            f"route<F32, {router}, 2, 1, 4, 32, {facts.card}>": "route",
            f"route<F32, TiledRouter<F16>, F32, 4, 2, 4, 32, {facts.card}>": "route",
            f"find_logits<F32, {router}, {facts.card}>": "route_many",
            f"choose_experts<F32, 32, {facts.card}>": "route_many",
        }
        yield from ((Kernel(f"experts/{file}.cuh", name), card) for name, file in names.items())
        yield mixture.combining_kernel(FLOAT32, BFLOAT16, facts), card


def of_models():
    """Attention and sampling, and the steps of a Q4_K_M file that come nearest to spilling."""
    for tokens in 1, 2, 4:
        q = Work(GGML_FORMATS["q4_k"], BFLOAT16, tokens, 0, 0, result=FLOAT32, is_invariant=True)
        q = q._replace(norms=True) if tokens <= 2 else q._replace(x_source=XSource.NORMED)
        yield matvec.kernel([q, q._replace(format=GGML_FORMATS["q6_k"])], CARDS[90]), 90
        yield matvec.kernel([q._replace(store=Store.GATED, result=BFLOAT16)], CARDS[90]), 90
    types = [(FLOAT32, BFLOAT16, False), (BFLOAT16, BFLOAT16, False), (FLOAT16, FLOAT32, True)]
    types = itertools.cycle(types)
    for card, facts in CARDS.items():
        yield from ((kernel, card) for kernel in sampling.kernels(facts))
        yield blend.kernel("F32, F32, BF16", 8192, facts), card
        yield from of_delta(128, 128, card)
        for head in PADDED_HEADS:
            yield from of_attention(head, *next(types), card)


def of_delta(key_size, value_size, card):
    layout = DeltaLayout(1, 1, key_size, value_size, 4, is_tiled=True)
    return [(kernel, card) for kernel in delta_kernels(layout, CARDS[card])]


def of_attention(head, dtype, result, is_gated, card):
    work = AttentionWork(CacheLayout(1, 1, head, 1), 1, 1, 1, dtype, result, is_gated)
    return [(kernel, card) for kernel in attention_kernels(work, CARDS[card])]


def covering_set():
    """Every kernel template, card, dtype and token count, over formats of every kind."""
    every = all_formats()
    formats, chosen = itertools.cycle(every[:10] + every[10::5]), []
    mixed = "linear", [GGML_FORMATS["q6_k"]]
    uses = itertools.cycle([["linear"], ["glu"], ["linear"], ["gate and up of experts"], mixed])
    for turn, (card, dtype) in enumerate(itertools.product(CARDS, DTYPES)):
        for index in range(len(product_kernels(every[0], dtype, card))):
            if card == 90 or (index + turn) % 2:
                kernels = product_kernels(next(formats), dtype, card, *next(uses))
                chosen.append((kernels[index % len(kernels)], card))
    uses = itertools.cycle(["norm", "activation", "norm and act-order", "linear", "experts"])
    rarer = itertools.cycle([*FLOAT_FORMATS.values(), every[5]])
    for turn in range(20):
        card, dtype = [90, 86, 90, 120][turn % 4], DTYPES[turn // 2 % 3]
        kernels = product_kernels(next(rarer), dtype, card, next(uses))
        chosen.append((kernels[turn * 7 % len(kernels)], card))
    others = [tiled.TILE, tiled.UNTILE, MOMENTS, SPIN]
    others += [Kernel("utility/staging.cuh", n) for n in ("copy<u16>", "copy<u32>", "split<F32>")]
    others += [Kernel("utility/reorder.cuh", "reorder<Ampere>"), *grouping.kernels(CARDS[80])]
    others.append(gemm_kernels.adding_kernel(Work(every[0], FLOAT32, 0, 0, 0, store=Store.GATED)))
    for dtype in DTYPES:
        others.append(Kernel("utility/gate.cuh", f"gate<{number(dtype)}>"))
        defers = str(dtype == BFLOAT16).lower()
        others.append(
            Kernel("utility/normalize.cuh", f"normalize<{number(dtype)}, Ampere, {defers}>")
        )
        others.append(dequantize_kernel(next(rarer if dtype == FLOAT16 else formats), dtype))
    return [*chosen, *nearest_to_spilling(), *zip(others, itertools.cycle(CARDS))]


def sampled():
    """The kernels of every kind, for every card."""
    return list(dict.fromkeys([*covering_set(), *of_models(), *of_experts()]))


def for_the_suite():
    """A card of each generation gets its whole sample. The other cards run the same source, so
    they get one kernel of each header, and those nearest to spilling. `make spills` has the rest.
    """
    chosen = {
        (kernel if card in (86, 90, 120) else kernel.header, card): (kernel, card)
        for kernel, card in sampled()
    }
    return list(dict.fromkeys([*chosen.values(), *nearest_to_spilling()]))


def local_bytes(job):
    return compile_kernel(*job).local_bytes


def main():
    """Arguments choose cards, such as 80 90."""
    cards = [int(argument) for argument in sys.argv[1:]] or CARDS
    jobs = {(kernel, card): None for kernel, card in sampled() if card in cards}
    for card, format, dtype in itertools.product(
        cards, [*all_formats(), *FLOAT_FORMATS.values()], DTYPES
    ):
        kernels = [k for name in USES for k in product_kernels(format, dtype, card, name)]
        kernels += [dequantize_kernel(format, dtype), *chosen_kernels(format, dtype, card)]
        jobs |= {(kernel, card): None for kernel in kernels}
    for card, *sizes in itertools.product(cards, SIZES, SIZES):
        jobs |= dict.fromkeys(of_delta(*sizes, card))
    spilled = 0
    with ProcessPoolExecutor() as pool:
        results = zip(jobs, pool.map(local_bytes, jobs), strict=True)
        for (kernel, card), size in track(results, total=len(jobs), description="Compiling"):
            if size:
                print(f"sm_{card} {kernel.name}: {size} bytes of local memory")
                spilled += 1
    print(f"{spilled} of {len(jobs)} instantiations spill")
    return bool(spilled)


if __name__ == "__main__":
    sys.exit(main())
