"""Prints a traced method: its signature, the checks on its arguments, and a body for each case."""

from __future__ import annotations

import ast
import inspect
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from isolayer.backends.codegen import nests
from isolayer.backends.codegen.body import Body
from isolayer.backends.codegen.loops import free_name
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.syntax import INDENT, indented, is_name, literal
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import TracedMethod, Variant
from isolayer.spec.ir.signatures import Argument, arguments_of, in_checking_order
from isolayer.spec.methods import Parameter

_NOT_FOR_LEAVES = ("_", "sizes", "sizes_", "layer", "condition", "message")  # see `iso.require`


def print_method(method: TracedMethod, file: FileScope, scope: LayerScope) -> list[str]:
    arguments = arguments_of(method.parameters)
    for argument in arguments:
        if argument.name in file.taken_names:
            raise SpecError(
                f"the argument {argument.name!r} of {method.name} has a name that "
                f"{file.dialect.framework}'s generated code needs. Rename it."
            )
    decorator = file.dialect.stateful_decorator
    assigns = any(g.has_effect for variant, g in method.graphs.items() if not variant.training)
    choices = sorted((x for x in arguments if x.is_a_choice), key=lambda x: x.leaves[0].is_flag)
    variables = _variables(method, file)
    flags = (parameter.name for parameter in method.parameters if parameter.is_flag)
    body = [
        *([literal(inspect.cleandoc(method.doc))] if method.doc else []),
        *(f"{name} = iso.accept_flag(self, {literal(name)}, {name})" for name in flags),
        *_refusals(method, choices),
        *_accept(method, variables, file, scope),
        *_Cases(method, variables, file, scope).lines(choices, frozenset()),
    ]
    return [
        *(["@iso.overloaded"] if method.name == "forward" and scope.has_overloads else []),
        *([decorator] if decorator and assigns else []),
        _signature(method, file),
        *indented(body),
    ]


def _variables(method: TracedMethod, file: FileScope) -> dict[str, str]:
    """By path. A tensor of a nest has the name that the spec unpacks it to, if that is its own."""
    wishes = {
        path: value.name
        for graph in reversed(method.graphs.values())
        for path, value in graph.inputs.items()
        if value.name
    }
    uses = Counter(wishes.values())
    taken = {*file.taken_names, *_NOT_FOR_LEAVES, *(p.argument for p in method.parameters)}
    variables = {}
    for parameter in method.parameters:
        name = path = parameter.name
        if not parameter.nest.is_leaf:
            wish = wishes.get(path, "")
            options = [wish] if uses[wish] == 1 and wish not in taken else []
            options += [path.replace(".", "_"), parameter.argument]
            taken.add(name := free_name(next(filter(is_name, options)), taken))
        variables[path] = name
    return variables


def _signature(method: TracedMethod, file: FileScope) -> str:
    tensor, items = file.dialect.tensor_type, ["self"]
    for name, nest, (first, *_) in arguments_of(method.parameters):
        if first.keyword_only and "*" not in items:
            items.append("*")
        kind = nests.annotation(nest, tensor) if first.pattern else "int"
        if first.is_plain:
            kind = "bool" if first.is_flag else f"float | {tensor}"
        items.append(f"{name}: {kind}{' | None' * first.optional}")
        if first.default is not inspect.Parameter.empty:
            items[-1] += f" = {literal(first.default)}"
    if file.dialect.mode_is_argument:
        items.append("training: bool = False")
    results = {
        nests.annotation(graph.nest, tensor) for graph in method.graphs.values() if graph.nest
    }
    return f"def {method.name}({', '.join(items)}) -> {' | '.join(sorted(results))}:"


def _test(choice: Argument, is_absent: bool) -> str:
    if choice.leaves[0].is_flag:
        return f"not {choice.name}" if is_absent else choice.name
    return f"{choice.name} is {'' if is_absent else 'not '}None"


def _refusals(method: TracedMethod, choices: Sequence[Argument]) -> list[str]:
    lines = []
    for absent, message in method.refusals.items():
        tests = (_test(choice, choice.leaves[0].name in absent) for choice in choices)
        call = [f"iso.refuse(self, {literal(message)})"]
        lines += [f"if {' and '.join(tests)}:", *indented(call)]
    return lines


