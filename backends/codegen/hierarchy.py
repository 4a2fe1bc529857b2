"""The classes of a file: a draft for each distinct layer, and a class for each family of drafts."""

import ast
from collections import defaultdict
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.codegen.class_names import class_names
from isolayer.backends.codegen.classes import OUR_ATTRIBUTES, ClassPrinter, Draft
from isolayer.backends.codegen.families import Family
from isolayer.backends.codegen.released_classes import ReleasedClasses
from isolayer.backends.codegen.scope import FileScope, LayerScope
from isolayer.backends.codegen.syntax import literal
from isolayer.backends.codegen.templates import Template
from isolayer.backends.keras_names import numbered
from isolayer.spec.errors import SpecError, located
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir.graph import Program
from isolayer.spec.layer import Layer
from isolayer.spec.passes.accumulators import stored_dtype
from isolayer.spec.passes.queries import stores_of
from isolayer.spec.structure import label, path_to, structure_of

_Given: TypeAlias = dict[str, NDArray[np.generic]]
Arrays: TypeAlias = dict[str, _Given]  # by class, then by path

_ROOT = """
def __init__(
    self, *, seed: int = 0, dtype: str = "float32", kernels: str = "auto", random: str = "native"
) -> None:
    setup = iso.Setup(seed, dtype, kernels, random{more})
"""


class Hierarchy:
    def __init__(self, file: FileScope, has_data_file: bool) -> None:
        self._file, self._has_data_file = file, has_data_file
        self._numbers: dict[Draft, int] = {}
        self._templates: list[Template] = []  # children come before their parents
        self._roots: dict[str, Template] = {}
        self._drafts_of: dict[str, dict[int, None]] = {}  # by model
        self._released = ReleasedClasses()
        self._computes: dict[str, str | None] = {}  # by model
        self.arrays: Arrays = {}

    def add_model(self, name: str, program: Program) -> None:
        assigned = {(layer, store.field) for layer, store in stores_of(program)}
        arrays = self.arrays[name] = {}
        self._computes[name] = program.compute
        numbers: dict[Layer, int] = {}
        printed: dict[Hashable, tuple[Draft, _Given]] = {}

        def draft_of(layer: Layer) -> Draft:
            structure, path = structure_of(layer), program.paths[layer]
            own = (
                c
                for key, c in structure.children.items()
                if program.paths[c] == path_to(layer, path, key)
            )
            key = (
                program.twins.get(layer, layer),
                layer in program.drawing,
                *map(class_of, own),
                *program.methods[layer].values(),
                *(stored_dtype(program, layer, field) for field in structure.arrays),
            )
            if key not in printed:
                printer = ClassPrinter(LayerScope(layer, program, assigned, class_of), self._file)
                try:
                    printed[key] = printer.draft(), printer.constants
                except SpecError as error:
                    if error.located:
                        raise
                    raise located(
                        label(layer, path), error, ("made at", structure.origin)
                    ) from None
            draft, constants = printed[key]
            for field, array in {**_given_fields(layer), **constants}.items():
                arrays[path_to(layer, path, field)] = array
            return draft

        def class_of(layer: Layer) -> str:
            if layer not in numbers:
                draft = draft_of(layer)
                numbers[layer] = self._numbers.setdefault(draft, len(self._numbers))
                if numbers[layer] == len(self._templates):
                    self._templates.append(Template(draft, layer, program.paths[layer]))
                    self._released.add(draft, layer, program, numbers)
            return f"__draft_{numbers[layer]}__"

        self._roots[name] = Template(draft_of(program.root), program.root, "")
        self._drafts_of[name] = dict.fromkeys(numbers.values())

    def classes(self) -> list[ast.ClassDef]:
        families, mentions = self._families()
        arguments = {x.name for family in families for x in family.arguments.values()}
        taken = {*self._roots, *self._file.taken_names, *arguments, "arrays", "setup", "range"}
        taken.update(*(each.variables for each in (*self._templates, *self._roots.values())))
        names = class_names([family.members for family in families], taken)
        name_of = dict(zip(families, names, strict=True))
        for node, family in mentions:
            node.id = name_of[family]
        roots = [self._root(name, template) for name, template in self._roots.items()]
        return [*(_child_class(name, family) for family, name in name_of.items()), *roots]

    def _families(self) -> tuple[list[Family], list[tuple[ast.Name, Family]]]:
        """And each place that names one. Children go first, since a parent's code shows them."""
        everyone = [*self._templates, *self._roots.values()]
        references = {template: [*template.references()] for template in everyone}
        heights: dict[Template, int] = {}
        # A method that names a class relies on that layer's own numbers.
        pinned: set[Template] = set()
        for template, found in references.items():
            below = [self._templates[number] for _, _, number in found]
            heights[template] = 1 + max((heights.get(each, 0) for each in below), default=0)
            pinned |= {self._templates[n] for _, node, n in found if isinstance(node, ast.Name)}
        family_of: dict[Template, Family] = {}
        families: dict[Family, int] = {}
        mentions: list[tuple[ast.Name, Family]] = []

        def link(template: Template) -> None:
            for _, node, number in references[template]:
                child = self._templates[number]
                name, family = getattr(node, "func", node), family_of[child]
                assert isinstance(name, ast.Name)
                name.id = f"__family_{families[family]}__"
                mentions.append((name, family))
                if isinstance(node, ast.Call):
                    _pass_arguments(node, family, child, template)

        for height in sorted({*heights.values()}):
            alike = defaultdict[Hashable, list[Template]](list)
            for template in (each for each in self._templates if heights[each] == height):
                link(template)
                key = _outline(template.draft), template.skeleton()
                alike[template if template in pinned else key].append(template)
            for members in alike.values():
                for family in [Family(members)] if members[0] in pinned else self._split(members):
                    families[family] = len(families)
                    family_of |= dict.fromkeys(family.members, family)
        for template in self._roots.values():
            link(template)
        return [*families], mentions

    def _split(self, members: list[Template]) -> list[Family]:
        reserved = self._file.dialect.reserved | {*OUR_ATTRIBUTES}
        family = Family(members).with_arguments(reserved)
        if family.is_readable:
            return [family]
        return [Family([each]).with_arguments(reserved) for each in members]

    def _root(self, name: str, template: Template) -> ast.ClassDef:
        """It takes the model's options, and makes the `Setup` that it hands down."""
        has_arrays = self.arrays[name] and self._has_data_file
        more = f", arrays.read({literal(name)})" if has_arrays else ""
        if compute := self._computes[name]:
            more += f", compute={literal(compute)}"
        [start] = ast.parse(_ROOT.format(more=more)).body
        assert isinstance(start, ast.FunctionDef)
        start.body += template.functions[0].body
        template.functions[0] = start
        return _class(name, template, [*self._keras_numbers(name), *Family([template]).body()])

    def _keras_numbers(self, model: str) -> list[ast.stmt]:
        """Where a model could not work them out: they run across the file, and some repeat."""
        specs, own = [each.draft.spec for each in self._templates], self._drafts_of[model]
        released = numbered(self._released.specs, self._roots)
        in_file = [released[at] for at in self._released.of_drafts]
        names = [in_file[at] for at in own]
        if names == numbered([specs[at] for at in own], [model]):
            return []
        numbers = ",".join(in_file[at].removeprefix(specs[at]) for at in own)
        return ast.parse(f"_keras_numbers = {literal(numbers)}").body


