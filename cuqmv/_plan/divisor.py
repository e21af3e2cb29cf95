"""Divisions that the host prepares for a kernel: see Divisor in kernels_cu/common/types.cuh."""

from cuqmv._arrays import ceil_div
from cuqmv._runtime.structs import Int, Struct, twin


@twin()
class Divisor(Struct):
    value: Int
    reciprocal: Int


def divisor(value: int) -> Divisor:
    return Divisor(value=value, reciprocal=value and ceil_div(1 << 31, value))
