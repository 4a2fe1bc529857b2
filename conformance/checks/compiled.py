"""`compiled`: under each of the framework's compilers, a model gives what eager mode gives."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.base import Task
from isolayer.conformance.checks.experiments import EAGER
from isolayer.conformance.checks.samples import SampledCheck, compare_runs
from isolayer.conformance.checks.verdicts import Verdict
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.rounds import GIVEN, LARGE

_LONG = 2_000  # ops that loops run
_LONG_LOOPS = "large cases with long loops were left out, since compiling may unroll them"


class Compiled(SampledCheck):
    name = "compiled"

    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        compilers, slow = self.model.framework.compilers, self.model.framework.deep_compilers
        if self.model.deep:
            compilers += slow
        else:
            self.findings.notes.update(f"{name} runs only under --deep" for name in slow)
        for compiler in compilers:
            judge = functools.partial(self.judge, compiler=compiler)
            yield from (Task(self, judge, case) for case in cases)

    def tasks_for_extremes(self, cases: Sequence[Case]) -> Iterator[Task]:
        framework, large = self.model.framework, self.model.round.of_kind(LARGE)
        unrolls = self.model.is_port  # which may loop in Python
        long = [case for case in large if unrolls and self.traced.cost(case).repeats > _LONG]
        if long:
            self.findings.notes.add(_LONG_LOOPS)
        yield from self.tasks_for([case for case in cases if case not in long])
        judge = functools.partial(self.judge, compiler=framework.compilers[-1], infers=True)
        for case in [*self.model.round.of_kind(GIVEN), *large]:
            if case not in long:
                yield Task(self, judge, case)

    def judge(self, expected: Expectation, compiler: str, infers: bool = False) -> Verdict:
        """If it `infers`, no gradient is taken, and a compiler may fuse what one would need."""
        plain, overrides = self.model.baseline(expected)
        overrides = {"kernels": "auto"} | overrides  # a CPU kernel is beyond TensorFlow's XLA
        eager = plain
        if overrides.get("execution", self.model.execution(expected)) != EAGER:
            eager = self.model.observe(expected, **overrides | {"execution": EAGER})
        if plain.error or plain.refusal:
            return self.without_baseline(expected)
        if (verdict := Verdict()).has_failed_to_run(eager):
            return verdict.prefixed("in eager mode")
        if infers:
            upstream = [None] * len(expected.upstream)
            expected = dataclasses.replace(expected, upstream=upstream, gradients={})
        seen = self.model.observe(expected, warms_up=True, **overrides | {"execution": compiler})
        how = f"{compiler} with no gradient" if infers else compiler
        return compare_runs(seen, eager, expected).prefixed(
            f"under {how}, compared with eager mode"
        )
