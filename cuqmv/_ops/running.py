"""The long way of a call: take views, check them, make the results, and run on the device."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from cuqmv._arrays import DType, Shape
from cuqmv._backends.gpu.launcher import Launcher
from cuqmv._backends.gpu.replay import Replay, Replays, keep
from cuqmv._backends.operations.base import Operation
from cuqmv._interop.caller import Caller
from cuqmv._interop.memory import making_room
from cuqmv._runtime.device import Device, Gpu

_Operation = TypeVar("_Operation", bound=Operation)


class Results(NamedTuple):
    """What a call's checks say of its results."""

    shapes: Sequence[Shape]
    dtypes: Sequence[DType]


class Home(NamedTuple):
    """What a call belongs to. It decides the device, and keeps the call's launcher for a replay."""

    device: Device | None
    replays: Replays
    options: Hashable  # They stand for all the arguments that are no arrays.
    owner: str = "the weight"


@making_room
def run(given: _Operation, check: Callable[[_Operation], Results], home: Home) -> list[Any]:
    """`given` has the caller's arrays, with None for a result that is to be made.

    The results come from the library of its first input. `check` gets the record with views.
    """
    lead, name = next(iter(given.INPUTS.items()))
    with Caller(getattr(given, lead), name, home.device, home.owner) as caller:
        op = given.with_inputs(caller.view)
        brought = tuple(caller.optional(y, "out") for y in given.results)
        shapes, dtypes = check(replace(op, results=brought))
        outs = list(zip(given.results, shapes, dtypes, strict=True))
        op = replace(op, results=tuple(caller.result(*out) for out in outs))

        launcher = run_views(op, caller, given)
        if launcher and caller.framework.direct:
            allocators = [
                caller.allocator(s, dtype) if out is None else None for out, s, dtype in outs
            ]
            made = Replay(launcher, caller.framework, caller.guests, allocators)
            keep(home.replays, home.options, list(given.arrays.values()), made)
        return [caller.give(y) for y in op.results]


def run_views(op: Operation, caller: Caller, given: Operation | None = None) -> Launcher | None:
    """Gives the launcher, if there was work for a GPU. `given` has the arrays behind the views."""
    if not op.results[0].size:
        return None
    if not isinstance(gpu := caller.device, Gpu):
        op.run_on_cpu()
        return None
    brought = [slot for slot, out in given.outputs.items() if out is not None] if given else []
    launcher, stream = Launcher(gpu, op, brought, caller.scratch_allocator()), gpu.stream()
    if is_captured := gpu.is_capturing(stream):
        inputs = (given or op).inputs.values()
        launcher.keep_for_graph([*inputs, *map(caller.owner_of, op.results)], stream)
    addresses = [0 if array is None else gpu.address(array) for array in op.arrays.values()]
    launcher.run(addresses, stream, is_captured)
    return launcher
