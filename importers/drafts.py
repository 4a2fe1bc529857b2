"""A spec that has been written from the captured graphs, and is still to be verified."""

import hashlib
import linecache
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import sympy
from torch import nn

from isolayer.backends.codegen.syntax import is_name
from isolayer.importers import roots, source
from isolayer.importers.bodies import Context, shape_of
from isolayer.importers.calls import Graph, rates_in
from isolayer.importers.capture import Captured
from isolayer.importers.examples import tensors_in
from isolayer.importers.families import Families
from isolayer.importers.problems import Problem, refusal
from isolayer.importers.rehearsal import Parameters
from isolayer.importers.tree import Tree
from isolayer.spec import Layer
from isolayer.spec.editing import replace_all
from isolayer.spec.ir.values import join
from isolayer.spec.structure import array_fields


@dataclass
class Capture:
    """All that is known of a module."""

    module: nn.Module
    arguments: dict[str, Any]
    programs: Sequence[Captured]  # for evaluation, and perhaps for training
    parameters: Parameters
    problems: Sequence[Problem]
    suspects: Sequence[Problem]
    changes: Mapping[tuple[nn.Module, str], Problem]  # if the graph reads such an attribute
    translations: Mapping[Any, Callable[..., Any]]
    specs: Mapping[str, Layer]
    as_written: bool  # the user's own code is run from its copy in the source


class Draft:
    """`conditions` are limits on sizes beside those that the capture has found."""

    def __init__(
        self, capture: Capture, conditions: Sequence[Any] = (), in_training: Sequence[Any] = ()
    ) -> None:
        self.tree = tree = Tree(capture.module, capture.specs)
        graphs = [Graph(program, tree) for program in capture.programs]
        given, arguments = graphs[0].arguments, capture.arguments
        self.limits = limits = roots.limits_of([x.arguments for x in graphs], tensors_in(arguments))
        for first, second in (pair for graph in graphs for pair in graph.equal_sizes):
            limits.identify(first, second)
        for graph in graphs:
            limits.check_rounding(graph.sizes())
        limits.conditions |= dict.fromkeys(conditions, True)
        self.shapes = [tuple(map(limits.settled, shape_of(node))) for node in given]
        names = roots.names_of_sizes(self.shapes, {*tree.root.fields, *tree.root.members})
        self._functions = {each.__name__: each for each in capture.translations.values()}
        self._as_written = capture.as_written
        taken = {*source.GLOBALS, *self._functions}
        if self._as_written:
            taken |= source.own_names(capture.specs.values(), self._functions)
        nests, rates = roots.Nests(taken), rates_in(graphs[0], graphs[-1])
        shared = limits, capture.parameters, capture.translations, frozenset(taken), rates
        contexts = [Context(graph, bool(mode), *shared) for mode, graph in enumerate(graphs)]
        roots.write_root(contexts, arguments, names, nests, in_training)
        self.shapes = [tuple(map(limits.settled, shape)) for shape in self.shapes]
        problems = [*capture.problems]
        for graph in graphs:
            problems += (x for key, x in capture.changes.items() if key in graph.attributes)
        usual = {*contexts[0].graph.problems, *contexts[0].problems}
        found = (x for each in contexts for x in (*each.graph.problems, *each.problems))
        problems += (x._replace(in_training=x not in usual) for x in found)
        if problems:
            raise refusal(capture.module, problems)
        tree.drop_idle_parts({place for graph in graphs for place in graph.touched})
        fields = source.Fields()
        patterns = roots.patterns(arguments, given, self.shapes, names, nests)
        self.signature = ", ".join(f"{name}={code}" for name, code in patterns.items())
        self.signature += "".join(f", {roots.shown(x, names)}" for x in limits.tests(names))
        self.signature += "".join(f", {roots.shown(x, names)} in training" for x in in_training)
        decorator = f"@shaped({', '.join(patterns.values())})"
        families = Families(tree, taken, fields.declare, decorator, {*names.values()})
        top, self.constants = families.write(), fields.constants
        self._definitions = [*nests.definitions(), *map("\n".join, families.classes)]
        self._assignments = {**dict(families.shared.values()), "model": top}
        self._own_specs = {name: unit.spec for unit, name in families.own_specs.items()}
        name = type(capture.module).__name__
        self._title = f"{name if is_name(name) else 'A module'}, imported from PyTorch."

    def shapes_at(self, sizes: Mapping[Any, int]) -> list[list[int]]:
        """Those of the arguments."""
        return [[int(sympy.sympify(n).subs(sizes)) for n in shape] for shape in self.shapes]

    def text(self, constants_file: str | None) -> str:
        """Its source, which reads `constants` from that file if there are any."""
        copied = dict(self._functions)
        made = {name: source.constructor_of(x, copied) for name, x in self._own_specs.items()}
        assignments = made | self._assignments
        return source.file_text(self._title, self._definitions, assignments, copied, constants_file)

    def spec(self) -> Layer:
        """With the module's weights."""
        if self._as_written:
            text, given = self.text(None), {}
        else:
            text = source.file_text(self._title, self._definitions, self._assignments, {}, None)
            given = {**self._own_specs, **self._functions}
        spec = _executed(text, {**given, "CONSTANTS": self.constants})
        arrays: dict[str, object] = {}
        for unit in self.tree.units.values():
            own = {each.name: each.tensor for each in unit.fields.values() if each.is_saved}
            if unit.spec:
                own = {
                    k: x
                    for k, x in unit.module.state_dict().items()
                    if k in array_fields(unit.spec)
                }
            arrays |= {join(unit.path, path): x.detach().numpy() for path, x in own.items()}
        return replace_all(spec, arrays)


def _executed(text: str, given: Mapping[str, Any]) -> Layer:
    name = f"isolayer_imported_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    file = f"{name}.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    members: dict[str, Any] = {"__name__": name, **given}
    sys.modules[name] = ModuleType(name)  # dataclasses looks it up
    try:
        exec(compile(text, file, "exec", dont_inherit=True), members)
    finally:
        del sys.modules[name]
    return members["model"]
