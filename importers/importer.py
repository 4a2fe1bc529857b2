"""From a PyTorch module to a spec: rehearse, capture, write and verify."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from isolayer.backends.codegen.syntax import is_name
from isolayer.importers import capture, intake
from isolayer.importers.drafts import Capture, Draft
from isolayer.importers.examples import Example, plain, resized, tensors_in
from isolayer.importers.problems import Frame, Problem, authors_frame, listed, refusal, summary
from isolayer.importers.rehearsal import Rehearsal, in_mode, without_changes
from isolayer.importers.rewrites import IntricateSizeError
from isolayer.importers.stand_ins import with_stand_ins
from isolayer.importers.survey import survey
from isolayer.importers.verification import TOLERANCE, Difference, UnrunnableError, Verifier
from isolayer.spec import Layer, SpecError

_INTRICATE = (
    "its sizes grow too intricate for PyTorch to follow, so only the batch stays open. Import it "
    "at the sizes that you need."
)
_OWN_CODE = (
    "Check your translations and specs. A spec gets only those weights whose names and layouts are "
    "the submodule's, and its file gets no other array."
)
_UNSEEN = (
    "A capture does not see what Python code does beside PyTorch. "
    "Give a spec for such a module with Importer(specs=...)."
)


class DisagreementError(Exception):
    pass


class Import(NamedTuple):
    spec: Layer  # with the weights
    model: Any  # the same, lowered to PyTorch
    draft: Draft
    notes: list[str]
    difference: Difference

    def report(self) -> str:
        lines = [f"note: {note}" for note in dict.fromkeys(self.notes)]
        lines.append(f"takes: {self.draft.signature}")
        lines.append(f"verified: the largest relative difference is {self.difference}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Importer:
    """`from_torch`, with your own code where an operator or a submodule cannot be imported.

    `translations` has a function of `ops` for an operator, which gets that operator's arguments.
    `specs` has a spec for a submodule's path, which gets the tensors of each call by position.
    With `evaluation_only` the spec computes in both modes what the module does in evaluation.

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
    evaluation_only: bool = False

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
        functions = {*self.translations.values()}
        if len({each.__name__ for each in functions}) < len(functions):
            raise SpecError("two functions in translations have the same name. Rename one.")

    def _kept(self) -> set[Any]:
        packets = (x for x in self.translations if hasattr(x, "overloads"))
        return {*self.translations, *(getattr(x, name) for x in packets for name in x.overloads())}

    def _captured(
        self, module: nn.Module, example: Example, arguments: dict[str, Any], seen: Rehearsal
    ) -> capture.Captured:
        """In the module's present mode."""

        def rehearse() -> None:
            without_changes(module, *example.copied_call(arguments))

        with with_stand_ins(module, self.specs, rehearse):
            try:
                return capture.captured(module, example, arguments, self._kept(), seen.tracked)
            except IntricateSizeError:
                example.has_fixed_sizes = True
            return capture.captured(module, example, arguments, self._kept(), seen.tracked)

    def _outside_specs(self, problems: Iterable[Problem]) -> list[Problem]:
        replaced = tuple(f"{path}." for path in self.specs)
        return [x for x in problems if not f"{x.path}.".startswith(replaced)]

    def _capture(
        self, module: nn.Module, example: Example, arguments: dict[str, Any], as_written: bool
    ) -> Capture:
        modes, seen = [False] if self.evaluation_only else [False, True], Rehearsal()
        for training in modes:
            with in_mode(module, training), _running_theirs(module, training):
                seen.watch(module, *example.copied_call(arguments))
        programs, problems = [], self._outside_specs(seen.problems)
        for training in modes:
            with in_mode(module, training):
                try:
                    programs.append(self._captured(module, example, arguments, seen))
                except Exception as error:
                    places = survey(module, *example.copied_call(arguments), self._kept())
                    whole = Problem("", None, f"torch.export cannot capture it. {summary(error)}")
                    found = self._outside_specs(places) or [whole]
                    problems += [x._replace(in_training=training) for x in found]
                    raise refusal(module, problems) from error
        found_so_far = seen.parameters, problems, self._outside_specs(seen.suspects), seen.changes
        return Capture(
            module, arguments, programs, *found_so_far, self.translations, self.specs, as_written
        )

    def run(self, module: nn.Module, args: Any, kwargs: Any, as_written: bool = False) -> Import:
        """As `from_torch`, but it prints nothing, and also gives the source and the evidence.

        With `as_written` it verifies the source by itself, with its copies of your own code.
        """
        module = intake.in_float32(module)
        self._check(module)
        with intake.plainly():
            example = Example(module, args, kwargs)
            notes = [*self._notes(module, example)]

            def attempt(arguments: dict[str, Any]) -> Import:
                return _verified(
                    self._capture(module, example, arguments, as_written), example, notes
                )

            try:
                return _most_open(attempt, module, example)
            except UnrunnableError as error:
                problem = Problem("", None, f"its translation is refused: {error}")
                raise refusal(module, [problem]) from error
            except DisagreementError as error:
                raise SpecError(str(error)) from None

    def _notes(self, module: nn.Module, example: Example) -> Iterator[str]:
        """From the first call, which also shows whether the example is one."""
        if not example.arguments:
            raise SpecError(
                "the example call has no torch.Tensor. Give the module's arguments after it."
            )
        dropped: list[object] = []
        with in_mode(module, False), _running_theirs(module, False):
            result = without_changes(module, *example.copied_call(example.arguments))
        if not tensors_in(plain(result, dropped.append)):
            raise SpecError(
                f"{type(module).__name__} gives a {type(result).__name__}. Have it return tensors, "
                "alone or in tuples, lists, dicts or dataclasses."
            )
        for kind in (type(x).__name__ for x in dropped):
            yield f"its result holds an object of type {kind}, which is left out."
        if example.fixed:
            yield f"these arguments stay as in the example: {', '.join(example.fixed)}."
        if self.evaluation_only:
            yield "in both modes the spec computes what the module does in evaluation."
        elif module.training and (own := [k for k, x in module.named_modules() if not x.training]):
            yield f"{own[0]} was set to evaluation by itself. In the spec it follows the model."


