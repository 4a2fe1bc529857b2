"""From a PyTorch module to a spec, stage by stage."""

import copy
import dataclasses
import hashlib
import linecache
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import nn

from isolayer import Layer
from isolayer.backends.codegen.syntax import is_name
from isolayer.importers import capture, rehearsal, roots, source
from isolayer.importers.bodies import Context, shape_of
from isolayer.importers.calls import Graph, rates_in
from isolayer.importers.examples import Example, plain, resized, tensors_in
from isolayer.importers.families import Families
from isolayer.importers.operators import name_in_table
from isolayer.importers.problems import Problem, refusal
from isolayer.importers.sizes import Limits
from isolayer.importers.tree import Tree
from isolayer.importers.verification import TOLERANCE, Difference, Verifier
from isolayer.spec import SpecError
from isolayer.spec.editing import replace_all
from isolayer.spec.ir.values import Array, join
from isolayer.spec.structure import array_fields


@dataclass
class Import:
    spec: Layer  # with the weights
    model: Any  # the same, lowered to PyTorch
    text: Callable[[str], str]  # its source, from the name of the file that has `constants`
    constants: dict[str, Array]
    notes: list[str]
    difference: Difference


@dataclass(frozen=True)
class Importer:
    """`from_torch`, with your own code where an operator or a submodule cannot be imported.

    `translations` has a function of `ops` for an operator, which gets that operator's arguments.
    `specs` has a spec for a submodule's path, which gets the tensors of each call by position.

    >>> import torch
    >>> from isolayer.importers import Importer
    >>> def relu(x):
    ...     return ops.maximum(x, 0)
    >>> importer = Importer(translations={torch.ops.aten.relu: relu})
    >>> lower(importer.from_torch(torch.nn.ReLU(), torch.ones(3)), "numpy")([-1, 2])
    array([0., 2.])
    """

    translations: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    specs: Mapping[str, Layer] = field(default_factory=dict)

    def from_torch(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Layer:
        found = self.run(module, args, kwargs)
        print(report(found), file=sys.stderr)
        return found.spec

    def _check(self, module: nn.Module) -> None:
        paths = dict(module.named_modules(remove_duplicate=False))
        for path, spec in self.specs.items():
            if not path or path not in paths or not isinstance(spec, Layer):
                raise SpecError(f"specs has {path!r}: {spec!r}. Give the path of a submodule, and a spec.")
        for operator, function in self.translations.items():
            is_operator = hasattr(operator, "overloads") or hasattr(operator, "overloadpacket")
            if not is_operator or not is_name(getattr(function, "__name__", "")):
                raise SpecError(
                    f"translations has {operator!r}: {function!r}. Give an operator, such as "
                    "torch.ops.aten.erfinv, and a function that has a name."
                )

    def _kept(self) -> set[Any]:
        packets = (x for x in self.translations if hasattr(x, "overloads"))
        return {*self.translations, *(getattr(x, name) for x in packets for name in x.overloads())}

    def _captured(self, module: nn.Module, example: Example, arguments: dict[str, Any], problems: list[Problem]) -> list[Any]:
        """For evaluation, and for training."""

        def call() -> Any:
            return example.in_call(copy.deepcopy(arguments))

        found = []
        for training in False, True:
            with rehearsal.in_mode(module, training):
                try:
                    with capture.with_stand_ins(module, self.specs, lambda: rehearsal.without_changes(module, *call())):
                        found.append(capture.captured(module, example, arguments, self._kept()))
                except Exception as error:
                    known = self._kept() | {*capture.decompositions(())}
                    places = rehearsal.survey(module, *call(), lambda op: op in known or bool(name_in_table(op)))
                    problems += (x for x in places if not any(f"{x.path}.".startswith(f"{path}.") for path in self.specs))
                    cause = f"torch.export could not capture it. {type(error).__name__}: {str(error).strip().splitlines()[0]}"
                    raise refusal(module, problems or [Problem("", None, cause)]) from error
        return found

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Import:
        module = _in_float32(module)
        self._check(module)
        example, notes = Example(module, args, kwargs), list[str]()
        if not example.arguments:
            raise SpecError("the example call has no tensor. Give the module's arguments after it.")
        with rehearsal.in_mode(module, False):
            result, parameters, problems = rehearsal.rehearse(module, *example.in_call(copy.deepcopy(example.arguments)))
            arguments = _with_batch_of_two(module, example)
        plain(result, lambda x: notes.append(f"its result holds a {type(x).__name__}, which is left out."))
        if example.fixed:
            notes.append(f"these arguments stay as in the example: {', '.join(example.fixed)}.")
        tree = Tree(module, self.specs)
        graphs = [Graph(*each, tree) for each in self._captured(module, example, arguments, problems)]
        limits = roots.limits_of([graph.arguments for graph in graphs], tensors_in(arguments))
        shapes = [tuple(map(limits.settled, shape_of(node))) for node in graphs[0].arguments]
        names = roots.names_of_sizes(shapes, {*tree.root.fields, *tree.root.members})
        functions = {function.__name__: function for function in self.translations.values()}
        taken = {*source.GLOBALS, *functions}
        nests = roots.Nests(taken)
        contexts = [
            Context(graph, training, limits, parameters, self.translations, frozenset(taken), rates_in(*graphs))
            for graph, training in zip(graphs, (False, True), strict=True)
        ]
        roots.write_root(contexts, arguments, names, nests)
        problems += [*tree.problems, *(x for c in contexts for x in (*c.graph.problems, *c.problems))]
        if problems:
            raise refusal(module, problems)
        tree.drop_idle_layers()
        fields = source.Fields()
        families = Families(tree.root, taken, fields.declare)
        families.decorator = roots.declaration(arguments, graphs[0].arguments, shapes, names, nests)
        families.size_names = {*names.values()}
        top = families.write()
        definitions = [*nests.definitions(), *("\n".join(lines) for lines in families.classes)]
        assignments = {**dict(families.shared.values()), "model": top}
        name = type(module).__name__
        title = f"{name if is_name(name) else 'A module'}, imported from PyTorch."

        def text(constants_file: str) -> str:
            copied = dict(functions)
            made = {name: source.constructor_of(unit.spec, copied) for unit, name in families.own_specs.items()}
            return source.file_text(title, definitions, made | assignments, copied, constants_file)

        given = {name: unit.spec for unit, name in families.own_specs.items()}
        given |= {**functions, "CONSTANTS": fields.constants}
        spec = _with_weights(_executed(source.file_text(title, definitions, assignments, {}, None), given), tree)
        model, difference = _verified(module, spec, example, shapes, limits, arguments)
        return Import(spec, model, text, fields.constants, [*dict.fromkeys([*notes, *tree.notes])], difference)


def from_torch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Layer:
    """A spec with the module's weights, from one example call. It is verified against the module.

    >>> import torch
    >>> from isolayer.importers import from_torch
    >>> spec = from_torch(torch.nn.Linear(3, 2), torch.ones(5, 3))
    >>> lower(spec, "jax")(np.ones((7, 3))).shape
    (7, 2)
    """
    return Importer().from_torch(module, *args, **kwargs)


def report(found: Import) -> str:
    lines = [f"note: {note}" for note in found.notes]
    return "\n".join([*lines, f"verified: the largest relative difference is {found.difference}"])


def _in_float32(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise SpecError(f"from_torch takes a torch.nn.Module, and not a {type(module).__name__}.")
    arrays = [*module.parameters(), *module.buffers()]
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in arrays):
        return module
    return copy.deepcopy(module).cpu().float()


def _with_batch_of_two(module: nn.Module, example: Example) -> dict[str, Any]:
    """PyTorch would capture a size of 1 as fixed."""
    shapes = [[*x.shape] for x in tensors_in(example.arguments)]
    doubled = [[2, *shape[1:]] if shape[:1] == [1] else shape for shape in shapes]
    if doubled == shapes or shapes[0][:1] != [1]:
        return example.arguments
    try:
        rehearsal.without_changes(module, *example.in_call(resized(example.arguments, doubled)))
    except Exception:  # then it is no batch
        return example.arguments
    return resized(example.arguments, doubled)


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


def _with_weights(spec: Layer, tree: Tree) -> Layer:
    arrays = {
        join(unit.path, name): each.tensor.detach().numpy()
        for unit in tree.units.values()
        for name, each in unit.fields.items()
        if each.is_saved
    }
    for unit in tree.units.values():
        if unit.spec:
            own = array_fields(unit.spec)
            stored = unit.module.state_dict().items()
            arrays |= {join(unit.path, path): x.numpy() for path, x in stored if path in own}
    return replace_all(spec, arrays)


def _verified(module: nn.Module, spec: Layer, example: Example, shapes: Any, limits: Limits, arguments: dict[str, Any]) -> tuple[Any, Difference]:
    try:
        verifier = Verifier(module, spec, example)
        found = [verifier.difference(example.arguments, False), verifier.difference(arguments, True)]
    except SpecError as error:
        raise SpecError(f"{type(module).__name__} cannot be imported, since its translation is refused: {error}") from error
    found += verifier.at_other_sizes(shapes, limits.example, [*limits.conditions])
    largest = max(filter(None, found))
    if largest.size > TOLERANCE:
        raise SpecError(
            f"the import of {type(module).__name__} disagrees with it by {largest}. A graph lacks "
            "the backward pass of a torch.autograd.Function, and whatever Python code does beside "
            "PyTorch. Give a spec for such a module with Importer(specs=...)."
        )
    return verifier.model, largest
