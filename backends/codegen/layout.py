"""Lays finished syntax out in lines, much as a formatter would."""

import ast
from collections.abc import Sequence

from isolayer.backends.codegen.syntax import (
    INDENT,
    LINE_LENGTH,
    bracketed,
    docstring,
    indented,
    unparse,
)


def lines_of(statements: Sequence[ast.stmt], width: int = LINE_LENGTH) -> list[str]:
    lines: list[str] = []
    for before, statement in zip([None, *statements], statements, strict=False):
        if before and ast.FunctionDef in (type(before), type(statement)):
            lines.append("")
        lines += _statement(statement, width)
    return lines


def _statement(statement: ast.stmt, width: int) -> list[str]:
    match statement:
        case ast.ClassDef(name=name, bases=[base]):
            return [f"class {name}({unparse(base)}):", *_block(statement.body, width, gap=True)]
        case ast.FunctionDef():
            return [*_heading(statement, width), *_block(statement.body, width)]
        case ast.If(test=test):
            otherwise = ["else:", *_block(statement.orelse, width)] if statement.orelse else []
            return [f"if {unparse(test)}:", *_block(statement.body, width), *otherwise]
        case ast.For(target=target, iter=items):
            return [f"for {unparse(target)} in {unparse(items)}:", *_block(statement.body, width)]
        case ast.Assign(targets=[target], value=value):
            return _assignment(f"{_bare(target)} = ", value, width)
        case ast.AnnAssign(target=target, annotation=kind, value=ast.expr() as value):
            return _assignment(f"{unparse(target)}: {unparse(kind)} = ", value, width)
        case ast.Return(value=ast.expr() as value):
            return _assignment("return ", value, width)
        case ast.Expr(value=value):
            return _wrapped("", value, "", width)
    return [unparse(statement)]


def _block(body: Sequence[ast.stmt], width: int, gap: bool = False) -> list[str]:
    """`gap` leaves a line free after a docstring."""
    match body:
        case [ast.Expr(value=ast.Constant(value=str(text))), *rest]:
            opening = docstring(text) + ([""] if gap and rest else [])
            return indented([*opening, *lines_of(rest, width - len(INDENT))])
    return indented(lines_of(body, width - len(INDENT)) or ["pass"])


def _heading(function: ast.FunctionDef, width: int) -> list[str]:
    def item(argument: ast.arg, default: ast.expr | None) -> str:
        kind = f": {unparse(argument.annotation)}" if argument.annotation else ""
        return argument.arg + kind + (f" = {unparse(default)}" if default else "")

    given = function.args
    defaults = [*(None for _ in given.args[len(given.defaults) :]), *given.defaults]
    items = [*map(item, given.args, defaults)]
    if given.kwonlyargs:
        items += ["*", *map(item, given.kwonlyargs, given.kw_defaults)]
    closing = f") -> {unparse(function.returns)}:" if function.returns else "):"
    decorators = [
        line for each in function.decorator_list for line in _wrapped("@", each, "", width)
    ]
    return [*decorators, *bracketed(f"def {function.name}(", items, closing, width)]


def _bare(node: ast.expr) -> str:
    """A tuple without its brackets."""
    return unparse(node)[1:-1] if isinstance(node, ast.Tuple) and node.elts else unparse(node)


def _assignment(prefix: str, value: ast.expr, width: int) -> list[str]:
    if isinstance(value, ast.Tuple) and len(value.elts) > 1:
        line = prefix + _bare(value)
        return [line] if len(line) <= width else _listed(f"{prefix}(", value.elts, ")", width)
    return _wrapped(prefix, value, "", width)


def _wrapped(prefix: str, node: ast.expr, suffix: str, width: int) -> list[str]:
    line = prefix + unparse(node) + suffix
    if len(line) <= width:
        return [line]
    match node:
        case ast.Call(
            func=func, args=[ast.List() | ast.Dict() | ast.ListComp() as held], keywords=[]
        ):
            return _wrapped(f"{prefix}{unparse(func)}(", held, f"){suffix}", width)
        case ast.Call():
            opening = prefix + unparse(ast.Call(node.func, [], [])).removesuffix(")")
            if len(opening) > width and prefix:
                inner = _wrapped("", node, "", width - len(INDENT))
                return [f"{prefix}(", *indented(inner), f"){suffix}"]
            joined = ", ".join([*map(unparse, node.args), *map(unparse, node.keywords)])
            if len(INDENT + joined) <= width:
                return [opening, INDENT + joined, f"){suffix}"]
            labels = ["" for _ in node.args] + [
                f"{k.arg}=" if k.arg else "**" for k in node.keywords
            ]
            given = [*node.args, *(keyword.value for keyword in node.keywords)]
            return _listed(opening, given, f"){suffix}", width, labels)
        case ast.List(elts=items_):
            return _listed(f"{prefix}[", items_, f"]{suffix}", width)
        case ast.Tuple(elts=items_):
            return _listed(f"{prefix}(", items_, f"){suffix}", width)
        case ast.Dict(keys=keys, values=values):
            labels = [f"{unparse(key)}: " if key else "**" for key in keys]
            return _listed(f"{prefix}{{", values, f"}}{suffix}", width, labels)
        case ast.Lambda(body=body):
            return _wrapped(f"{prefix}lambda {unparse(node.args)}: ", body, suffix, width)
        case ast.BoolOp(op=ast.And(), values=[first, *others]):
            terms = [unparse(first), *(f"and {unparse(each)}" for each in others)]
            return [f"{prefix}(", *indented(terms), f"){suffix}"]
        case ast.Starred(value=value):
            return _wrapped(f"{prefix}*", value, suffix, width)
        case ast.ListComp() | ast.GeneratorExp() if all(map(_is_simple, node.generators)):
            opening, closing = "[]" if isinstance(node, ast.ListComp) else "()"
            inner = _wrapped("", node.elt, "", width - len(INDENT))
            for loop in node.generators:
                inner += _wrapped(
                    f"for {unparse(loop.target)} in ", loop.iter, "", width - len(INDENT)
                )
            return [prefix + opening, *indented(inner), closing + suffix]
        case ast.Name() | ast.Constant():  # nothing can make a long text fit
            if len(INDENT + unparse(node)) > width or not prefix:
                return [line]
    return [f"{prefix}(", INDENT + unparse(node), f"){suffix}"]


def _is_simple(loop: ast.comprehension) -> bool:
    """As the printer's own are. Others may need brackets that only `unparse` knows of."""
    return isinstance(loop.iter, ast.Call | ast.Tuple) and not loop.ifs


def _listed(
    opening: str, items: Sequence[ast.expr], closing: str, width: int, labels: Sequence[str] = ()
) -> list[str]:
    pairs = zip(labels or ["" for _ in items], items, strict=True)
    lines = [x for label, item in pairs for x in _wrapped(label, item, ",", width - len(INDENT))]
    return [opening, *indented(lines), closing]
