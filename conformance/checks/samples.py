"""`SampledCheck`: the base class of the checks that are too costly to run on every case."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.checks.base import Check, Task
from isolayer.conformance.checks.experiments import Observation
from isolayer.conformance.checks.values import Values
from isolayer.conformance.checks.verdicts import Verdict, like
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.rounds import DEEP_SAMPLE_SIZE, LARGE, SAMPLE_SIZE, SPECIAL

PRECISIONS = ("bfloat16", "float16", "float64")


class SampledCheck(Check, ABC):
    """A check that makes runs of its own, such as a compiled one, on a few cases."""

    @abstractmethod
    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        """The comparisons to make on a sample of cases."""

    def tasks_for_extremes(self, cases: Sequence[Case]) -> Iterator[Task]:
        """The comparisons to make on special values and large sizes: by default, none."""
        return iter(())

    def tasks(self) -> Iterator[Task]:
        """Each should be judged before the next is asked for."""
        model = self.model
        sample = model.round.sample(DEEP_SAMPLE_SIZE if model.deep else SAMPLE_SIZE)
        # Their plain run pointed at this check, so no other one reports them.
        suspects = [case for case, name in model.suspects.items() if name == self.name]
        cases = list(dict.fromkeys([*suspects[:SAMPLE_SIZE], *sample]))
        if model.is_port:
            cases += model.cases_in_the_other_mode
        yield from self.tasks_for(cases)
        # No compiled model of that size is kept for another case.
        kinds = [LARGE] if self.traced.weights > BULKY else [SPECIAL, LARGE]
        yield from self.tasks_for_extremes(
            [c for c in model.round.of_kind(*kinds) if c not in cases]
        )
        # The first few may have been excused. The rest are no fair sample, so they are not counted.
        for task in self.tasks_for([case for case in suspects if case not in cases]):
            if not self.findings.failures:
                yield task._replace(is_counted=False)

    def without_baseline(self, expected: Expectation) -> Verdict:
        """The verdict on a case whose plain run failed."""
        if "values" in self.model.checks:
            return Verdict.left_to_values()
        return Values(self.model, self.findings).judge(expected)

    def beside_baseline(self, seen: Observation, expected: Expectation) -> Verdict:
        """Compares a run with the plain one, since a fault that both have is another check's."""
        plain = self.model.baseline(expected).seen
        if plain.error or plain.refusal:
            return self.without_baseline(expected)
        return compare_runs(seen, plain, expected)


def compare_runs(seen: Observation, plain: Observation, expected: Expectation) -> Verdict:
    """Holds one run to another, within the case's tolerances."""
    if (verdict := Verdict()).has_failed_to_run(seen):
        return verdict
    if expected.values_skipped:
        return Verdict.unjudged(expected.values_skipped)
    return verdict.results(seen, like(plain, expected))
