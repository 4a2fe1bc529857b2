"""A hook for MkDocs, which writes the reference pages from the code."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np
from docstrings import PARTS, docstrings, module_of
from mkdocs.structure.pages import Page

from isolayer import Layer, child, layers, ops
from isolayer.spec.fields import tag_of
from isolayer.spec.ops.fused_ops import FUSED_OPS, FusedOp
from isolayer.spec.ops.record import OPS, Op
from isolayer.spec.structure import methods_of

OP_MODULES = ("fft", "linalg", "random")
OP_PARTS = {"spec.ops": "", **{f"spec.ops.{name}": f"{name}." for name in OP_MODULES}}
BACKENDS = ("torch", "jax", "tensorflow")
POINTS = np.array([-1.0, 0.0, 0.5, 2.0])
ROUNDING = {
    "exact": "never rounds",
    "exact_if_short": "exact on numbers of few bits",
    "relative": "the error is relative to the result",
    "absolute": "the error is absolute, so it remains near zero",
}


def on_page_markdown(markdown: str, page: Page, **context: object) -> str:
    writers = {
        "layers.md": layer_table,
        "ops.md": op_table,
        "reference/api.md": api_reference,
        "reference/ops.md": op_reference,
    }
    write = writers.get(page.file.src_uri)
    return (
        re.sub("<!-- generated.*-->", lambda _: "\n\n".join(write()), markdown)
        if write
        else markdown
    )


def as_markdown(docstring: str) -> str:
    """Each `>>>` example becomes a block of code, and a `*` outside code stays a star."""
    pieces = re.split(r"(^ *>>>.*(?:\n.+)*)", docstring, flags=re.MULTILINE)
    for at, piece in enumerate(pieces):
        if at % 2:
            pieces[at] = f"\n```pycon\n{textwrap.dedent(piece)}\n```\n"
        else:
            pieces[at] = re.sub(r"(`[^`]*`)|\*", lambda found: found[1] or r"\*", piece)
    return "".join(pieces)


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def signature(
    name: str, member: Callable[..., object], without: Collection[str] = ("self",)
) -> str:
    try:
        found = inspect.signature(member)
    except (TypeError, ValueError):
        return name
    bare = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name not in without
    ]
    text = str(inspect.Signature(bare))
    return name + re.sub(r"<(?:(?:function |class ')(\w+))?[^<>]*>", lambda m: m[1] or "...", text)


def entry(name: str, member: object, docstring: str) -> Iterator[str]:
    yield f"### `{name}`"
    if callable(member):
        yield f"```python\n{signature(name, member)}\n```"
    yield as_markdown(docstring)


def op_table() -> Iterator[str]:
    """A row for each file that the list in spec/ops/__init__.py imports from."""
    families = defaultdict(list)
    for statement in ast.parse(inspect.getsource(ops)).body:
        if isinstance(statement, ast.ImportFrom) and statement.module != ops.__name__:
            family = statement.module.rpartition(".")[2].replace("_", " ")
            families[family] += [alias.name for alias in statement.names]
    for module in OP_MODULES:
        families[module] += [f"{module}.{name}" for name in getattr(ops, module).__all__]

    def link(name: str) -> str:
        return f"[`{name}`](reference/ops.md#{name.replace('.', '')})"

    rows = ((family, " ".join(map(link, names))) for family, names in families.items())
    yield table(("family", "ops"), rows)


def layer_table() -> Iterator[str]:
    def row(name: str, docstring: str) -> tuple[str, str, str]:
        cls = getattr(layers, name)
        arrays = [field for field in dataclasses.fields(cls) if tag_of(field)]
        optional = [field.name for field in arrays if field.default is not dataclasses.MISSING]
        children = [key for key, member in inspect.getmembers(cls) if isinstance(member, child)]
        members = ", ".join(f"`{each}`" for each in (*(field.name for field in arrays), *children))
        summary = as_markdown(docstring.partition("\n\n")[0].replace("\n", " "))
        return f"`{signature(name, cls, without=optional)}`", summary, members

    for title, of_flows in (("For networks", False), ("For flows", True)):
        rows = (
            row(name, docstring)
            for name, docstring in docstrings("layers").items()
            if (".flows." in getattr(layers, name).__module__) == of_flows
        )
        yield from (f"### {title}", table(("layer", "does", "arrays, and derived children"), rows))


def api_reference() -> Iterator[str]:
    for part in PARTS:
        if part in OP_PARTS:
            continue
        module = module_of(part)
        yield from (f"## `{module.__name__}`", as_markdown(inspect.getdoc(module) or ""))
        for name, docstring in docstrings(part).items():
            member = getattr(module, name)
            yield from entry(name, member, docstring)
            yield "\n".join(methods(member))


def methods(cls: object) -> Iterator[str]:
    is_layer = isinstance(cls, type) and issubclass(cls, Layer)
    found = methods_of(object.__new__(cls)) if is_layer else {}
    for name, method in found.items():
        shapes = ", ".join(f"`{shape}`" for shape in method.shapes or ())
        summary = (method.__doc__ or "").partition("\n")[0]
        takes = f" takes {shapes}" if shapes else ""
        yield f"- `{signature(name, method.function)}`{takes}. {summary}"


def op_reference() -> Iterator[str]:
    yield from (as_markdown(inspect.getdoc(ops)), "## Ops")
    for part, prefix in OP_PARTS.items():
        for name, docstring in docstrings(part).items():
            yield from entry(prefix + name, getattr(module_of(part), name), docstring)
            key = "power" if name == "pow" else prefix + name
            if record := OPS.get(key) or FUSED_OPS.get(key):
                yield table(("", ""), facts(record))


def facts(record: Op | FusedOp) -> Iterator[tuple[str, str]]:
    if isinstance(record, Op):
        pairs = zip(record.operands, record.pullbacks, strict=True)
        yield (
            "has a gradient for",
            ", ".join(f"`{name}`" for name, rule in pairs if rule) or "nothing",
        )
        if any(record.pullbacks):
            yield "rounding", ROUNDING[record.rounding]
        yield from examples(record)
    for backend in BACKENDS:
        spelling = record.spellings.get(backend)
        usual = "varies" if spelling else "composed of other ops"
        # A bar would end the table's cell.
        shown = f"<code>{escaped(spelling)}</code>" if isinstance(spelling, str) else usual
        yield backend, shown


def escaped(code: str) -> str:
    return "".join(c if c.isalnum() or c == " " else f"&#{ord(c)};" for c in code)


def examples(record: Op) -> Iterator[tuple[str, str]]:
    kinds, [rule, *_] = [*record.operands.values()], record.pullbacks or [None]
    takes_only_x = rule and len(inspect.signature(rule).parameters) == 3
    if record.elementwise and kinds in (["float"], ["number"]) and takes_only_x:
        with np.errstate(all="ignore"):
            y = record.numpy(POINTS)
            slopes = rule(np.ones_like(y), y, POINTS)
        for title, values in (("at", POINTS), ("value", y), ("gradient", slopes)):
            yield title, ", ".join(f"{number + 0:.4g}" for number in values)
