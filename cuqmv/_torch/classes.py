"""Giving a finished module new behaviour, while it stays an instance of its own class."""

from functools import cache
from typing import Any


def mix_in(module: Any, mixin: type, *, beneath: bool = False) -> None:
    """The mixin overrides the module's class, or with `beneath` only their common base."""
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
    """pickle cannot find such a class by its name."""
    return _new, module._recipe, module.__getstate__()


def _new(*recipe: Any) -> Any:
    return object.__new__(_mixed(*recipe))
