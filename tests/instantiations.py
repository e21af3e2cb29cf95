"""Kernel instantiations, and a sweep for spills over all of them: python -m tests.instantiations"""

import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

from rich.progress import track

import cuqmv
from cuqmv import _plan, _rows, _tiled
from cuqmv._devices import Facts
from cuqmv._formats import GGML_FORMATS, GROUP_SIZES, Format, Integers, Stepped
from tests.nvrtc import compile_kernel
from tests.support import DTYPES, SCHEMES, WIDTHS, pack_arguments

CARDS = {
    80: Facts(80, 108, 163 << 10, overlap=True, wgmma=False),
    86: Facts(86, 84, 99 << 10, overlap=True, wgmma=False),
    89: Facts(89, 128, 99 << 10, overlap=True, wgmma=False),
    90: Facts(90, 132, 227 << 10, overlap=True, wgmma=True),
    100: Facts(100, 148, 227 << 10, overlap=True, wgmma=False),
    120: Facts(120, 170, 99 << 10, overlap=True, wgmma=False),
}


def all_formats():
    two_level = Stepped(Integers(8))
    formats = [*GGML_FORMATS.values()]
    formats += [Format(f"int{bits}", bits, 32, two_level, two_level) for bits in (4, 5)]
    for bits, group_size, scheme in itertools.product(WIDTHS, GROUP_SIZES, SCHEMES):
        formats.append(
            cuqmv.pack(**pack_arguments(16, 256, bits, group_size, scheme))._stored.format
        )
    return formats


def product_kernels(format, dtype, card):
    return _plan.kernels(format, dtype, 1 << 30, CARDS[card])


def covering_set():
    """Every kernel template, card, dtype and token count, over formats of every kind."""
    formats = itertools.cycle(all_formats()[:10] + all_formats()[10::5])
    chosen = []
    for turn, (card, dtype) in enumerate(itertools.product(CARDS, DTYPES)):
        count = len(product_kernels(next(formats), dtype, card))
        for index in range(count):
            if card == 90 or (index + turn) % 2:
                chosen.append((product_kernels(next(formats), dtype, card)[index], card))
    others = [_tiled.TILE, _tiled.UNTILE]
    for dtype in DTYPES:
        others += [_rows.staging_kernel(name, dtype) for name in ("stage", "unstage")]
        others.append(_tiled.dequantize_kernel(next(formats), dtype))
    return chosen + list(zip(others, itertools.cycle(CARDS)))


def local_bytes(job):
    return compile_kernel(*job).local_bytes


def main():
    """Arguments choose cards, such as 80 90."""
    cards = [int(argument) for argument in sys.argv[1:]] or CARDS
    jobs = {}
    for card, format, dtype in itertools.product(cards, all_formats(), DTYPES):
        kernels = *product_kernels(format, dtype, card), _tiled.dequantize_kernel(format, dtype)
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