def _accept(
    method: TracedMethod, variables: Mapping[str, str], file: FileScope, scope: LayerScope
) -> list[str]:
    absences = {
        p.name: {p.name in form.absent for form in method.graphs} for p in method.parameters
    }
    taken = [p for p in method.parameters if False in absences[p.name] and not p.is_flag]
    patterns = [parameter.pattern for parameter in taken if parameter.pattern]
    names = Counter(x for pattern in patterns for x in set(pattern.entries) if isinstance(x, str))
    shares_sizes = max(names.values(), default=0) > 1 or any(x.broadcasts for x in patterns)
    sizes = next(n for n in ("sizes", "sizes_") if all(p.argument != n for p in method.parameters))
    lines = [f"{sizes}: dict[str, object] = {{}}"] if shares_sizes else []
    model_float = scope.model_float or "float"
    if "(" in model_float and any(not p.nest.is_leaf for p in taken):  # a search, so only once
        dtype = free_name("dtype", {*variables.values(), *(p.argument for p in method.parameters)})
        if any(pattern.dtype == dtypes.FLOAT for pattern in patterns):
            lines, model_float = [*lines, f"{dtype} = {model_float}"], dtype
    checked: set[str] = set()
    for name, nest, leaves in arguments_of(in_checking_order(taken)):
        is_optional, own = True in absences[leaves[0].name], []
        if not (nest.is_leaf or name in checked):
            own.append(
                f"iso.check_nest(self, {literal(name)}, {name}, {nests.outline(nest, file)})"
            )
            checked.add(name)
        keys = dict(zip(nest.paths(), nest.subscripts(), strict=True))
        for leaf in leaves:
            subscripts = keys[leaf.name.removeprefix(name).removeprefix(".")]
            given = name + "".join(f"[{literal(key)}]" for key in subscripts)
            variable, extra = variables[leaf.name], [sizes] if shares_sizes else []
            own += (f"{variable} = {x}" for x in _checks(leaf, given, variable, model_float, extra))
            is_float = leaf.pattern and leaf.pattern.dtype == dtypes.FLOAT
            if model_float == "float" and is_float and not is_optional:
                model_float = f"{variable}.dtype"
        lines += [f"if {name} is not None:", *indented(own)] if is_optional else own
    return lines


def _checks(
    parameter: Parameter, given: str, variable: str, model_float: str, extra: list[str]
) -> list[str]:
    """The calls that give a parameter's variable its value, in turn."""
    subject, pattern = f"self, {literal(parameter.name)}", parameter.pattern
    if pattern is None:
        return [f"iso.accept_size({subject}, {given})"]
    dtype = model_float if pattern.dtype == dtypes.FLOAT else pattern.dtype
    if parameter.is_number:
        return [f"iso.accept_float({subject}, {given}, {dtype})"]
    if not pattern.broadcasts:
        return [
            f"iso.accept({', '.join([subject, given, literal(pattern.entries), dtype, *extra])})"
        ]
    optional = [] if pattern.optional_axis is None else [f"optional={pattern.optional_axis}"]
    items = [subject, variable, literal(pattern.entries), *extra, *optional]
    return [
        f'iso.accept({subject}, {given}, ("...",), {dtype})',
        f"iso.broadcastable({', '.join(items)})",
    ]


class _Cases:
    """Branches on each optional argument and flag, then on the mode, wherever the code differs."""

    def __init__(
        self, method: TracedMethod, variables: Mapping[str, str], file: FileScope, scope: LayerScope
    ) -> None:
        self._method, self._variables, self._file, self._scope = method, variables, file, scope

    def lines(self, choices: Sequence[Argument], absent: frozenset[str]) -> list[str]:
        method = self._method
        if not choices:
            usual = self._body(Variant(False, absent))
            special = self._body(Variant(True, absent)) if method.reads_training else usual
            mode = "training" if self._file.dialect.mode_is_argument else "self.training"
            return _branches(mode, special, usual)
        choice, *others = choices
        first, without = choice.leaves[0], absent | {leaf.name for leaf in choice.leaves}
        decided = {p.name for p in method.parameters} - {p.name for x in choices for p in x.leaves}
        ways = {first.name in x.absent for x in method.graphs if x.absent & decided == absent}
        if len(ways) == 1:  # the other was refused
            return self.lines(others, without if True in ways else absent)
        if first.is_flag:
            return _joined_again(
                choice.name, self.lines(others, absent), self.lines(others, without)
            )
        special, usual = self.lines(others, without), self.lines(others, absent)
        return _branches(_test(choice, is_absent=True), special, usual)

    def _body(self, variant: Variant) -> list[str]:
        return Body(self._method.graphs[variant], self._variables, self._file, self._scope).lines()


def _branches(condition: str, special: list[str], usual: list[str]) -> list[str]:
    return usual if special == usual else [f"if {condition}:", *indented(special), *usual]


def _joined_again(flag: str, if_true: list[str], if_false: list[str]) -> list[str]:
    """Branches only around the statements that differ."""
    if if_true == if_false:
        return if_true
    ours, theirs, before, after = _statements(if_true), _statements(if_false), [], list[str]()
    while ours[0] == theirs[0] and flag not in bound_in(ast.parse("\n".join(ours[0]))):
        before += ours.pop(0)
        theirs.pop(0)
    while ours and theirs and ours[-1] == theirs[-1]:
        after[:0] = ours.pop()
        theirs.pop()
    if_true, if_false = [*itertools.chain(*ours)], [*itertools.chain(*theirs)]
    if not after:
        return [*before, *_branches(flag, if_true, if_false)]
    if not if_true:
        return [*before, f"if not {flag}:", *indented(if_false), *after]
    otherwise = ["else:", *indented(if_false)] if if_false else []
    return [*before, f"if {flag}:", *indented(if_true), *otherwise, *after]


def _statements(lines: Sequence[str]) -> list[list[str]]:
    statements: list[list[str]] = []
    for line in lines:
        if not line.startswith((INDENT, "else:")):
            statements.append([])
        statements[-1].append(line)
    return statements


def hoist_helpers(method: ast.FunctionDef) -> None:
    """Defines a nested function once, before the branches, if it reads the same in all of them."""
    branches = [node for node in ast.walk(method) if isinstance(node, ast.If)]
    blocks = [method.body, *(block for node in branches for block in (node.body, node.orelse))]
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
