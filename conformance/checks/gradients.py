"""`gradients`: they match the reference's and finite differences, and reach every trainable."""

import numpy as np

from isolayer.conformance.cases.case import is_empty
from isolayer.conformance.cases.tape import Source
from isolayer.conformance.cases.traced_spec import Form, TracedSpec
from isolayer.conformance.checks.base import CrossBackendCheck
from isolayer.conformance.checks.experiments import Observation
from isolayer.conformance.checks.verdicts import Verdict, wrong_shape
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.finite_differences import STEP
from isolayer.conformance.oracle.rounds import USUAL, Round
from isolayer.spec.passes.lost_gradients import Cut, expecting_gradients, lost_gradients

_FLOAT64_SHARE = 2.0**-29  # a tolerance is for float32, and the reference rounds this much less
_FEWEST_CASES_FOR_ZERO = 8


class Gradients(CrossBackendCheck):
    name = "gradients"

    def compare(self, verdict: Verdict, seen: Observation, expected: Expectation) -> Verdict:
        return verdict.gradients(seen, expected, verdict.compare)

    def judge(self, expected: Expectation) -> Verdict:
        if not expected.gradients:
            return Verdict.unjudged()
        seen, unfinished = self.plain_run(expected)
        if unfinished:
            return unfinished
        verdict = Verdict().outputs(seen, expected, wrong_shape)
        if verdict.problems:  # no upstream gradient fits such an output
            return verdict
        if expected.gradients_skipped:
            return Verdict.unjudged(expected.gradients_skipped)
        if not self.compare(verdict, seen, expected).problems:
            _compare_slopes(verdict, seen, expected)
        return verdict


def _compare_slopes(verdict: Verdict, seen: Observation, expected: Expectation) -> None:
    """Finite differences catch a gradient rule that is wrong in the reference too."""
    rounding = sum(
        np.sum(np.abs(g) * target.tolerance) * _FLOAT64_SHARE / STEP
        for g, target in zip(expected.upstream, expected.outputs, strict=True)
        if g is not None
    )
    for source, slope in expected.slopes.items():
        if slope and source in seen.gradients:
            got = np.sum(seen.gradients[source].astype(float) * slope.direction)
            tolerance = np.sum(expected.gradients[source].tolerance * np.abs(slope.direction))
            if abs(got - slope.value) > tolerance + 8 * slope.uncertainty + rounding:
                verdict.add(
                    source.name,
                    f"in a drawn direction its gradient has the slope {got:.7g}, and finite "
                    f"differences of the reference give {slope.value:.7g}",
                )


class GradientReach:
    """Finds the trainables that no gradient reaches, by the graph or else in any round's cases."""

    def __init__(self, traced: TracedSpec) -> None:
        self._traced, self._forms = traced, set[Form]()
        self._zeros = [p for p in expecting_gradients(traced.program) if traced.initial[p].size]
        self._drawn = self._judged = 0

    def add(self, round_: Round) -> None:
        for case in round_.of_kind(USUAL):
            expected = round_.expected(case)
            self._forms.add(self._traced.form(case))
            self._drawn += 1
            if not (expected.gradients_skipped or is_empty(case)):
                self._judged += 1
            gradients = expected.gradients
            self._zeros = [p for p in self._zeros if gradients[Source(p, True)].zeros.all()]

    def unreached(self) -> dict[str, Cut]:
        found = lost_gradients(self._traced.program)
        if self._drawn and self._judged >= _FEWEST_CASES_FOR_ZERO * len(self._forms):
            for path in self._zeros:
                found.setdefault(path, Cut(f"its gradient is exactly 0 in all {self._drawn} cases"))
        return found
