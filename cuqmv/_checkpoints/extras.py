"""Packages that only the extra `models` installs."""

import importlib
from types import ModuleType


def import_from_extra(name: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise RuntimeError(
            f"{purpose} needs the package {error.name}; install cuqmv with the extra, cuqmv[models]"
        ) from error