def _outline(draft: Draft) -> Draft:
    """What a family shares, with the statics that cannot be arguments.

    None can be called `setup`, and with a NaN a pytree's structure would not equal its copy's.
    """
    statics = tuple(
        (name, code if name == "setup" or "math.nan" in code else "")
        for name, code in draft.statics
    )
    return draft._replace(statics=statics, functions="")


def _given_fields(layer: Layer) -> _Given:
    fields = structure_of(layer).arrays.values()
    return {f.name: f.initial for f in fields if not isinstance(f.initial, Initializer)}


def _pass_arguments(call: ast.Call, family: Family, child: Template, parent: Template) -> None:
    for argument, is_positional, value in family.call_arguments(child):
        if is_positional:
            call.args.append(value)
        else:
            call.keywords.append(ast.keyword(argument.name, value))
        parent.hints |= dict.fromkeys(ast.walk(value), argument.name)
        parent.passed_on.update(ast.walk(value))


def _child_class(name: str, family: Family) -> ast.ClassDef:
    body, spec = family.body(), family.first.draft.spec
    constructor = next(each for each in body if isinstance(each, ast.FunctionDef))
    if len(constructor.body) == 1 and not family.arguments:
        body.remove(constructor)
    origin = [] if name == spec else ast.parse(f"_spec = {literal(spec)}").body
    return _class(name, family.first, [*origin, *body])


def _class(name: str, template: Template, body: list[ast.stmt]) -> ast.ClassDef:
    summary = [ast.Expr(ast.Constant(template.draft.summary))] if template.draft.summary else []
    [definition] = ast.parse(f"class {name}(iso.Module): pass").body
    assert isinstance(definition, ast.ClassDef)
    definition.body = [*summary, *body]
    return definition
