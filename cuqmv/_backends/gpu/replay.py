"""Calls that repeat. Checking and preparing take longer than a small kernel runs, so a weight keeps
its launchers, and a later call whose arrays differ only in address goes straight to one.
"""

from collections.abc import Callable, Hashable, Sequence
from threading import get_ident
from typing import Any, TypeAlias

from cuqmv._backends.gpu.launcher import Launcher
from cuqmv._interop.frameworks import DESCRIBERS, Framework
from cuqmv._interop.memory import is_out_of_memory

_MOST_KEPT = 64  # By one weight. Prompts come in every length.


class Replay:
    def __init__(
        self,
        launcher: Launcher,
        framework: Framework,
        guests: Sequence[Framework],
        allocators: Sequence[Callable[[], Any] | None],
    ) -> None:
        """`guests` are the other libraries with arrays in the call. There is an allocator for each
        result, or None if the caller brings it."""
        self._launcher, self._gpu, self._guests = launcher, launcher.gpu, guests
        self._stream, self._address = framework.stream, framework.address
        self._check_not_traced = framework.check_not_traced
        self._allocators = list(enumerate(allocators, start=-len(allocators)))

    def run(self, arrays: Sequence[Any], addresses: list[int]) -> list[Any] | None:
        gpu, launcher = self._gpu, self._launcher
        if gpu.facts is not launcher.facts:
            return None
        if not gpu.is_current():
            with gpu.current():
                return self.run(arrays, addresses)
        self._check_not_traced()
        stream = self._stream(gpu)
        if is_captured := stream != 0 and gpu.is_capturing(stream):
            with gpu.despite_capture():
                results = self._results(arrays, addresses)
            launcher.keep_for_graph([*arrays, *results], stream)
        else:
            results = self._results(arrays, addresses)
        if self._guests and (homes := {guest.stream(gpu) for guest in self._guests} - {stream}):
            with gpu.borrowing(stream, homes, arrays):
                launcher.run(addresses, stream, is_captured)
        else:
            launcher.run(addresses, stream, is_captured)
        return results

    def _results(self, arrays: Sequence[Any], addresses: list[int]) -> list[Any]:
        results = []
        for slot, allocate in self._allocators:
            if allocate:
                results.append(y := allocate())
                addresses[slot] = self._address(y)
            else:
                results.append(arrays[slot])
        return results


Replays: TypeAlias = dict[Hashable, Replay]


def replay(replays: Replays, options: Hashable, arrays: Sequence[Any]) -> list[Any] | None:
    """The results, or None if this call has to go the long way.

    `arrays` are in the order of Operation.arrays, and `options` stands for the other arguments.
    """
    try:
        key, addresses = _describe(options, arrays)
        found = replays[key]
    except (KeyError, TypeError, RuntimeError):  # Whatever is wrong, the long way says so.
        return None
    try:
        return found.run(arrays, addresses)
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):  # Nothing was launched yet, and the long way makes room.
            return None
        raise


def keep(replays: Replays, options: Hashable, arrays: Sequence[Any], made: Replay) -> None:
    try:
        key, _ = _describe(options, arrays)
    except (KeyError, TypeError):  # An array of this call cannot be used by its address alone.
        return
    if len(replays) >= _MOST_KEPT:
        replays.clear()
    replays[key] = made


def _describe(options: Hashable, arrays: Sequence[Any]) -> tuple[Hashable, list[int]]:
    key: Any = options, get_ident()
    addresses = [0] * len(arrays)
    for slot, array in enumerate(arrays):
        if array is not None:
            layout, addresses[slot] = DESCRIBERS[type(array)](array)
            key += slot, layout
    return key, addresses
