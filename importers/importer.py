"""From a PyTorch module to a spec: rehearse, capture, write and verify."""

import copy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from isolayer.backends.codegen.syntax import is_name
from isolayer.importers import capture, rehearsal
from isolayer.importers.drafts import Capture, Draft
from isolayer.importers.examples import Example, plain, resized, tensors_in
from isolayer.importers.operators import name_in_table
from isolayer.importers.problems import Problem, refusal
from isolayer.importers.tree import Tree
from isolayer.importers.verification import TOLERANCE, Difference, UnrunnableError, Verifier
from isolayer.spec import Layer, SpecError


class Import(NamedTuple):
    spec: Layer  # with the weights
    model: Any  # the same, lowered to PyTorch
    draft: Draft
    notes: list[str]
    difference: Difference

    def report(self) -> str:
        lines = [f"note: {note}" for note in dict.fromkeys(self.notes)]
        return "\n".join(
            [*lines, f"verified: the largest relative difference is {self.difference}"]
        )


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
        print(found.report(), file=sys.stderr)
        return found.spec

    def _check(self, module: nn.Module) -> None:
        paths = dict(module.named_modules(remove_duplicate=False))
        for path, spec in self.specs.items():
            if not path or path not in paths or not isinstance(spec, Layer):
                raise SpecError(
                    f"specs has {path!r}: {spec!r}. Give the path of a submodule, and a spec."
                )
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

    def _captured(
        self, module: nn.Module, example: Example, arguments: dict[str, Any], earlier: list[Problem]
    ) -> tuple[Any, Any]:
        """In the module's present mode."""

        def call() -> Any:
            return example.in_call(copy.deepcopy(arguments))

        def rehearse() -> None:
            rehearsal.without_changes(module, *call())

        try:
            with capture.with_stand_ins(module, self.specs, rehearse):
                return capture.captured(module, example, arguments, self._kept())
        except Exception as error:
            known = self._kept() | {*capture.decompositions(())}
            args, kwargs = call()
            places = rehearsal.survey(
                module, args, kwargs, lambda x: x in known or bool(name_in_table(x))
            )
            replaced = tuple(f"{path}." for path in self.specs)
            problems = [x for x in places if not f"{x.path}.".startswith(replaced)]
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            problems = problems or [Problem("", None, f"torch.export cannot capture it. {cause}")]
            raise refusal(module, [*earlier, *problems]) from error

    def run(self, module: nn.Module, args: Any, kwargs: Any) -> Import:
        module = _in_float32(module)
        self._check(module)
        example, notes = Example(module, args, kwargs), list[str]()
        if not example.arguments:
            raise SpecError("the example call has no tensor. Give the module's arguments after it.")
        if problems := Tree(module, self.specs).problems:
            raise refusal(module, problems)
        with rehearsal.in_mode(module, False):
            result, parameters, problems = rehearsal.rehearse(
                module, *example.in_call(copy.deepcopy(example.arguments))
            )
            arguments = _with_batch_of_two(module, example)
        plain(
            result,
            lambda x: notes.append(f"its result holds a {type(x).__name__}, which is left out."),
        )
        if example.fixed:
            notes.append(f"these arguments stay as in the example: {', '.join(example.fixed)}.")
        for given in [arguments, example.arguments][arguments is example.arguments :]:
            programs = []
            for training in False, True:
                with rehearsal.in_mode(module, training):
                    programs.append(self._captured(module, example, given, problems))
            own = self.translations, self.specs
            try:
                return _verified(
                    Capture(module, given, programs, parameters, problems, *own), example, notes
                )
            except UnrunnableError as error:  # perhaps because what was doubled is no batch
                failure = Problem("", None, f"its translation is refused: {error}")
        raise refusal(module, [failure])


def _verified(found: Capture, example: Example, notes: list[str]) -> Import:
    """A capture takes each open size to be above 1, and so misses a branch on that."""
    draft = Draft(found)
    verifier = Verifier(found.module, example, draft)
    differences = [
        verifier.at_the_example(),
        *verifier.in_training(found.arguments),
        *verifier.at_other_sizes(),
    ]
    if (largest := max(differences)).size > TOLERANCE:
        raise SpecError(
            f"the import of {type(found.module).__name__} disagrees with it by {largest}. A graph "
            "lacks the backward pass of a torch.autograd.Function, and whatever Python code does "
            "beside PyTorch. Give a spec for such a module with Importer(specs=...)."
        )
    if special := verifier.sizes_that_differ_at_one():
        draft = Draft(found, [size >= 2 for size in special])
        verifier = Verifier(found.module, example, draft)
    return Import(verifier.spec, verifier.model, draft, [*notes, *draft.tree.notes], largest)


def from_torch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Layer:
    """A spec with the module's weights, from one example call. It is verified against the module.

    >>> import torch
    >>> from isolayer.importers import from_torch
    >>> spec = from_torch(torch.nn.Linear(3, 2), torch.ones(5, 3))
    >>> lower(spec, "jax")(np.ones((7, 3))).shape
    (7, 2)
    """
    return Importer().from_torch(module, *args, **kwargs)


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
