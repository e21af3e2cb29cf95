"""Running jobs in other processes. A kernel that faults spoils its process's CUDA context, and one
that hangs cannot be interrupted, so a worker whose job has failed is replaced."""

import multiprocessing
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Failure(NamedTuple):
    reason: str


def run_jobs(
    jobs: Sequence[Callable[[], Result]], processes: int, seconds: float
) -> Iterator[tuple[int, Result | Failure]]:
    """Each job's index and result, as they finish. A job may take so many seconds."""
    waiting = deque(enumerate(jobs))
    idle: list[_Worker] = []
    busy: dict[_Worker, tuple[int, float]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < processes:
                worker, (index, job) = idle.pop() if idle else _Worker(), waiting.popleft()
                busy[worker] = index, time.monotonic() + seconds
                worker.pipe.send(job)
            ready = wait([worker.pipe for worker in busy], timeout=0.5)
            for worker, (index, deadline) in list(busy.items()):
                if worker.pipe in ready:
                    result = worker.receive()
                elif time.monotonic() > deadline:
                    result = Failure(f"no answer within {seconds:g} s")
                else:
                    continue
                del busy[worker]
                if isinstance(result, Failure):
                    worker.stop()
                else:
                    idle.append(worker)
                yield index, result
    finally:
        for worker in *idle, *busy:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end,), daemon=True)
        self._process.start()
        other_end.close()  # So that the pipe ends when the process does.

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return Failure(f"its process ended with status {self._process.exitcode}")

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)
        self.pipe.close()


def _serve(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops it.
    while True:
        job = pipe.recv()
        try:
            pipe.send(job())
        except Exception as error:
            pipe.send(Failure(f"{type(error).__name__}: {error}"))
