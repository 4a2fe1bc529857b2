"""`placement`: after a move, every array is on the second device, with the same numbers."""

from collections.abc import Iterator, Sequence

from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.base import Task
from isolayer.conformance.checks.samples import SampledCheck
from isolayer.conformance.checks.verdicts import Verdict
from isolayer.conformance.oracle.expectations import Expectation


class Placement(SampledCheck):
    name = "placement"

    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        return (Task(self, self.judge, case) for case in cases)

    def judge(self, expected: Expectation) -> Verdict:
        # The second device may have no kernel.
        overrides = {"kernels": "auto"} | self.model.baseline(expected).overrides
        seen = self.model.observe(expected, moves=True, **overrides)
        verdict = Verdict() if seen.misplaced else self.beside_baseline(seen, expected)
        for field, problem in seen.misplaced:
            verdict.add(field, problem)
        if seen.device:
            verdict.notes.append(seen.device)
        return verdict
