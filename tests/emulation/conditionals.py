"""The driver's calls for conditional nodes, as of CUDA 12.4. They exist once a test has raised the driver's `version`.

A graph here is a chain. NVIDIA's would run nodes at once that do not depend on each other, and this refuses those.
"""

import ctypes
from ctypes import c_int as Int
from ctypes import c_uint as Unsigned
from ctypes import c_uint64 as Word

from emulation.hardware import CAPTURE_UNSUPPORTED, INVALID_CONTEXT, NOT_SUPPORTED, Graph, require

FIRST_VERSIONS = dict.fromkeys(
    [
        b"cuGraphConditionalHandleCreate",
        b"cuGraphAddNode",
        b"cuStreamBeginCaptureToGraph",
        b"cuStreamUpdateCaptureDependencies",
    ],
    12_030,
)
"""Of the signatures below, by `cudaTypedefs.h`."""
_ILLEGAL_STATE, _LAUNCH_TIMEOUT, _LAUNCH_FAILED = 401, 702, 719
_IF, _WHILE = range(2)
_MOST_ITERATIONS = 10_000


class Condition(ctypes.Structure):
    """As in `machine.c`. Without a default, its value at the start of a launch is undefined."""

    _fields_ = (("gpu", Unsigned), ("is_set", Unsigned), ("value", Unsigned))
    node = None


class Node:
    def __init__(self, condition, is_loop, body):
        self.condition, self.is_loop, self.body, self.is_followed = condition, is_loop, body, False
        self.bodies = Word(body.handle)

    def __call__(self):
        for _ in range(_MOST_ITERATIONS):
            require(self.condition.is_set, _LAUNCH_FAILED)
            if not self.condition.value:
                return
            for action in self.body.nodes:
                action()
            if not self.is_loop:
                return
        require(False, _LAUNCH_TIMEOUT)


def family(graph):
    """A graph and all the bodies in it."""
    yield graph
    for node in graph.nodes:
        if isinstance(node, Node):
            yield from family(node.body)


def last_node(graph):
    return [graph.handle << 32 | len(graph.nodes)] if graph.nodes else []


def nodes_at(address, count):
    require(address or not count)
    return list((Word * count).from_address(address)) if count else []


class ConditionalNodes:
    def cuGraphConditionalHandleCreate(
        self, made: Word, graph: Word, context: Word, default: Unsigned, flags: Unsigned
    ):
        require(flags in (0, 1) and context in self.contexts)
        condition = Condition()
        condition.owner, condition.default = self.objects[context], default if flags else None
        self.find(graph, "nodes").conditions[ctypes.addressof(condition)] = condition
        Word.from_address(made).value = ctypes.addressof(condition)

    def cuGraphAddNode(self, made: Word, handle: Word, earlier: Word, edges: Word, count: Word, address: Word):
        """NVIDIA's own bindings say where the fields lie."""
        from cuda.bindings.driver import CUgraphNodeParams, CUgraphNodeType

        graph, parameters = self.find(handle, "nodes"), CUgraphNodeParams(_ptr=address)
        given, content = parameters.conditional, ctypes.string_at(address, 256)
        require(parameters.type == CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL, NOT_SUPPORTED)
        require(not any(content[4:16] + content[48:]) and int(given.type) in (_IF, _WHILE) and given.size == 1)
        require(not edges and nodes_at(earlier, count) == last_node(graph), NOT_SUPPORTED)
        require(graph.parent is None or self.version >= 12_040, NOT_SUPPORTED)
        condition = graph.conditions.get(int(given.handle))
        require(condition is not None and condition.node is None)
        require(self.objects.get(int(given.ctx)) is condition.owner, INVALID_CONTEXT)
        body = Graph(None)
        body.handle, body.parent, body.gpu = self.new(body), handle, condition.owner
        graph.nodes.append(node := Node(condition, int(given.type) == _WHILE, body))
        condition.node = last_node(graph)[0]
        Word.from_address(address + 32).value = ctypes.addressof(node.bodies)
        Word.from_address(made).value = condition.node
        require(int(given.phGraph_out[0]) == body.handle)

    def cuStreamBeginCaptureToGraph(self, handle: Word, into: Word, earlier: Word, edges: Word, count: Word, mode: Int):
        require(handle > 1, CAPTURE_UNSUPPORTED)
        graph, stream = self.find(into, "nodes"), self.stream(handle)
        require(0 <= mode <= 2 and graph not in self.captures() and (graph.parent is None or graph.gpu is stream.gpu))
        require(not edges and nodes_at(earlier, count) == last_node(graph), NOT_SUPPORTED)
        graph.mode, stream.captured = mode, graph

    def cuStreamUpdateCaptureDependencies(self, handle: Word, nodes: Word, edges: Word, count: Word, flags: Unsigned):
        graph = self.stream(handle, may_capture=True).captured
        require(graph is not None, _ILLEGAL_STATE)
        require(flags in (0, 1))
        require(not edges and nodes_at(nodes, count) == last_node(graph), NOT_SUPPORTED)
        graph.nodes[-1].is_followed = True

    def give_dependencies(self, graph, nodes, count):
        graph.dependencies = (Word * 1)(*last_node(graph))
        for address, value in ((nodes, ctypes.addressof(graph.dependencies)), (count, len(last_node(graph)))):
            if address:
                Word.from_address(address).value = value

    def actions_of(self, graph):
        """What a launch does, if the graph can be instantiated."""
        graphs = list(family(graph))
        conditions = [condition for each in graphs for condition in each.conditions.values()]
        require(graph.parent is None and not any(each.is_spoiled or each in self.captures() for each in graphs))
        if not conditions:
            return graph.nodes
        require(graph.executable not in self.objects and all(condition.node for condition in conditions))
        nodes = [node for each in graphs for node in each.nodes if isinstance(node, Node)]
        require(all(node.is_followed for node in nodes), NOT_SUPPORTED)

        def start():
            for each in conditions:
                each.gpu, each.is_set, each.value = each.owner.ordinal + 1, each.default is not None, each.default or 0

        def end():
            for each in conditions:
                each.gpu = 0

        return [start, *graph.nodes, end]

    def forget(self, graph):
        for each in family(graph):
            del self.objects[each.handle]
