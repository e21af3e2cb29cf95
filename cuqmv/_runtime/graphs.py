"""Launches in CUDA graphs, where the kernel before a launch can be seen.

Another library's kernel need not know of PDL. The graph's edge from it is made to fire once all its
blocks have started, so that a product fetches its weights while that kernel runs.

Matvecs that take turns need one block of each on every SM. After one of their own kind they get
that. After any other kernel, which may stand on some SMs and not on others, two blocks could pile
up on one SM and halve its speed. So there a matvec asks for just over half of the shared memory.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from cuda.bindings import driver

from cuqmv._runtime.driver import call, check, despite_capture
from cuqmv._runtime.jit import Launch
from cuqmv._runtime.structs import Struct

_EDGES_SINCE = 12030  # The first driver whose graphs' edges have a type and a port.
_MOST_STREAMS = 256

# By stream, for the last of these launches: its capture and its node, and whether it takes turns.
_latest: dict[int, tuple[list[tuple[int, int]], bool]] = {}


@cache
def _has_edges() -> bool:
    return bool(driver.cuDriverGetVersion()[1] >= _EDGES_SINCE)


def _newest(name: str, suffix: str) -> Any:
    """In CUDA 12 the form that knows of edges has a suffix, and older drivers lack that form."""
    return getattr(driver, name + suffix if _has_edges() else name, getattr(driver, name))


def _edge(port: int) -> Any:
    edge = driver.CUgraphEdgeData()
    edge.from_port = port
    edge.type = int(driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    return edge


def _placed(launch: Launch, follows_a_turn: bool) -> Launch:
    if launch.sole_shared_bytes and not follows_a_turn:
        return launch._replace(shared_bytes=launch.sole_shared_bytes)
    return launch


# ---- Graphs that a caller captures


def capture(launch: Launch, stream: int, start: Callable[[Launch], None]) -> None:
    """For a launch with PDL. `start` puts it on the stream."""
    if not _has_edges():
        start(launch)
        return
    before = _leaves(stream)
    own, own_takes_turns = _latest.get(stream, ([], False))
    if before != own and len(before) == 1 and _start_with(before[0][1], stream):
        launch = launch._replace(pdl=False)  # The edge says so instead.
    start(_placed(launch, not before or (before == own and own_takes_turns)))
    if len(_latest) >= _MOST_STREAMS:
        _latest.clear()
    _latest[stream] = _leaves(stream), launch.sole_shared_bytes > 0


def find_capture(stream: int) -> tuple[int, Any]:
    """The number and the graph of the capture that the stream is in."""
    capture_info = _newest("cuStreamGetCaptureInfo", "_v3")
    error, _, number, graph, *_ = capture_info(stream)
    check(error, capture_info)
    return int(number), graph


def _leaves(stream: int) -> list[tuple[int, int]]:
    """The nodes that the stream's next one will depend on, each behind its capture's number."""
    error, _, number, _, nodes, *_ = _newest("cuStreamGetCaptureInfo", "_v3")(stream)
    return [] if error else [(int(number), int(node)) for node in nodes]


def _start_with(handle: int, stream: int) -> bool:
    """Lets the stream's next kernel start as soon as this node has, if it is a kernel."""
    node = driver.CUgraphNode(handle)
    if driver.cuGraphNodeGetType(node)[1] != driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return False
    edge = _edge(driver.CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER)
    flags = driver.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    update = _newest("cuStreamUpdateCaptureDependencies", "_v2")
    return not update(stream, [node], [edge], 1, int(flags))[0]


# ---- Graphs of the library's own


class Graph:
    """A chain of launches, built node by node.

    A capture would be spoilt by any other thread that synchronizes the device, and would make that
    thread's call fail too.
    """

    def __init__(self, launches: Iterable[tuple[Any, Launch, Struct]]) -> None:
        """Each launch comes with its compiled function and its arguments."""
        with despite_capture():
            graph = call(driver.cuGraphCreate, 0)
            try:
                _add_chain(graph, launches)
                self._executable = call(driver.cuGraphInstantiate, graph, 0)
            finally:
                driver.cuGraphDestroy(graph)
        # The driver lets launches that are in flight finish.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        call(driver.cuGraphLaunch, self._executable, stream)


def _add_chain(graph: Any, launches: Iterable[tuple[Any, Launch, Struct]]) -> None:
    last_node, last = None, None
    for function, launch, arguments in launches:
        starts_early = bool(last and launch.pdl and _has_edges())
        placed = _placed(launch, not starts_early or bool(last and last.sole_shared_bytes))
        after: list[Any] = [last_node] if last and not starts_early else []
        node = _add_node(graph, after, function, placed, arguments)
        if last and starts_early:
            port = "PROGRAMMATIC" if last.pdl else "LAUNCH_ORDER"
            edge = _edge(getattr(driver, f"CU_GRAPH_KERNEL_NODE_PORT_{port}"))
            call(_newest("cuGraphAddDependencies", "_v2"), graph, [last_node], [node], [edge], 1)
        last_node, last = node, launch


def _add_node(
    graph: Any, after: list[Any], function: Any, launch: Launch, arguments: Struct
) -> Any:
    pointers, node = ctypes.c_void_p(ctypes.addressof(arguments)), driver.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = function, ctypes.addressof(pointers)
    node.gridDimX, node.blockDimX = launch.blocks, launch.threads
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
    node.sharedMemBytes = launch.shared_bytes
    added = call(driver.cuGraphAddKernelNode, graph, after, len(after), node)
    if launch.cluster > 1:
        value = driver.CUkernelNodeAttrValue()
        value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = launch.cluster, 1, 1
        kind = driver.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        call(driver.cuGraphKernelNodeSetAttribute, added, kind, value)
    return added
