"""The cases of `cuqmv check`, and what each must reach.

Compiling takes most of the time, so formats, types and sizes take turns instead of being crossed.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

import cuqmv
from cuqmv._cli import check_files as files
from cuqmv._cli import check_products as products
from cuqmv._cli.check_products import Pair, Target, on_host

_PROMISED_DB = {"bfloat16": 50, "float16": 60, "float32": 60}
_ROUNDED_AGAIN_DB = 42  # In bfloat16, with a normed x or hidden activations that are rounded too.
_ROW_SLACK_DB = 6  # A row has fewer elements, and so a less steady SNR.

# Tokens and a type for each of the matvec's kernels.
_MATVECS = [(1, bfloat16), (2, np.float16), (3, bfloat16), (4, np.float16), (7, bfloat16)]
_MATVECS += [(13, np.float16), (1, np.float32), (16, bfloat16), (5, np.float32)]
# With N too. Narrow weights get split-K, and wide ones the large output tiles.
_GEMMS = [(24, bfloat16, 300), (60, np.float16, 1100), (90, bfloat16, 9000), (20, np.float32, 1100)]
_GEMMS += [(125, np.float16, 9000), (150, bfloat16, 16000), (380, np.float16, 8000)]
_GEMMS += [(440, bfloat16, 8000), (1000, bfloat16, 8000), (200, np.float32, 4200)]


class Case(NamedTuple):
    kind: str
    name: str
    compute: Callable[[Target], Pair]
    least_db: float

    def run(self, on: Target) -> float:
        """The SNR. It raises if that is too low."""
        return judge(*self.compute(on), self.least_db)


def judge(actual: object, expected: object, least_db: float) -> float:
    """Each row is judged too, since a whole matrix hides a few wrong elements."""
    found, wanted = np.atleast_2d(on_host(actual), on_host(expected))
    cuqmv.testing.assert_snr(found, wanted, least_db)
    for index, rows in enumerate(zip(found, wanted, strict=True)):
        if (snr := cuqmv.testing.snr_db(*rows)) < (least := least_db - _ROW_SLACK_DB):
            raise AssertionError(f"row {index} has {snr:.2f} dB; it must have at least {least}")
    return cuqmv.testing.snr_db(found, wanted)


def list_cases() -> list[Case]:
    """The slowest come first, so that the workers end together."""
    return [*_whole_tasks(), *_operations(), *_formats()]


def _whole_tasks() -> Iterator[Case]:
    yield Case("quantize", "int4", products.quantizing, 18)
    yield Case("model", "norms after a branch", files.gemma, 30)
    yield Case("model", "heads of 128", partial(files.logits, head=128), 30)
    yield Case("model", "a gated delta net", files.delta_net, 30)
    for size in 64, 128, 256, 512:
        yield Case("attention", f"heads of {size}", partial(products.attention, size=size), 46)
    for top_k, top_p in (20, 0.8), (None, 1):
        compute = partial(files.sampling, top_k=top_k, top_p=top_p)
        yield Case("sampling", f"top_k = {top_k}, top_p = {top_p}", compute, math.inf)
    compute = partial(files.sampling, speculate=3, presence_penalty=-6.0, min_p=0.01)
    yield Case("sampling", "drafts and a penalty", compute, math.inf)


def _operations() -> Iterator[Case]:
    """Each through the matvec and the GEMM. Experts take the GEMM only with many tokens."""
    kinds: list[tuple[str, Callable[..., Pair], int, float]] = [
        ("norm, bias, residual", products.options, 40, _ROUNDED_AGAIN_DB),
        ("strides", products.strides, 40, 50),
        ("invariance", products.invariance, 40, math.inf),
        ("fuse", products.fused, 40, 50),
        ("glu", partial(products.gated, up_format="q4_k"), 40, _ROUNDED_AGAIN_DB),
        ("glu of two formats", partial(products.gated, up_format="q6_k"), 40, _ROUNDED_AGAIN_DB),
        ("act-order", files.act_order, 40, 50),
        ("FP8", files.fp8, 90, 50),
        ("gather_linear", partial(products.gathered, n=520), 600, 50),
        ("moe", products.mixture, 600, _ROUNDED_AGAIN_DB),
        ("route", products.routing, 70, 50),
    ]
    for kind, compute, many, least_db in kinds:
        for tokens in 3, many:
            yield Case(kind, f"M = {tokens}", partial(compute, tokens=tokens), least_db)
    yield Case("norm", "M = 1", partial(products.options, tokens=1), _ROUNDED_AGAIN_DB)
    # On an H100, this weight has a few more output tiles than there are SMs.
    compute = partial(products.product, format="q4_k", dtype=bfloat16, tokens=24, n=34816)
    yield Case("stream-K", "M = 24", compute, 50)
    # Large experts with a few tokens each take the grouped matvec.
    yield Case("gather_linear", "M = 24", partial(products.gathered, tokens=24, n=4200), 50)


def _formats() -> Iterator[Case]:
    for format, few, many in zip(cuqmv.FORMATS, cycle(_MATVECS), cycle(_GEMMS)):
        for kind, (tokens, dtype, n) in ("matvec", (*few, 4200)), ("GEMM", many):
            type = np.dtype(dtype).name
            compute = partial(products.product, format=format, dtype=dtype, tokens=tokens, n=n)
            yield Case(
                kind, f"{format}, {type} x, M = {tokens}, N = {n}", compute, _PROMISED_DB[type]
            )
        yield Case("take", format, partial(products.rows, format=format), math.inf)
