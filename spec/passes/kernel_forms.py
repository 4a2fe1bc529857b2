"""Which nodes of a graph have kernels, and in which form they call them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Fused, Graph, Node, Program, Value
from isolayer.spec.ir.patterns import Pattern
from isolayer.spec.layer import Layer
from isolayer.spec.ops.record import Op
from isolayer.spec.passes.queries import graphs_of


class KernelForm(NamedTuple):
    """Equal forms share one function in a generated file."""

    op: Any
    operands: tuple[tuple[str, Pattern | None], ...]  # tensors, and then sizes
    attributes: tuple[tuple[str, Any], ...]

    @property
    def source(self) -> Callable[..., Any]:
        """The function that the plain form is written in."""
        return self.op.plain or self.op.composed

    def call(self, *given: Any) -> Any:
        if isinstance(self.op, Op):
            return self.op(*given, **dict(self.attributes))
        return self._named(self.op, given)

    def plain(self, *given: Any) -> Any:
        return self._named(self.op.plain or self.op, given)

    def _named(self, function: Callable[..., Any], given: tuple[Any, ...]) -> Any:
        names = (name for name, _ in self.operands)
        return function(**dict(zip(names, given, strict=True)), **dict(self.attributes))


def kernel_form(node: Node) -> KernelForm | str | None:
    """A string says why an op that has kernels cannot take one here."""
    if isinstance(node, Apply) and node.op.plain:
        kinds = node.op.operands.items()
        operands = tuple(
            (name, None if kind == "size" else Pattern(("...", "width"))) for name, kind in kinds
        )
        return KernelForm(node.op, operands, tuple(node.attributes.items()))
    if not (isinstance(node, Fused) and node.op.kernel):
        return None
    types = {name: x.type if isinstance(x, Value) else x for name, x in node.arguments.items()}
    if isinstance(patterns := node.op.kernel(**types), str):
        return patterns
    attributes = tuple((name, x) for name, x in node.arguments.items() if name not in patterns)
    operands = tuple(
        (name, Pattern(entries, dtypes.BOOL if name in node.op.flags else dtypes.FLOAT))
        if entries
        else (name, None)
        for name, entries in patterns.items()
    )
    return KernelForm(node.op, operands, attributes)


def operands_of(node: Apply | Fused, form: KernelForm) -> list[Any]:
    given: Mapping[str, Any] = (
        node.arguments
        if isinstance(node, Fused)
        else dict(zip(node.op.operands, node.inputs, strict=True))
    )
    return [given[name] for name, _ in form.operands]


def kernel_choices(program: Program, layer: Layer) -> Iterator[tuple[str, KernelForm | str]]:
    """By op, without repeats."""
    methods = program.methods[layer].values()
    graphs = dict.fromkeys(graph for method in methods for graph in method.graphs.values())
    found = [choice for graph in graphs for choice in _choices(graph)]
    yield from dict.fromkeys([*found, *program.unfused.get(layer, {}).items()])


def _choices(graph: Graph) -> Iterator[tuple[str, KernelForm | str]]:
    for node in graph.nodes:
        if isinstance(node, Apply | Fused) and (form := kernel_form(node)):
            yield node.op.name, form
        else:
            yield from (choice for body in node.bodies for choice in _choices(body))


def kernel_forms(program: Program) -> list[KernelForm]:
    forms = (form for _, graph in graphs_of(program) for _, form in _choices(graph))
    return [form for form in dict.fromkeys(forms) if isinstance(form, KernelForm)]
