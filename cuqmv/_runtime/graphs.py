"""Launching into a graph that is being captured, where the kernel before a launch can be seen.

Another library's kernel need not know of PDL. The graph's edge from it is made to fire once all its
blocks have started, so that a product fetches its weights while that kernel runs.

Matvecs that take turns need one block of each on every SM. After one of their own kind they get
that. After any other kernel, which may stand on some SMs and not on others, two blocks could pile
up on one SM and halve its speed. So there a matvec asks for just over half of the shared memory.
"""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from cuqmv._runtime.driver import check
from cuqmv._runtime.jit import Launch

# CUDA 13 dropped the suffixes of the forms that know of edges.
_capture_info = getattr(driver, "cuStreamGetCaptureInfo_v3", driver.cuStreamGetCaptureInfo)
_set_dependencies = getattr(
    driver, "cuStreamUpdateCaptureDependencies_v2", driver.cuStreamUpdateCaptureDependencies
)
_EDGES_SINCE = 12030  # The driver's version.
_MOST_STREAMS = 256

# By stream, for the last of these launches: its capture and its node, and whether it takes turns.
_latest: dict[int, tuple[list[tuple[int, int]], bool]] = {}


def capture(launch: Launch, stream: int, start: Callable[[Launch], None]) -> None:
    """For a launch with PDL. `start` puts it on the stream."""
    if driver.cuDriverGetVersion()[1] < _EDGES_SINCE:
        start(launch)
        return
    before = _leaves(stream)
    own, own_takes_turns = _latest.get(stream, ([], False))
    if before != own and len(before) == 1 and _start_with(before[0][1], stream):
        launch = launch._replace(pdl=False)  # The edge says so instead.
    if launch.sole_shared_bytes and before and not (before == own and own_takes_turns):
        launch = launch._replace(shared_bytes=launch.sole_shared_bytes)
    start(launch)
    if len(_latest) >= _MOST_STREAMS:
        _latest.clear()
    _latest[stream] = _leaves(stream), launch.sole_shared_bytes > 0


def find_capture(stream: int) -> tuple[int, Any]:
    """The number and the graph of the capture that the stream is in."""
    error, _, number, graph, *_ = _capture_info(stream)
    check(error, _capture_info)
    return int(number), graph


def _leaves(stream: int) -> list[tuple[int, int]]:
    """The nodes that the stream's next one will depend on, each behind its capture's number."""
    error, _, number, _, nodes, *_ = _capture_info(stream)
    return [] if error else [(int(number), int(node)) for node in nodes]


def _start_with(handle: int, stream: int) -> bool:
    """Lets the stream's next kernel start as soon as this node has, if it is a kernel."""
    node = driver.CUgraphNode(handle)
    if driver.cuGraphNodeGetType(node)[1] != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return False
    edge = driver.CUgraphEdgeData()
    edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER
    edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    flags = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    return not _set_dependencies(stream, [node], [edge], 1, int(flags))[0]
