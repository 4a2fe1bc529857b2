"""`kernels`: each CPU, GPU or interpreted kernel gives what the op's plain form gives."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from isolayer.backends.runtime.dispatch import has_part, missing_package
from isolayer.conformance.cases.case import Case, is_empty
from isolayer.conformance.checks.base import Task
from isolayer.conformance.checks.experiments import UnavailableError
from isolayer.conformance.checks.samples import PRECISIONS, SampledCheck, compare_runs
from isolayer.conformance.checks.verdicts import Verdict, broken_zeros, like
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.rounds import LARGE
from isolayer.kernels.machinery.forms import definition_for
from isolayer.spec.kernel import Definition
from isolayer.spec.tracing.kernel_forms import kernel_forms


class Kernels(SampledCheck):
    name = "kernels"
    verifies_ties = True
    _has_tried_16_bits = False

    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        if not self.model.has_kernels:
            return
        has_gpu, large = bool(self.model.framework.gpus), self.model.round.of_kind(LARGE)
        uses_gpu_kernels = has_gpu and any(
            has_part(each, "triton") and not missing_package(each, "gpu") for each in self._kernels
        )
        # With a GPU, a model starts there, and a move takes it to the CPU.
        runs = [(mode, has_gpu) for mode in self._modes_on_cpu()]
        if uses_gpu_kernels:  # last, since an unfit machine ends the check
            runs.append(("require", False))
        for (mode, moves), case in itertools.product(runs, cases):
            if not (mode == "interpret" and case in large):  # which would take hours
                judge = functools.partial(self.judge, mode=mode, moves=moves)
                yield Task(self, judge, case, kernels=mode)
        # A user's kernel may be wrong in 16 bits alone.
        own = [each for each in self._kernels if not each.is_verified]
        short = [x for x in PRECISIONS[:2] if own and all(x in each.dtypes for each in own)]
        usual = [case for case in cases if case not in large and not is_empty(case)]
        is_first = self.model.draws_cases and not self._has_tried_16_bits
        self._has_tried_16_bits = True
        for (mode, moves), precision, case in itertools.product(
            runs, short, usual[:1] if is_first else ()
        ):
            judge = functools.partial(self.judge, mode=mode, moves=moves)
            yield Task(self, judge, case, precision, kernels=mode, is_counted=False)
        if uses_gpu_kernels:
            for precision, case in itertools.product(PRECISIONS, cases[:1]):
                yield Task(self, self.judge_first_use, case, precision, is_counted=False)

    def tasks_for_extremes(self, cases: Sequence[Case]) -> Iterator[Task]:
        large = self.model.round.of_kind(LARGE)  # whose plain run takes the kernels
        tasks = self.tasks_for([case for case in cases if case not in large])
        return (task for task in tasks if task.kernels == "require")

    def _modes_on_cpu(self) -> Iterator[str]:
        for mode, kind in (("require", "cpu"), ("interpret", "triton")):
            having = [each for each in self._kernels if has_part(each, kind)]
            if missing := {*filter(None, (missing_package(each, kind) for each in having))}:
                self.findings.lacks.update(missing)
            elif having:
                yield mode

    @functools.cached_property
    def _kernels(self) -> list[Definition]:
        return [*dict.fromkeys(map(definition_for, kernel_forms(self.traced.program)))]

    def judge(self, expected: Expectation, mode: str, moves: bool) -> Verdict:
        seen = self.model.observe(expected, kernels=mode, moves=moves)
        if seen.is_machine_unfit:
            raise UnavailableError(seen.refusal)
        if (plain := self.model.observe(expected, kernels="off")).error:
            return self.beside_baseline(plain, expected)
        verdict = compare_runs(seen, plain, expected)
        if verdict.is_judged and not seen.error:
            verdict.outputs(seen, like(plain, expected), broken_zeros)
        names = ", ".join(each.name for each in self._kernels)
        cast = "" if expected.precision == "float32" else f" in {expected.precision}"
        return verdict.prefixed(
            f'with kernels="{mode}"{cast} ({names}), compared with the plain form'
        )

    def judge_first_use(self, expected: Expectation) -> Verdict:
        """Each dtype has kernels of its own, and under "auto" the plain form hides a broken one."""
        seen = self.model.observe(expected, kernels="require")
        verdict = Verdict(is_judged=False, has_crashed=seen.has_crashed)
        if seen.has_broken_kernel or seen.has_crashed:
            verdict.add(None, seen.error)
        return verdict.prefixed(f"cast to {expected.precision}")