@contextlib.contextmanager
def _running_theirs(module: nn.Module, training: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = [Frame(x.f_code.co_filename, n) for x, n in traceback.walk_tb(error.__traceback__)]
        mode = "training" if training else "evaluation"
        text = f"the example call fails in {mode}. Give one that it accepts. {summary(error)}"
        raise refusal(module, [Problem("", authors_frame(frames), text, training)]) from error


def _most_open(attempt: Callable[[Any], Import], module: nn.Module, example: Example) -> Import:
    """PyTorch captures a size of 1 as fixed, so a larger call is captured where that agrees too."""
    arguments, found = _with_batch_of_two(module, example), None
    if arguments is not example.arguments:
        with contextlib.suppress(UnrunnableError, DisagreementError):
            found = attempt(arguments)
    found = found or attempt(example.arguments)
    limits = found.draft.limits
    if pinned := limits.pinned():
        larger = {x: n * (2 if x in pinned else 1) for x, n in limits.example.items()}
        with contextlib.suppress(UnrunnableError, DisagreementError, SpecError):
            return attempt(resized(example.arguments, found.draft.shapes_at(larger)))
    return found


def _verified(found: Capture, example: Example, notes: list[str]) -> Import:
    """A capture takes each open size to be above 1, and so misses a branch on that."""
    draft = Draft(found)
    verifier = Verifier(found.module, example, draft)
    trains = len(found.programs) > 1
    differences = [verifier.at_the_example(), *verifier.at_other_sizes(False)]
    differences += (
        [*verifier.in_training(found.arguments), *verifier.at_other_sizes(True)] if trains else []
    )
    if (largest := max(differences)).size > TOLERANCE:
        causes = [f"- {x}" for x in listed(found.suspects)]
        causes += [_OWN_CODE] if found.specs or found.translations else []
        heading = f"the import of {type(found.module).__name__} disagrees with it by {largest}."
        raise DisagreementError("\n".join([heading, *(causes or [_UNSEEN])]))
    always = verifier.sizes_that_differ_at_one(False)
    in_training = verifier.sizes_that_differ_at_one(True, always) if trains else []
    limits = [*(size >= 2 for size in always), *verifier.limits_on_small_sizes()]
    if limits or in_training:
        draft = Draft(found, limits, [size >= 2 for size in in_training])
        verifier = Verifier(found.module, example, draft)
    notes = [
        *notes,
        *[_INTRICATE] * example.has_fixed_sizes,
        *listed(found.suspects),
        *draft.tree.notes,
        *verifier.notes(),
    ]
    return Import(verifier.spec, verifier.model, draft, notes, largest)


def from_torch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Layer:
    """A spec with the module's weights, from one example call. It is verified against the module.

    >>> import torch
    >>> from isolayer.importers import from_torch
    >>> spec = from_torch(torch.nn.Linear(3, 2), torch.ones(5, 3))
    >>> lower(spec, "jax")(np.ones((7, 3))).shape
    (7, 2)
    """
    return Importer().from_torch(module, *args, **kwargs)


def _with_batch_of_two(module: nn.Module, example: Example) -> dict[str, Any]:
    """PyTorch would capture a size of 1 as fixed."""
    shapes = [[*x.shape] for x in tensors_in(example.arguments)]
    doubled = [[2, *shape[1:]] if shape[:1] == [1] else shape for shape in shapes]
    if doubled == shapes or shapes[0][:1] != [1]:
        return example.arguments
    try:
        with in_mode(module, False):
            without_changes(module, *example.in_call(resized(example.arguments, doubled)))
    except Exception:  # then it is no batch
        return example.arguments
    return resized(example.arguments, doubled)
