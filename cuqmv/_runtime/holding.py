"""Keeping arrays alive for as long as queued work uses them, and no longer."""

import atexit
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from cuqmv._runtime.driver import despite_capture


class Holder:
    """A thread of its own lets go of the arrays, since the caller may never call again."""

    def __init__(
        self, current: Callable[[], AbstractContextManager[Any]], polling_seconds: float
    ) -> None:
        """`current` gives the GPU's context. Without it the thread would create the first GPU's."""
        self._current, self._polling_seconds = current, polling_seconds
        self._held: list[tuple[Any, Sequence[Any]]] = []
        self._lock = threading.Lock()
        self._has_work, self._is_ending = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def hold(self, arrays: Sequence[Any], event: Any) -> None:
        """Keeps the arrays and the event until `event.done`."""
        with self._lock:
            self._held.append((event, arrays))
            self._has_work.set()
            if self._thread is None:
                self._thread = threading.Thread(target=self._watch, name="cuqmv", daemon=True)
                self._thread.start()
                atexit.register(self._end, self._thread)

    def _watch(self) -> None:
        with self._current(), despite_capture():
            while self._has_work.wait() and not self._is_ending.wait(self._polling_seconds):
                self.let_go()

    def let_go(self) -> None:
        with self._lock:
            held, self._held = self._held, []
            self._has_work.clear()
        # Outside the lock, since dropping an array can run any code.
        waiting = [entry for entry in held if not entry[0].done]
        with self._lock:
            self._held += waiting
            if self._held:
                self._has_work.set()

    def _end(self, thread: threading.Thread) -> None:
        """The thread must not be inside the driver while the process unloads it."""
        self._is_ending.set()
        while thread.is_alive():
            self._has_work.set()
            thread.join(self._polling_seconds)
