"""Prints a traced method: its signature, the checks on its arguments, and a body for each case."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections import Counter

from isolayer.backends.codegen.body import Body
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.syntax import (
    indented,
    literal,
)
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import TracedMethod, Variant
from isolayer.spec.methods import Parameter


def print_method(method: TracedMethod, file: FileScope, scope: LayerScope) -> list[str]:
    for parameter in method.parameters:
        if parameter.name in file.taken_names:
            raise SpecError(
                f"the argument {parameter.name!r} of {method.name} has a name that "
                f"{file.dialect.framework}'s generated code needs. Rename it."
            )
    decorator = file.dialect.stateful_decorator
    assigns = any(g.has_effect for variant, g in method.graphs.items() if not variant.training)
    optional = [parameter.name for parameter in method.parameters if parameter.optional]
    body = [
        *([literal(inspect.cleandoc(method.doc))] if method.doc else []),
        *_refusals(method, optional),
        *_accept(method, scope),
        *_cases(method, file, scope, optional, frozenset()),
    ]
    return [
        *(["@iso.overloaded"] if method.name == "forward" and scope.has_overloads else []),
        *([decorator] if decorator and assigns else []),
        _signature(method, file),
        *indented(body),
    ]


def _signature(method: TracedMethod, file: FileScope) -> str:
    tensor, items = file.dialect.tensor_type, ["self"]
    for parameter in method.parameters:
        if parameter.keyword_only and "*" not in items:
            items.append("*")
        kind = f"{tensor} | None" if parameter.optional else tensor
        items.append(f"{parameter.name}: {kind if parameter.pattern else 'int'}")
        if parameter.default is not inspect.Parameter.empty:
            items[-1] += f" = {parameter.default}"
    if file.dialect.mode_is_argument:
        items.append("training: bool = False")
    results = {
        f"tuple[{', '.join([tensor] * len(graph.results))}]" if graph.returns_tuple else tensor
        for graph in method.graphs.values()
    }
    return f"def {method.name}({', '.join(items)}) -> {' | '.join(sorted(results))}:"


def _refusals(method: TracedMethod, optional: list[str]) -> list[str]:
    lines = []
    for absent, message in method.refusals.items():
        tests = (f"{name} is {'' if name in absent else 'not '}None" for name in optional)
        call = [f"iso.refuse(self, {literal(message)})"]
        lines += [f"if {' and '.join(tests)}:", *indented(call)]
    return lines


def _accept(method: TracedMethod, scope: LayerScope) -> list[str]:
    absences = {p: {p.name in form.absent for form in method.graphs} for p in method.parameters}
    taken = [parameter for parameter in method.parameters if False in absences[parameter]]
    names = Counter(
        entry
        for parameter in taken
        for entry in set(parameter.pattern.entries if parameter.pattern else ())
        if isinstance(entry, str)
    )
    shares_sizes = max(names.values(), default=0) > 1
    sizes = next(n for n in ("sizes", "sizes_") if all(p.name != n for p in method.parameters))
    lines = [f"{sizes}: dict[str, object] = {{}}"] if shares_sizes else []
    model_float = scope.model_float or "float"
    for parameter in taken:
        is_optional = True in absences[parameter]
        lines += _accept_one(parameter, is_optional, model_float, [sizes] if shares_sizes else [])
        is_float = parameter.pattern and parameter.pattern.dtype == dtypes.FLOAT
        if model_float == "float" and is_float and not is_optional:
            model_float = f"{parameter.name}.dtype"
    return lines


def _accept_one(
    parameter: Parameter, is_optional: bool, model_float: str, extra: list[str]
) -> list[str]:
    name, pattern = parameter.name, parameter.pattern
    if pattern is None:
        return [f"{name} = iso.accept_size(self, {literal(name)}, {name})"]
    dtype = model_float if pattern.dtype == dtypes.FLOAT else pattern.dtype
    items = ["self", literal(name), name, literal(pattern.entries), dtype, *extra]
    lines = [f"{name} = iso.accept({', '.join(items)})"]
    return [f"if {name} is not None:", *indented(lines)] if is_optional else lines


def _cases(
    method: TracedMethod,
    file: FileScope,
    scope: LayerScope,
    optional: list[str],
    absent: frozenset[str],
) -> list[str]:
    """Branches on each optional argument, then on the mode, wherever the code differs."""

    def body(training: bool) -> list[str]:
        arguments = [parameter.name for parameter in method.parameters]
        return Body(method.graphs[Variant(training, absent)], arguments, file, scope).lines()

    if optional:
        name, *others = optional
        decided = {p.name for p in method.parameters} - set(optional)
        ways = {name in form.absent for form in method.graphs if form.absent & decided == absent}
        if len(ways) == 1:  # the other was refused
            return _cases(method, file, scope, others, absent | {name} if True in ways else absent)
        condition = f"{name} is None"
        special = _cases(method, file, scope, others, absent | {name})
        usual = _cases(method, file, scope, others, absent)
    elif method.reads_training:
        condition = "training" if file.dialect.mode_is_argument else "self.training"
        special, usual = body(True), body(False)
    else:
        return body(False)
    return usual if special == usual else [f"if {condition}:", *indented(special), *usual]


def hoist_helpers(method: ast.FunctionDef) -> None:
    """Defines a nested function once, before the branches, if it reads the same in all of them."""
    blocks = [method.body, *(node.body for node in ast.walk(method) if isinstance(node, ast.If))]
    helpers: dict[str, list[ast.FunctionDef]] = {}
    assigned: set[str] = set()
    for statement in itertools.chain(*blocks):
        if isinstance(statement, ast.FunctionDef):
            helpers.setdefault(statement.name, []).append(statement)
        elif not isinstance(statement, ast.If):
            assigned |= bound_in(statement)
    for name, copies in helpers.items():
        read = {node.id for node in ast.walk(copies[0]) if isinstance(node, ast.Name)}
        captured = (read - bound_in(copies[0])) & {*assigned, *helpers}
        is_free = name not in assigned | bound_in(method.args) and not captured
        if len(copies) > 1 and is_free and len({*map(ast.dump, copies)}) == 1:
            first = next(i for i, s in enumerate(method.body) if {*copies} & {*ast.walk(s)})
            for block in blocks:
                block[:] = [statement for statement in block if statement not in copies]
            method.body.insert(first, copies[0])


def bound_in(code: ast.AST) -> set[str]:
    nodes = [*ast.walk(code)]
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return stored | {node.arg for node in nodes if isinstance(node, ast.arg)}
