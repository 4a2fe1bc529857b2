"""Writes the top module's `forward`, which declares the arguments and states their limits."""

import ast
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.statements import Statement, Variable
from isolayer.backends.codegen.syntax import expression, fill, is_name, literal, unparse
from isolayer.importers import private
from isolayer.importers.bodies import Body, Context, add_method, dtype_code
from isolayer.importers.limits import Limits
from isolayer.importers.sizes import code_of

_AXES = {4: "batch channels height width", 5: "batch channels depth height width"}


def limits_of(modes: Sequence[Sequence[Node]], example: Sequence[torch.Tensor]) -> Limits:
    """`modes` has the arguments of each mode's graph. A size is open only if it is so in both."""
    numbers = [size for x in example for size in x.shape]
    sizes = [[size for node in nodes for size in node.meta["val"].shape] for nodes in modes]
    usual, special = ([*map(private.expression_of, own)] for own in (sizes[0], sizes[-1]))
    given = zip([*usual, *special], 2 * numbers, strict=True)
    limits = Limits({size: n for size, n in given if isinstance(size, sympy.Symbol)})
    for first, second in zip(usual, special, strict=True):
        if isinstance(second, sympy.Symbol) and second not in usual:
            limits.equal.setdefault(second, first)
        limits.add(sympy.Eq(first, limits.settled(second)), is_authors=True)
    for own in sizes:
        for size in [size for size in own if isinstance(size, torch.SymInt)][:1]:
            for condition, is_authors in private.guards_of(size):
                if condition.free_symbols <= limits.example.keys():
                    limits.add(condition, is_authors)
    limits.example = {x: n for x, n in limits.example.items() if x in usual} | {
        x: limits.example[x] for x in limits.equal
    }
    return limits


def names_of_sizes(shapes: Sequence[tuple[Any, ...]], taken: set[str]) -> dict[Any, str]:
    names: dict[Any, str] = {}
    for shape in shapes:
        usual = _AXES.get(len(shape), "batch length").split()
        for size, wish in zip(shape, [*usual, *["size"] * len(shape)], strict=False):
            if not isinstance(size, int) and size not in names:
                names[size] = free_name(wish, {*taken, *names.values()})
    return names


def _leaves(nest: Any, code: str) -> Iterator[str]:
    if isinstance(nest, torch.Tensor):
        yield code
    elif nest is not None:
        for key, member in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _leaves(member, f"{code}[{literal(key)}]")


class Nests:
    """Writes containers, and keeps the named tuples that the file must define for them."""

    def __init__(self, taken: set[str]) -> None:
        self.named: dict[Any, str] = {}
        self._taken = taken

    def definitions(self) -> Iterator[str]:
        for kind, name in self.named.items():
            yield "\n    ".join(
                [f"class {name}(NamedTuple):", *(f"{x}: Tensor" for x in kind._fields)]
            )

    def code(self, nest: Any, leaves: Iterator[ast.expr]) -> ast.expr:
        if nest is None:
            return ast.Constant(None)
        if isinstance(nest, dict):
            keys: list[Any] = [expression(literal(key)) for key in nest]
            return ast.Dict(keys, [self.code(member, leaves) for member in nest.values()])
        if not isinstance(nest, list | tuple):
            return next(leaves)
        members = [self.code(member, leaves) for member in nest]
        if not hasattr(nest, "_fields"):
            return (ast.List if isinstance(nest, list) else ast.Tuple)(members)
        if (kind := type(nest)) not in self.named:
            self.named[kind] = free_name(
                kind.__name__ if is_name(kind.__name__) else "Result", self._taken
            )
            self._taken.add(self.named[kind])
        return ast.Call(ast.Name(self.named[kind]), members, [])


def patterns(
    arguments: Mapping[str, Any],
    nodes: Sequence[Node],
    shapes: Sequence[Any],
    names: Mapping[Any, str],
    nests: Nests,
) -> dict[str, str]:
    """What `@shaped` says of each argument."""

    def pattern(node: Node, shape: Any) -> ast.expr:
        text = " ".join(str(names.get(size, size)) for size in shape)
        dtype = dtype_code(node.meta["val"].dtype)
        return ast.Constant(text if dtype == "float" else f"{dtype}[{text}]")

    leaves = map(pattern, nodes, shapes)
    return {name: unparse(nests.code(x, leaves)) for name, x in arguments.items()}


def write_root(
    contexts: Sequence[Context],
    arguments: Mapping[str, Any],
    names: Mapping[Any, str],
    nests: Nests,
    in_training: Sequence[Any],
) -> None:
    """The limits are known only once the calls of both modes have been written."""
    bodies = [Body(context, context.graph.root) for context in contexts]
    for context, body in zip(contexts, bodies, strict=True):
        body.variables += map(Variable, arguments)
        nodes = iter(context.graph.arguments)
        for variable, nest in zip(body.variables, arguments.values(), strict=True):
            for code in _leaves(nest, "x"):
                part = functools.partial(fill, code, {"x": variable})
                body.take(next(nodes), variable if code == "x" else part)
        body.run()
    parameters = tuple(arguments)
    contexts[0].limits.drop_implied()
    for context, body in zip(contexts, bodies, strict=True):
        graph = context.graph
        result = nests.code(graph.outline, (body.tensor(node)() for node in graph.results))
        tests = [*context.limits.tests(names), *(in_training if context.training else ())]
        body.statements[:0] = [_required(x, body, names) for x in tests]
        add_method(
            graph.root.unit, graph.root.module, parameters, body.lines(result), context.training
        )


def shown(condition: Any, names: Mapping[Any, str]) -> str:
    sides = (unparse(expression(code_of(side, names))) for side in condition.args)
    return f" {condition.rel_op} ".join(sides)


def _required(condition: Any, body: Body, names: Mapping[Any, str]) -> Statement:
    left, right = (body.size(side, of_arguments=True) for side in condition.args)
    test = ast.Compare(left, [_RELATIONS[condition.rel_op]], [right])
    message = f"the module was captured where {shown(condition, names)}."
    return Statement(ast.Call(expression("ops.require"), [test, ast.Constant(message)], []))


_RELATIONS = {
    "==": ast.Eq(),
    "!=": ast.NotEq(),
    "<": ast.Lt(),
    "<=": ast.LtE(),
    ">": ast.Gt(),
    ">=": ast.GtE(),
}
