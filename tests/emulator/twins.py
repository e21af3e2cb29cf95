"""C++ assertions that the host's structs and constants are those of the kernels."""

import ctypes
import re

import cuqmv.models  # noqa: F401  (Importing it declares every twin.)
from cuqmv._runtime.structs import CONSTANTS, TWINS

# What __builtin_classify_type gives: integers and enums, pointers, floats, structs and arrays.
KINDS = {
    ctypes.c_int32: (1, 3),
    ctypes.c_int64: (1, 3),
    ctypes.c_void_p: (5,),
    ctypes.c_float: (8,),
}


def declares(source, name):
    return re.search(rf"(struct|class|enum|\)|constexpr \w+) {name} [{{:=]", source)


def subject(expression):
    """The name that must be declared for a constant's expression to mean anything."""
    return re.match(r"(?:sizeof\()?(\w+)", expression)[1]


def assertions(source):
    lines = [
        f'static_assert(int({expression}) == {value}, "the host has {expression} = {value}");'
        for expression, value in sorted(CONSTANTS.items())
        if declares(source, subject(expression))
    ]
    for name, twin in sorted(TWINS.items()):
        if declares(source, name):
            lines += _for_struct(name, twin)
    return "\n".join(["", *lines, ""])


def _for_struct(name, twin):
    members = [(member, kind) for member, kind in twin._fields_ if member != "_padding"]
    # This compiles only if the numbers of members are equal.
    yield f"inline void count({name} all) {{ auto [{', '.join(m for m, _ in members)}] = all; }}"
    yield f'static_assert(sizeof({name}) == {ctypes.sizeof(twin)}, "the size of {name} differs");'
    for member, kind in members:
        own, field = f"(({name}*)0)->{member}", getattr(twin, member)
        tests = [f"__builtin_offsetof({name}, {member}) == {field.offset}"]
        tests.append(f"sizeof({own}) == {field.size}")
        if kind in KINDS:
            tests.append(
                f"({' || '.join(f'__builtin_classify_type({own}) == {k}' for k in KINDS[kind])})"
            )
        yield f'static_assert({" && ".join(tests)}, "{name}::{member} differs from its twin");'
