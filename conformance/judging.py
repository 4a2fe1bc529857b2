"""The five checks, for one spec on one backend."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.backends import driving, move
from isolayer.backends.models import places, reach
from isolayer.backends.registry import Backend
from isolayer.conformance.comparing import broken_zeros, difference, first_of
from isolayer.conformance.oracle import Expectation, Target
from isolayer.conformance.report import CHECKS, Finding, Tally
from isolayer.spec import Layer
from isolayer.spec.structure import array_fields

# The field or argument concerned, if there is one, and what is wrong, if anything is.
Problems: TypeAlias = Iterator[tuple[str | None, str | None]]
Comparison: TypeAlias = Callable[[NDArray[Any], Target], str | None]

_PLACEMENT_CASES = 2
_NAN_HINT = (
    "; ops.where hides a NaN from gradients only if the expression feeds that one branch, "
    "so compute it afresh for each"
)


class Judge:
    """`make(kernels)` gives a new model; with None it takes the mode under test."""

    def __init__(self, spec: Layer, backend: Backend, make: Callable[[str | None], Any]) -> None:
        self._fields, self._make = array_fields(spec), make
        self._driver, self._to_numpy = backend.driver, backend.runtime.to_numpy
        self.tallies = {check: Tally() for check in CHECKS}

    def run(self, expectations: Sequence[Expectation]) -> None:
        for expected in expectations:
            if expected.is_decided:
                self._judge_training(expected)
            else:
                self.tallies["values"].undecided += 1
        for expected in _for_placement(expectations):
            self._record("placement", expected, self._placement(expected))

    def _record(self, check: str, expected: Expectation, problems: Problems) -> None:
        """A check that has nothing to compare does not count the case."""
        tally = self.tallies[check]
        found: list[tuple[str | None, str | None]] = []
        try:
            found.extend(problems)
        except Exception as error:
            found.append((None, _raised(error)))
        tally.judged += bool(found) and not expected.case.is_empty
        for field, problem in found:
            if problem and all(known.field != field for known in tally.findings):
                tally.findings.append(Finding(field, problem, str(expected.case)))

    def _model_for(self, expected: Expectation, kernels: str | None = None) -> Any:
        model = self._make(kernels)
        return (
            model if expected.case.is_as_built else self._driver.write(model, expected.case.fields)
        )

    def _differentiate(
        self, model: Any, expected: Expectation, device: Any = None
    ) -> driving.Outcome:
        case = expected.case
        call = driving.Invocation(case.method, case.training, case.arguments, expected.upstream)
        return self._driver.differentiate(model, call, device)

    def _judge_training(self, expected: Expectation) -> None:
        model = self._model_for(expected)
        if expected.case.is_as_built:
            self._record("roles", expected, self._initial_values(model, expected))
        try:
            outcome = self._differentiate(model, expected)
        except Exception as error:
            self._record("values", expected, iter([(None, _raised(error))]))
            return
        self._record("values", expected, self._outputs(outcome, expected, difference))
        if not expected.has_gradients:
            is_due = bool(expected.input_gradients or expected.field_gradients)
            self.tallies["gradients"].undecided += is_due
            return
        self._record("gradients", expected, self._gradients(outcome, expected, difference))
        trained = outcome.step()
        self._record("roles", expected, self._roles(trained, outcome, expected))
        self._record("sparsity", expected, self._sparsity(trained, outcome, expected))

    def _stored(self, model: Any, path: str) -> NDArray[Any]:
        return self._to_numpy(reach(model, path))

    def _initial_values(self, model: Any, expected: Expectation) -> Problems:
        for path, initial in expected.case.fields.items():
            stored = self._stored(model, path)
            problem = first_of(stored != initial, stored, initial)
            yield path, problem and f"its initial value {problem}"

    def _outputs(
        self, outcome: driving.Outcome, expected: Expectation, compare: Comparison
    ) -> Problems:
        for index, (got, target) in enumerate(zip(outcome.outputs, expected.outputs, strict=True)):
            problem = compare(self._to_numpy(got), target)
            name = f"output {index}" if len(expected.outputs) > 1 else "the output"
            yield None, problem and f"{name} {problem}"

    def _gradients(
        self, outcome: driving.Outcome, expected: Expectation, compare: Comparison
    ) -> Problems:
        for gradients, targets in (
            (outcome.field_gradients, expected.field_gradients),
            (outcome.input_gradients, expected.input_gradients),
        ):
            for name, target in targets.items():
                if gradients.get(name) is None:
                    is_due = np.any(np.abs(target.values) > target.tolerance)
                    yield name, "it got no gradient" if is_due else None
                    continue
                gradient = self._to_numpy(gradients[name])
                problem = compare(gradient, target)
                if problem and np.isnan(gradient).any():
                    problem += _NAN_HINT
                yield name, problem and f"its gradient {problem}"

    def _roles(self, trained: Any, outcome: driving.Outcome, expected: Expectation) -> Problems:
        for path, target in expected.buffers.items():
            problem = difference(self._stored(trained, path), target)
            if path in outcome.field_gradients:
                problem = "is among the trainables" + (f", and {problem}" if problem else "")
            yield path, problem and f"after a step with weight decay, this buffer {problem}"
        for path, target in expected.field_gradients.items():
            before = expected.case.fields[path].astype(np.float64)
            step = driving.LEARNING_RATE * (target.values + driving.WEIGHT_DECAY * before)
            is_due = np.any(
                (np.abs(target.values) > target.tolerance) & (np.abs(step) > np.abs(before) / 16)
            )
            is_stuck = is_due and np.array_equal(self._stored(trained, path), before)
            yield path, "the optimiser did not change this trainable" if is_stuck else None

    def _sparsity(self, trained: Any, outcome: driving.Outcome, expected: Expectation) -> Problems:
        targets = [
            *expected.outputs,
            *expected.field_gradients.values(),
            *expected.input_gradients.values(),
        ]
        if not any(target.zeros.any() for target in targets):
            return
        yield from self._outputs(outcome, expected, broken_zeros)
        for name, problem in self._gradients(outcome, expected, broken_zeros):
            mask = self._fields[name].mask if name in self._fields else None
            yield name, problem and problem + (f"; its mask is {mask}" if mask else "")
        before = expected.case.fields
        for path, field in self._fields.items():
            if field.mask and not np.any(before[path][~before[field.mask]]):
                stored = self._stored(trained, path)
                problem = first_of(
                    ~before[field.mask] & (stored != 0), stored, np.zeros(stored.shape)
                )
                yield path, problem and f"after training, where {field.mask} is false, it {problem}"

    def _placement(self, expected: Expectation) -> Problems:
        # XLA, which is what notices a misplaced TensorFlow variable, cannot call a CPU kernel.
        model = self._model_for(expected, "auto")
        with self._driver.second_device() as (device, description):
            self.tallies["placement"].note = description

            def misplaced(what: str, arrays: Mapping[Any, Any]) -> Problems:
                for name, array in arrays.items():
                    found = device if array is None else self._driver.device_of(array)
                    field = name if isinstance(name, str) else None
                    yield field, None if found == device else f"{what} on {found}, not on {device}"

            model = move(model, device)
            fields = {path: reach(model, path) for path in [*self._fields, *places(model)]}
            left = list(misplaced("the move left it", fields))
            yield from left
            if any(problem for _, problem in left):
                return
            outcome = self._differentiate(model, expected, device)
            yield from misplaced("the output is", dict(enumerate(outcome.outputs)))
            yield from misplaced(
                "its gradient is", {**outcome.field_gradients, **outcome.input_gradients}
            )
            # A fault that shows on the first device too is not one of placement.
            if not self.tallies["values"].findings:
                yield from self._outputs(outcome, expected, difference)
            if expected.has_gradients and not self.tallies["gradients"].findings:
                yield from self._gradients(outcome, expected, difference)


def _for_placement(expectations: Sequence[Expectation]) -> Iterator[Expectation]:
    """The first few decided cases of each method, mode and set of arguments."""
    taken: dict[Any, int] = {}
    for expected in expectations:
        case = expected.case
        key = case.method, case.training, tuple(x is None for x in case.arguments.values())
        if expected.is_decided and taken.setdefault(key, 0) < _PLACEMENT_CASES:
            taken[key] += 1
            yield expected


def _raised(error: Exception) -> str:
    return "it raised " + "".join(traceback.format_exception_only(error)).strip()[:2000]
