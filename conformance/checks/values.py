"""`values`: outputs have the reference's shapes, dtypes and numbers."""

from isolayer.conformance.checks.base import CrossBackendCheck
from isolayer.conformance.checks.experiments import Observation, UnavailableError
from isolayer.conformance.checks.verdicts import Verdict, wrong_type
from isolayer.conformance.oracle.expectations import Expectation


class Values(CrossBackendCheck):
    name = "values"

    def compare(self, verdict: Verdict, seen: Observation, expected: Expectation) -> Verdict:
        return verdict.outputs(seen, expected, verdict.compare)

    def judge(self, expected: Expectation) -> Verdict:
        seen = self.model.baseline(expected).seen
        if seen.refusal:
            raise UnavailableError(seen.refusal)
        if (verdict := Verdict()).has_failed_to_run(seen):
            return verdict
        verdict = Verdict.unless_skipped(expected.values_skipped)
        for name in seen.overwritten:
            verdict.add(name, "the call overwrote this argument, which its caller still holds")
        if expected.values_skipped:
            return verdict.outputs(seen, expected, wrong_type)
        return self.compare(verdict, seen, expected)
