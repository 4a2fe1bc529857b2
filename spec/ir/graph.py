"""The typed graph of one method, and the program that holds every method of a tree."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from isolayer.spec.errors import Line
from isolayer.spec.ir.nests import Nest
from isolayer.spec.ir.shapes import Arguments, TensorType
from isolayer.spec.ir.signatures import absent_from
from isolayer.spec.ir.sizes import Atom, Condition, Extent

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer
    from isolayer.spec.methods import Parameter
    from isolayer.spec.ops.fused_ops import FusedOp
    from isolayer.spec.ops.record import Op


@dataclass(eq=False)
class Value:
    type: TensorType
    name: str | None = None  # the variable that held it in the spec
    update: Update | None = None  # what the nodes that make it amount to


class Update(NamedTuple):
    """`base` with `values` in place of a block of its entries."""

    base: Value
    # For each axis that is cut: the block's start, as a size or a value, or a vector of indices.
    corner: Mapping[int, Value | Extent]
    values: Value


@dataclass(eq=False)
class Node:
    inputs: tuple[Any, ...]  # Values, Python numbers and Sizes
    outputs: tuple[Value, ...]
    line: Line | None

    @property
    def has_effect(self) -> bool:
        return False

    @property
    def may_have_effect(self) -> bool:
        """Also where a child has been set to another mode than its caller."""
        return self.has_effect

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """Graphs inside this node. The outer values that they use are among its inputs."""
        return ()


@dataclass(eq=False)
class Apply(Node):
    op: Op
    attributes: Mapping[str, Any]


@dataclass(eq=False)
class Draw(Apply):
    """A random op, which moves its layer's stream on."""

    layer: Layer

    @property
    def has_effect(self) -> bool:
        return True


@dataclass(eq=False)
class Fused(Node):
    """Several ops that a framework may have one call for. Its outputs are its body's results."""

    op: FusedOp
    arguments: Mapping[str, Any]  # Values and attributes
    body: Graph

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.body,)


@dataclass(eq=False)
class ControlFlow(Node):
    """A branch or a loop. Its inputs end with what its bodies use from outside."""


@dataclass(eq=False)
class Cond(ControlFlow):
    """Its first input is the flag. The branches take no arguments."""

    if_true: Graph
    if_false: Graph

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.if_true, self.if_false


@dataclass(eq=False)
class Loop(ControlFlow):
    """Its inputs and outputs start with the carries, and so do its step's."""

    step: Graph
    carries: int

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.step,)


@dataclass(eq=False)
class Scan(Loop):
    """The sequences follow the carries, and the step takes a row of each."""

    reverse: bool


@dataclass(eq=False)
class While(Loop):
    condition: Graph
    max_steps: Extent | None

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.condition, self.step


@dataclass(eq=False)
class AssociativeScan(ControlFlow):
    """`combine` takes the earlier entries of each sequence, and then the later ones.

    Their number differs from call to call. So sizes refer to its first argument, as `argument`.
    """

    combine: Graph
    axis: int
    argument: str

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.combine,)


@dataclass(eq=False)
class CustomGradient(Node):
    """`backward` takes the upstream gradient, the result and the inputs of `forward`.

    It gives a gradient for each float operand; those stand first.
    """

    name: str
    forward: Graph
    backward: Graph

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.forward, self.backward


@dataclass(eq=False)
class Boundary(Node):
    """The start or the end of a checkpoint, between which the backward pass computes again."""

    opens: bool

    @property
    def has_effect(self) -> bool:
        return True


@dataclass(eq=False)
class Constant(Node):
    array: NDArray[Any]


@dataclass(eq=False)
class Load(Node):
    layer: Layer
    field: str


@dataclass(eq=False)
class Store(Node):
    layer: Layer
    field: str

    @property
    def has_effect(self) -> bool:
        return True


@dataclass(eq=False)
class Call(Node):
    """A call of a method that has a graph of its own, with an input for each name in `passed`."""

    layer: Layer
    method: TracedMethod
    graph: Graph
    passed: tuple[str, ...]
    plain: Mapping[str, bool | float]  # the flags and Python floats, which are no inputs

    @property
    def has_effect(self) -> bool:
        return self.graph.has_effect

    @property
    def may_have_effect(self) -> bool:
        return any(graph.has_effect for graph in self.method.graphs.values())


