"""Kernel instantiations, and a sweep for spills over all of them: see `make spills`."""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

from rich.progress import track

from cuqmv import _plan
from cuqmv._arrays import FLOAT16
from cuqmv._backends.gpu import launching as _launching
from cuqmv._backends.gpu import product as _product
from cuqmv._backends.gpu import staging as _rows
from cuqmv._backends.gpu import tiled as _tiled
from cuqmv._formats.format import GGML_FORMATS, Fixed, Floats, Format
from cuqmv._quantize import search as _search
from tests.support import CARDS, DTYPES, all_formats
from tests.support.nvrtc import compile_kernel

EPILOGUES = {"Linear": {}, "Glu": {}, "Experts": {"experts": 8}}


def product_kernels(format, dtype, card, epilogue="Linear", beside=()):
    """`beside` names the formats of further segments."""
    work = _plan.Work(format, dtype, 1 << 30, 0, 0, epilogue, **EPILOGUES[epilogue])
    return _plan.kernels([work, *(work._replace(format=other) for other in beside)], CARDS[card])


def covering_set():
    """Every kernel template, card, dtype and token count, over formats of every kind."""
    every = all_formats()
    formats, chosen = itertools.cycle(every[:10] + every[10::5]), []
    mixed = "Linear", [GGML_FORMATS["q6_k"]]
    uses = itertools.cycle([["Linear"], ["Glu"], ["Linear"], ["Experts"], mixed])
    for turn, (card, dtype) in enumerate(itertools.product(CARDS, DTYPES)):
        for index in range(len(product_kernels(every[0], dtype, card))):
            if card == 90 or (index + turn) % 2:
                kernels = product_kernels(next(formats), dtype, card, *next(uses))
                chosen.append((kernels[index % len(kernels)], card))
    # Those that come nearest to spilling, where the planner's limits on registers are tested.
    float_zero = Format("int4", 4, 64, Floats(FLOAT16), Floats(FLOAT16))
    chosen += [(product_kernels(float_zero, dtype, 90, "Glu")[5], 90) for dtype in DTYPES[:2]]
    chosen.append((product_kernels(GGML_FORMATS["q6_k"], DTYPES[0], 90)[9], 90))
    small_groups = Format("int4", 4, 16, Floats(FLOAT16), Fixed(8))
    chosen.append((product_kernels(small_groups, DTYPES[0], 90)[9], 90))
    chosen += [(k, 90) for k in product_kernels(GGML_FORMATS["q6_k"], FLOAT16, 90, "Glu")[7:9]]
    for card, dtype in itertools.product((86, 89), DTYPES[:2]):
        chosen.append((product_kernels(GGML_FORMATS["q5_1"], dtype, card)[-1], card))
    others = [_tiled.TILE, _tiled.UNTILE, _product.GROUP_BY_EXPERT, _search.MOMENTS]
    others.append(_launching.reorder_kernel(CARDS[80]))
    for dtype in DTYPES:
        others += [*_rows.staging_kernels(dtype), _product.gate_kernel(dtype)]
        others.append(_tiled.dequantize_kernel(next(formats), dtype))
    return chosen + list(zip(others, itertools.cycle(CARDS)))


def local_bytes(job):
    return compile_kernel(*job).local_bytes


def main():
    """Arguments choose cards, such as 80 90."""
    cards = [int(argument) for argument in sys.argv[1:]] or CARDS
    jobs = {}
    for card, format, dtype in itertools.product(cards, all_formats(), DTYPES):
        kernels = [k for name in EPILOGUES for k in product_kernels(format, dtype, card, name)]
        kernels.append(_tiled.dequantize_kernel(format, dtype))
        jobs |= {(kernel, card): None for kernel in kernels}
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
