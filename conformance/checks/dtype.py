"""`dtype`: a model that is cast to 16 or 64 bits has the right dtypes and numbers."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from isolayer.conformance.cases.arrays import stored_as
from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.base import Task
from isolayer.conformance.checks.samples import PRECISIONS, SampledCheck
from isolayer.conformance.checks.verdicts import Verdict, wrong_type
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.spec.ir import dtypes
from isolayer.spec.structure import path_to


class Dtype(SampledCheck):
    name = "dtype"
    names_op = True

    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        planned = self.model.round.cases
        cases = [case for case in cases if case not in planned or planned[case].is_cast]
        for precision, case in itertools.product(PRECISIONS, cases):
            plain, overrides = self.model.baseline(self.model.round.expected(case))
            if plain.error:
                yield Task(self, self.without_baseline, case)
            else:
                yield Task(
                    self, functools.partial(self.judge, overrides=overrides), case, precision
                )

    def overrides_for_recording(self, expected: Expectation) -> dict[str, str]:
        return {}  # a cast case has no plain run

    def judge(self, expected: Expectation, overrides: dict[str, str]) -> Verdict:
        seen = self.model.observe(expected, **overrides)
        verdict = Verdict.unless_skipped(expected.values_skipped)
        if verdict.has_failed_to_run(seen):
            return verdict.prefixed(f"cast to {expected.precision}")
        program = self.traced.program
        accumulators = {path_to(x, program.paths[x], name) for x, name in program.accumulators}
        for path, field in self.traced.fields.items():
            is_wide = path in accumulators and not self.model.is_port
            wanted = stored_as(dtypes.WIDE if is_wide else field.dtype, expected.precision)
            for stored in (seen.before[path], seen.after_call[path]):
                if dtypes.is_float(field.dtype) and stored.dtype != wanted:
                    verdict.add(path, f"it has dtype {stored.dtype}, should have {wanted}")
        verdict.same_fields("it", seen.before, self.traced.arrays(expected.case), self.traced.masks)
        if self.model.has_wrong_numbers:
            verdict.notes.append("only dtypes were judged, because numbers are wrong in float32")
        elif not expected.values_skipped:
            verdict.results(seen, expected)
        verdict.outputs(seen, expected, wrong_type).gradients(seen, expected, wrong_type)
        return verdict.prefixed(f"cast to {expected.precision}")