@dataclass(eq=False)
class AfterTopK(Node):
    """A top-k and then a call of a layer, for both of which that layer's method `fused` can stand.

    The top-k is a call or an op. If other nodes need it too, it is not in `calls`, but an input.
    """

    calls: Graph
    fused: str
    rank: int | None  # if that holds for only one number of axes

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return (self.calls,)


class Requirement(NamedTuple):
    condition: Condition
    message: str


@dataclass(eq=False)
class Graph:
    inputs: dict[str, Value] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    results: tuple[Value, ...] = ()
    returns_tuple: bool = False
    flags: Mapping[str, bool] = field(default_factory=dict)  # as a method was traced with them
    nest: Nest | None = None  # the containers around a method's results
    requirements: list[Requirement] = field(default_factory=list)
    size_names: dict[Atom, str] = field(default_factory=dict)
    reads_training: bool = False
    has_effect: bool = False
    # Descendants with code that is written out here: a whole call, or a read of their mode.
    inlined: dict[Layer, None] = field(default_factory=dict)
    borrowed_modes: dict[Layer, None] = field(default_factory=dict)
    ops_run: int = 0  # by one call, as traced: its own, and those of the methods that it calls

    def all_nodes(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.all_nodes()

    def with_inner_sizes(self, given: Arguments) -> Arguments:
        """As if each `combine` got its sequences whole."""
        for node in self.all_nodes():
            if isinstance(node, AssociativeScan):
                shape = given.shape(node.inputs[0].type.shape)
                given = Arguments({**given.given, node.argument: shape})
        return given

    def own_values(self) -> set[Value]:
        return {*self.inputs.values(), *(value for node in self.nodes for value in node.outputs)}

    def outer_values(self) -> list[Value]:
        """What a body uses from the graph around it."""
        own = self.own_values()
        used = [*(x for node in self.nodes for x in node.inputs), *self.results]
        return list(dict.fromkeys(x for x in used if isinstance(x, Value) and x not in own))


class Variant(NamedTuple):
    """What a method may branch on: the mode, and which arguments are None or false flags."""

    training: bool
    absent: frozenset[str]


@dataclass(eq=False)
class TracedMethod:
    name: str
    doc: str | None
    parameters: tuple[Parameter, ...]
    graphs: dict[Variant, Graph]
    # For each set of absent arguments that has no graph, why such a call is wrong.
    refusals: dict[frozenset[str], str]
    is_overload: bool = False  # a further version of `forward`, for other shapes
    # The layer that its nodes refer to. Twins of that layer may have this same method.
    layer: Layer | None = None

    def refusal(self, arguments: Mapping[str, Any]) -> str | None:
        return self.refusals.get(absent_from(self.parameters, arguments))

    @property
    def reads_training(self) -> bool:
        return any(graph.reads_training for graph in self.graphs.values())


@dataclass(eq=False)
class Program:
    root: Layer
    paths: dict[Layer, str]
    methods: dict[Layer, dict[str, TracedMethod]]
    # By layer and op, why a rewrite that would have given it a kernel was not made.
    unfused: dict[Layer, dict[str, str]] = field(default_factory=dict)
    # Buffers that hold a running sum or average, by layer and name.
    accumulators: set[tuple[Layer, str]] = field(default_factory=set)
    # Buffers that `freeze` has fixed, so that training leaves them as they are.
    frozen: set[tuple[Layer, str]] = field(default_factory=set)
    twins: dict[Layer, int] = field(default_factory=dict)  # equal layers have one number
    compute: str | None = None  # the dtype of its products, if not the model's float

    def nodes(self, layer: Layer) -> Iterator[Node]:
        for method in self.methods[layer].values():
            for graph in dict.fromkeys(method.graphs.values()):
                yield from graph.all_nodes()

    @functools.cached_property
    def drawing(self) -> set[Layer]:
        """The layers that need a random stream."""
        return {
            layer if node.layer is method.layer else node.layer
            for layer, methods in self.methods.items()
            for method in methods.values()
            for graph in method.graphs.values()
            if graph.has_effect
            for node in graph.nodes
            if isinstance(node, Draw)
        }
