"""Puts an imported spec's file together."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from isolayer import layers
from isolayer.backends.codegen.layout import lines_of
from isolayer.backends.codegen.syntax import literal
from isolayer.importers import helpers
from isolayer.importers.bodies import array_code, dtype_code
from isolayer.importers.calls import MOST_LITERALS
from isolayer.importers.tidying import finished
from isolayer.importers.tree import Field, fingerprint
from isolayer.spec import Layer, SpecError, ops
from isolayer.spec.ir.values import Array
from isolayer.spec.structure import structure_of

HELPERS = {
    name: function
    for name, function in vars(helpers).items()
    if inspect.isfunction(function) and function.__module__ == helpers.__name__
}
_OURS = [
    "Buffer",
    "Layer",
    "Tensor",
    "Trainable",
    "buffer",
    "child",
    "init",
    "layers",
    "ops",
    "shaped",
    "static",
    "trainable",
]
_IMPORTS = [
    {
        "functools": "import functools",
        "math": "import math",
        "Path": "from pathlib import Path",
        "ClassVar": "from typing import ClassVar",
        "NamedTuple": "from typing import NamedTuple",
    },
    {"np": "import numpy as np", "load_file": "from safetensors.numpy import load_file"},
    {"isolayer": "import isolayer"},
]
_BUILT_IN = [
    "CONSTANTS",
    "bool",
    "complex",
    "dict",
    "float",
    "int",
    "list",
    "model",
    "self",
]
GLOBALS = frozenset([*_OURS, *HELPERS, *_BUILT_IN, *(name for group in _IMPORTS for name in group)])


class Fields:
    """Declares fields, and collects the values of unsaved ones that are too many to write out."""

    def __init__(self) -> None:
        self.constants: dict[str, Array] = {}
        self._declared: dict[int, tuple[str, str, str]] = {}

    def declare(self, field: Field) -> tuple[str, str, str]:
        if id(field) not in self._declared:
            dtype = dtype_code(field.tensor.dtype)
            options = [
                f"default={self._initial(field) if field.is_saved else self._values(field.tensor)}"
            ]
            options += [f"dtype={dtype}"] * (dtype != "float") + ["saved=False"] * (
                not field.is_saved
            )
            options += [f"mask={literal(field.mask)}"] if field.mask else []
            kind = "Trainable" if field.is_trainable else "Buffer"
            self._declared[id(field)] = kind, kind.lower(), ", ".join(options)
        return self._declared[id(field)]

    @staticmethod
    def _initial(field: Field) -> str:
        """A checkpoint gives the real values. With these the model trains, and can be checked."""
        if field.tensor.dtype == torch.bool:
            return "init.ones"
        if field.tensor.ndim > 1 and field.tensor.is_floating_point():
            return "init.normal(0.02)"
        return (
            "init.ones"
            if field.name.endswith(("weight", "scale", "gamma", "var"))
            else "init.zeros"
        )

    def _values(self, tensor: torch.Tensor) -> str:
        entries = tensor.detach().flatten()
        for name, value in ("zeros", 0), ("ones", 1):
            if (entries == value).all():
                return f"init.{name}"
        is_row = tensor.ndim and tensor.shape[-1] == len(entries)
        if is_row and (entries == torch.arange(len(entries))).all():
            return (
                f"lambda shape: {'[' * (tensor.ndim - 1)}range(shape[-1]){']' * (tensor.ndim - 1)}"
            )
        if len(entries) <= MOST_LITERALS:
            return array_code(tensor)
        key = fingerprint(tensor)[:12]
        self.constants[key] = np.ascontiguousarray(tensor.detach().numpy())
        return f"CONSTANTS[{literal(key)}]"


def _without_annotations(function: Any) -> str:
    """As the spec's own methods are."""
    module = ast.parse(inspect.getsource(function))
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    text = "\n".join(lines_of(module.body))
    heading, _, rest = text.partition('"""')
    return heading.replace(" = ", "=", heading.partition("):")[0].count(" = ")) + _ + rest


def _users_source(thing: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(thing)).rstrip()
    except (OSError, TypeError):
        raise SpecError(
            f"{thing!r} has no source to copy. Define it in the file, with def or class."
        ) from None


