"""Giving a finished module new behaviour, while it stays an instance of its own class."""

from functools import cache
from typing import Any


def mix_in(module: Any, mixin: type, *, beneath: bool = False) -> None:
    """Gives the module a class that derives from both its own and the mixin.

    The mixin's methods come first. With `beneath`, the methods of the module's own class do, and
    the mixin overrides only the base class that the two share.
    """
    module.__class__ = _mixed(module.__class__, mixin, beneath)


def unmix(module: Any) -> None:
    module.__class__ = type(module)._recipe[0]


@cache
def _mixed(own: type, mixin: type, beneath: bool) -> type:
    if issubclass(mixin, own):
        return mixin
    members = {"__module__": own.__module__, "__qualname__": own.__qualname__}
    members |= {"_recipe": (own, mixin, beneath), "__reduce_ex__": _reduce}  # type: ignore[dict-item]
    return type(own.__name__, (own, mixin) if beneath else (mixin, own), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    """pickle cannot find a mixed class by its name, so it stores how to make the class again."""
    return _new, module._recipe, module.__getstate__()


def _new(*recipe: Any) -> Any:
    return object.__new__(_mixed(*recipe))
