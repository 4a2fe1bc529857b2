"""A hook for MkDocs, which writes the reference pages from the code."""

import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from isolayer.spec import Layer, ops
from isolayer.spec.ops.fused_ops import FUSED_OPS
from isolayer.spec.ops.record import OPS, Op
from isolayer.spec.structure import methods_of

PARTS = ("spec", "spec.init", "layers", "backends", "conformance", "conformance.strategies")
BACKENDS = ("torch", "jax", "tensorflow")
POINTS = np.array([-1.0, 0.0, 0.5, 2.0])
ROUNDING = {
    "exact": "never rounds",
    "exact_if_short": "exact on numbers of few bits",
    "relative": "errs in proportion to its result",
    "absolute": "errs near zero too",
}


def on_page_markdown(markdown: str, page: Any, **context: Any) -> str:
    writers = {"reference/api.md": api_reference, "reference/ops.md": op_reference}
    write = writers.get(page.file.src_uri)
    return markdown.replace("<!-- generated -->", "\n\n".join(write())) if write else markdown


def signature(name: str, member: Any) -> str:
    try:
        found = inspect.signature(member)
    except (TypeError, ValueError):
        return name
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(inspect.Signature(bare))
    return name + re.sub(r"<(?:(?:function |class ')(\w+))?[^<>]*>", lambda m: m[1] or "...", text)


def entry(name: str, member: Any) -> Iterator[str]:
    yield f"### `{name}`"
    if callable(member):
        yield f"```python\n{signature(name, member)}\n```"
        yield inspect.cleandoc(member.__doc__ or "")


def api_reference() -> Iterator[str]:
    for part in PARTS:
        module = importlib.import_module(f"isolayer.{part}")
        yield from (f"## `{module.__name__}`", inspect.getdoc(module) or "")
        for name in module.__all__:
            if not inspect.ismodule(member := getattr(module, name)):
                yield from entry(name, member)
                yield "\n".join(methods(member))


def methods(cls: Any) -> Iterator[str]:
    is_layer = isinstance(cls, type) and issubclass(cls, Layer)
    found = methods_of(object.__new__(cls)) if is_layer else {}
    for name, method in found.items():
        shapes = ", ".join(f"`{shape}`" for shape in method.shapes or ())
        summary = (method.__doc__ or "").partition("\n")[0]
        takes = f" takes {shapes}" if shapes else ""
        yield f"- `{signature(name, method.function)}`{takes}. {summary}"


def op_reference() -> Iterator[str]:
    members = {name: getattr(ops, name) for name in ops.__all__ if name != "random"}
    members |= {f"random.{name}": getattr(ops.random, name) for name in ops.random.__all__}
    yield "## Ops"
    for name, function in members.items():
        yield from entry(name, function)
        record = OPS.get({"pow": "power"}.get(name, name)) or FUSED_OPS.get(name)
        if record:
            yield "\n".join(["| | |", "|---|---|", *(f"| {k} | {v} |" for k, v in facts(record))])


def facts(record: Any) -> Iterator[tuple[str, str]]:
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
