"""Python twins of the kernels' structs and constants.

The emulator's build asserts that each twin has the members of its C++ struct, with the same names,
offsets, sizes and kinds, and that each constant has the same value.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, TypeAlias, TypeVar, get_args

Address: TypeAlias = Annotated[int, ctypes.c_void_p]
Int: TypeAlias = Annotated[int, ctypes.c_int32]
Long: TypeAlias = Annotated[int, ctypes.c_int64]
Float: TypeAlias = Annotated[float, ctypes.c_float]

TWINS: dict[str, type["Struct"]] = {}
CONSTANTS: dict[str, int] = {}  # By their C++ expressions.

_T = TypeVar("_T")


class Struct(ctypes.Structure):
    __slots__ = ()  # So that a misspelt member is an error.


def twin(alignment: int = 1) -> Callable[[type[_T]], type[_T]]:
    """Makes a class's annotations the members of a struct. Those left out of a call are zero."""

    def build(declared: type[_T]) -> Any:
        members = [
            (name, get_args(hint)[1] if get_args(hint) else hint)
            for name, hint in declared.__annotations__.items()
        ]
        TWINS[declared.__name__] = make_struct(declared.__name__, members, alignment)
        return TWINS[declared.__name__]

    return build


def make_struct(name: str, members: list[tuple[str, Any]], alignment: int = 1) -> type[Struct]:
    """`alignment` is that of a member, where it is more than ctypes knows."""
    made = type(name, (Struct,), {"_fields_": members, "__slots__": ()})
    if padding := -ctypes.sizeof(made) % alignment:
        return make_struct(name, [*members, ("_padding", ctypes.c_char * padding)])
    return made


def constant(expression: str, value: int) -> int:
    CONSTANTS[expression] = value
    return value


@cache
def address_offsets(kind: type) -> tuple[int, ...]:
    """Where a struct's addresses lie, at any depth."""
    return tuple(_find_addresses(kind))


def _find_addresses(kind: Any) -> Iterator[int]:
    if kind is ctypes.c_void_p:
        yield 0
    elif issubclass(kind, ctypes.Array):
        starts = range(0, ctypes.sizeof(kind), ctypes.sizeof(kind._type_))
        yield from (start + at for start in starts for at in address_offsets(kind._type_))
    elif issubclass(kind, Struct):
        for name, member, *_ in kind._fields_:
            yield from (getattr(kind, name).offset + at for at in address_offsets(member))