def constructor_of(value: Any, copied: dict[str, Any]) -> str:
    """The code that makes a user's spec, without its arrays. `copied` gets what that names."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(constructor_of(each, copied) for each in value)}]"
    if isinstance(value, dict):
        pairs = (f"{literal(key)}: {constructor_of(each, copied)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, Layer):
        structure, fields = structure_of(value), dataclasses.fields(value)  # type: ignore[arg-type]
        given = (x for x in fields if x.name not in structure.arrays)
        own = {x.name: vars(value)[x.name] for x in given if vars(value)[x.name] is not x.default}
        items = (f"{name}={constructor_of(each, copied)}" for name, each in own.items())
        return f"{constructor_of(type(value), copied)}({', '.join(items)})"
    if not callable(value):
        return literal(value)
    for name, module in ("layers", layers), ("ops", ops):
        if value in [getattr(module, each) for each in module.__all__]:
            return f"{name}.{value.__name__}"
    copied[value.__name__] = value
    return value.__name__


def _names_in(texts: Iterable[str]) -> set[str]:
    names = (x for text in texts for x in ast.walk(ast.parse(text)) if isinstance(x, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def own_names(specs: Iterable[Layer], functions: Mapping[str, Any]) -> set[str]:
    """Those that the user's own code takes in the file."""
    copied = dict(functions)
    for spec in specs:
        constructor_of(spec, copied)
    return {*_definitions_for([*copied], copied)}


def _definitions_for(blocks: Sequence[str], copied: Mapping[str, Any]) -> dict[str, str]:
    """The helpers and the user's own code that the blocks use, each before whatever uses it."""
    written: dict[str, str] = {}

    def add(name: str, thing: Any) -> None:
        if any(thing is getattr(ops, each) for each in ops.__all__):
            written[name] = f"{name} = ops.{name}"
            return
        text = _without_annotations(thing) if thing in HELPERS.values() else _users_source(thing)
        written[name], module = "", inspect.getmodule(thing)
        for used in sorted(_names_in([text]) - written.keys()):
            if inspect.getmodule(inner := getattr(module, used, None)) is module and callable(
                inner
            ):
                add(used, inner)
            elif type(inner) in (bool, int, float, str) and used not in GLOBALS:
                written[used] = f"{used} = {literal(inner)}"
        written[name] = written.pop(name) + text

    for name, thing in {**HELPERS, **copied}.items():
        if name in _names_in(blocks) and name not in written:
            add(name, thing)
    return written


def file_text(
    title: str,
    definitions: Sequence[str],
    assignments: Mapping[str, str],
    copied: Mapping[str, Callable[..., Any]],
    constants_file: str | None,
) -> str:
    """`copied` has the user's functions and classes, which are written out if they are used."""

    def laid_out(text: str) -> str:
        lines = lines_of(finished(ast.parse(text)).body)
        return "\n".join(x + "  # noqa: E741" * bool(re.match(r" +[lIO](:| =)", x)) for x in lines)

    blocks = [*map(laid_out, definitions)]
    blocks.append("\n".join(laid_out(f"{name} = {code}") for name, code in assignments.items()))
    blocks[:0] = _definitions_for(blocks, copied).values()
    if constants_file and "CONSTANTS" in _names_in(blocks):
        blocks.insert(
            0, f"CONSTANTS = load_file(Path(__file__).with_name({literal(constants_file)}))"
        )
    used = _names_in(blocks)
    groups = [[line for name, line in group.items() if name in used] for group in _IMPORTS]
    if {"ClassVar", "NamedTuple"} <= used:
        groups[0][-2:] = ["from typing import ClassVar, NamedTuple"]
    ours = f"from isolayer import {', '.join(name for name in _OURS if name in used)}"
    if len(ours) > 100:
        ours = "from isolayer import (\n" + "".join(f"    {x},\n" for x in _OURS if x in used) + ")"
    groups[-1].append(ours)
    # Their order would depend on a project's line length, and on what it counts as its own.
    if groups[1] or len(ours.partition("\n")[0]) > 88:
        next(filter(None, groups)).insert(0, "# isort: skip_file")
    heading = "\n\n".join([f'"""{title}"""', *("\n".join(x) for x in groups if x)])
    gap = "\n\n" if blocks[0].startswith("CONSTANTS") else "\n\n\n"
    return heading + gap + "\n\n\n".join(blocks) + "\n"
