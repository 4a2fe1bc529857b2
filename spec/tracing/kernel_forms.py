"""Which nodes of a graph have kernels, and in which form they call them."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Apply, Fused, Graph, Node, Program, Value
from isolayer.spec.ir.patterns import Pattern
from isolayer.spec.ir.shapes import Arguments, Dims, same_shape, with_common_groups
from isolayer.spec.ir.sizes import Axes, Size
from isolayer.spec.kernel import Kernel
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Parameter
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.record import Op
from isolayer.spec.passes.queries import graphs_of
from isolayer.spec.passes.requirements import broken_limit, if_decidable
from isolayer.spec.tracing.recorder import Recorder


@dataclass(frozen=True)
class KernelForm:
    """Equal forms share one function in a generated file."""

    op: Op | FusedOp
    operands: tuple[tuple[str, Pattern | None], ...]  # tensors, and then sizes
    attributes: tuple[tuple[str, Any], ...] = field(compare=False)
    absent: tuple[int, ...] = ()  # the positions of the tensors that are None
    # By name, the numbers that a call had where the patterns are general.
    usual_sizes: Mapping[str, int] = field(default_factory=dict, compare=False)
    _key: str = field(init=False)  # 1, 1.0 and True are equal, but are not the same attribute

    def __post_init__(self) -> None:
        object.__setattr__(self, "_key", repr(self.attributes))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "graph"}

    @property
    def name(self) -> str:
        return self.op.name.removeprefix("kernel ")

    @property
    def kernel(self) -> Kernel | str:
        """Or its place, as "module:name"."""
        assert self.op.kernel
        return self.op.kernel

    @property
    def source(self) -> Callable[..., Any]:
        """The function that the plain form is written in."""
        return self.op.plain or self.op.composed  # type: ignore[union-attr]

    @property
    def parameters(self) -> list[Parameter]:
        return [Parameter(*operand) for operand in self.operands]

    @functools.cached_property
    def graph(self) -> Graph:
        """The plain form."""

        def invoke(given: dict[str, Any]) -> Any:
            is_whole = isinstance(self.op, FusedOp) and self.op.spellings
            return (self.op if is_whole else self.source)(**self._keywords(given))

        graph = Recorder().record(inspect.unwrap(self.source), invoke, self.parameters)
        graph.size_names = {k: name for k, name in graph.size_names.items() if "#" not in name}
        return graph

    def call(self, *given: Any) -> Any:
        if isinstance(self.op, Op):
            return self.op(*given, **dict(self.attributes))
        names = (name for name, _ in self.operands)
        return self.op(**self._keywords(dict(zip(names, given, strict=True))))

    def _keywords(self, given: dict[str, Any]) -> dict[str, Any]:
        names = _tensor_names(self.source)
        return given | {names[at]: None for at in self.absent} | dict(self.attributes)


def _tensor_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]


def is_derived(op: Op | FusedOp) -> bool:
    """Whether the op leaves its operands' patterns to be worked out from each call."""
    return isinstance(op, FusedOp) and op.patterns is None


_FORMS: weakref.WeakKeyDictionary[Node, KernelForm | str] = weakref.WeakKeyDictionary()


def kernel_form(node: Node) -> KernelForm | str | None:
    """A string says why an op that has kernels cannot take one here."""
    if not (isinstance(node, Apply | Fused) and node.op.kernel):
        return None
    if node not in _FORMS:
        _FORMS[node] = _of_op(node) if isinstance(node, Apply) else _of_fused_op(node)
    return _FORMS[node]


def _of_op(node: Apply) -> KernelForm:
    kinds = node.op.operands.items()
    operands = (
        (name, None if kind == "size" else Pattern(("...", "width"))) for name, kind in kinds
    )
    return KernelForm(node.op, tuple(operands), tuple(node.attributes.items()))


def _of_fused_op(node: Fused) -> KernelForm | str:
    if node.op.patterns is None:
        general = _derived(node, is_general=True)
        return general if _serves(general, node) else _derived(node, is_general=False)
    types = {name: x.type if isinstance(x, Value) else x for name, x in node.arguments.items()}
    if isinstance(patterns := node.op.patterns(**types), str):
        return patterns
    operands = tuple(
        (name, Pattern(entries, dtypes.BOOL if types[name].dtype == dtypes.BOOL else dtypes.FLOAT))
        if entries
        else (name, None)
        for name, entries in patterns.items()
    )
    return _form(node, operands)


def _form(node: Fused, operands: tuple[tuple[str, Pattern | None], ...]) -> KernelForm:
    tensors, taken = _tensor_names(node.op.composed), dict(operands)
    others = ((k, x) for k, x in node.arguments.items() if k not in taken and k not in tensors)
    absent = tuple(at for at, name in enumerate(tensors) if name not in taken)
    return KernelForm(node.op, operands, tuple(others), absent)


def _derived(node: Fused, is_general: bool) -> KernelForm:
    """If it is general, the sizes that the call has as numbers are left open too."""
    tensors = {name: x.type for name, x in node.arguments.items() if isinstance(x, Value)}
    names: dict[object, str] = {}
    usual: dict[str, int] = {}

    def entry(size: Any) -> int | str:
        if isinstance(size, Axes):
            return names.setdefault(size, f"...#{len(names)}")
        if isinstance(size, Size):
            return names.setdefault(size.terms, f"#{len(names)}")
        if not is_general or size <= 1:  # which broadcasts
            return size
        name = names[object()] = f"#{len(names)}"
        usual[name] = size
        return name

    shapes = with_common_groups([x.shape for x in tensors.values()])
    operands: list[tuple[str, Pattern | None]] = [
        (name, Pattern(tuple(map(entry, shape)), str(x.dtype)))
        for (name, x), shape in zip(tensors.items(), shapes, strict=True)
    ]
    operands += [(name, None) for name, x in node.arguments.items() if isinstance(x, Size)]
    return dataclasses.replace(_form(node, tuple(operands)), usual_sizes=usual)


def _serves(form: KernelForm, node: Fused) -> bool:
    """The function may need a size as a number, or do something else where it is one."""
    try:
        with warnings.catch_warnings(action="error"):
            graph = form.graph
    except (SpecError, Warning, TypeError, ValueError):
        return False
    operands = zip(form.operands, operands_of(node, form), strict=True)
    given = Arguments({k: x.type.shape if isinstance(x, Value) else x for (k, _), x in operands})
    if broken_limit(graph, given) or len(graph.results) != len(node.outputs):
        return False
    pairs = zip(graph.results, node.outputs, strict=True)
    return all(a.type.dtype == b.type.dtype and _could_be(given, a, b) for a, b in pairs)


def _could_be(given: Arguments, general: Value, own: Value) -> bool:
    """A size that one of them knows as a number may be one that the call requires."""
    shape: Dims = own.type.shape
    with if_decidable():
        shape = given.shape(general.type.shape)
    found, wanted = with_common_groups([shape, own.type.shape])
    numbers = ((a, b) for a, b in zip(found, wanted, strict=False) if type(a) is type(b) is int)
    return same_shape(found, wanted) or (
        len(found) == len(wanted) and all(a == b for a, b in numbers)
    )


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
            yield node.op.name.removeprefix("kernel "), form
        else:
            yield from (choice for body in node.bodies for choice in _choices(body))


def kernel_forms(program: Program) -> list[KernelForm]:
    forms = (form for _, graph in graphs_of(program) for _, form in _choices(graph))
    return [form for form in dict.fromkeys(forms) if isinstance(form, KernelForm)]
