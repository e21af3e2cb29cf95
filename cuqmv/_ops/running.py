"""The long way of a call: take views, check them, make the results, and run on the device."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from cuqmv._arrays import DType, Shape
from cuqmv._backends import cpu
from cuqmv._backends.call import Call
from cuqmv._backends.gpu.program import Program
from cuqmv._backends.gpu.replay import Replay, Replays, keep
from cuqmv._interop.caller import Caller
from cuqmv._interop.memory import making_room
from cuqmv._runtime.device import Gpu
from cuqmv._weights.handle import handle


class Results(NamedTuple):
    """What a call's checks say of its results."""

    shapes: Sequence[Shape]
    dtypes: Sequence[DType]


@making_room
def run(
    given: Call, lead: str, check: Callable[[Call], Results], replays: Replays, operation: Hashable
) -> list[Any]:
    """`given` has the caller's weights and arrays, with None for a result that is to be made.

    The results come from the library of the array named `lead`. `check` gets the call with views
    of its arrays. The program is kept in `replays`, for the next call of this `operation`.
    """
    device = handle(given.weights[0]).device if given.weights else None
    with Caller(given.arrays[lead], lead, device) as caller:
        call = given.with_inputs(caller.view)
        shapes, dtypes = check(
            call._replace(results=tuple(caller.optional(y, "out") for y in given.results))
        )
        outs = list(zip(given.results, shapes, dtypes, strict=True))
        results = tuple(caller.result(*out) for out in outs)
        call = call._replace(
            weights=tuple(handle(w).stored for w in given.weights), results=results
        )

        brought = [slot for slot, out in given.outputs.items() if out is not None]
        program = run_views(call, caller, brought)
        if program and caller.framework.direct:
            allocators = [
                caller.allocator(s, dtype) if out is None else None for out, s, dtype in outs
            ]
            made = Replay(program, caller.framework, caller.guests, allocators)
            keep(replays, operation, list(given.arrays.values()), made)
        return [caller.give(y) for y in results]


def run_views(call: Call, caller: Caller, brought: Sequence[str] = ()) -> Program | None:
    """Gives the program, if there was work for a GPU."""
    if not call.results[0].size:
        return None
    if not isinstance(gpu := caller.device, Gpu):
        cpu.run(call)
        return None
    program = Program(gpu, call, brought, caller.scratch_allocator())
    addresses = [0 if array is None else gpu.address(array) for array in call.arrays.values()]
    program.run(addresses, gpu.stream())
    return program
