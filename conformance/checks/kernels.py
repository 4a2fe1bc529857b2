"""`kernels`: each CPU, GPU or interpreted kernel gives what the op's plain form gives."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from isolayer.backends.runtime.dispatch import has_cpu_kernel, missing_compiler
from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.base import Task
from isolayer.conformance.checks.experiments import UnavailableError
from isolayer.conformance.checks.samples import PRECISIONS, SampledCheck, compare_runs
from isolayer.conformance.checks.verdicts import Verdict, broken_zeros, like
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.rounds import LARGE
from isolayer.spec.passes.kernel_forms import kernel_forms


class Kernels(SampledCheck):
    name = "kernels"
    verifies_ties = True

    def tasks_for(self, cases: Sequence[Case]) -> Iterator[Task]:
        if not self.model.has_kernels:
            return
        has_gpu, large = bool(self.model.framework.gpus), self.model.round.of_kind(LARGE)
        uses_gpu_kernels = has_gpu and not missing_compiler("gpu")
        # With a GPU, a model starts there, and a move takes it to the CPU.
        runs = [(mode, has_gpu) for mode in self._modes_on_cpu()]
        if uses_gpu_kernels:  # last, since an unfit machine ends the check
            runs.append(("require", False))
        for (mode, moves), case in itertools.product(runs, cases):
            if not (mode == "interpret" and case in large):  # which would take hours
                judge = functools.partial(self.judge, mode=mode, moves=moves)
                yield Task(self, judge, case, kernels=mode)
        if uses_gpu_kernels:
            for precision, case in itertools.product(PRECISIONS, cases[:1]):
                yield Task(self, self.judge_first_use, case, precision, is_counted=False)

    def tasks_for_extremes(self, cases: Sequence[Case]) -> Iterator[Task]:
        large = self.model.round.of_kind(LARGE)  # whose plain run takes the kernels
        tasks = self.tasks_for([case for case in cases if case not in large])
        return (task for task in tasks if task.kernels == "require")

    def _modes_on_cpu(self) -> Iterator[str]:
        routes = {"require": "cpu", "interpret": "interpret"}
        if not any(has_cpu_kernel(form.op.name) for form in kernel_forms(self.traced.program)):
            del routes["require"]
        for mode, route in routes.items():
            if missing := missing_compiler(route):
                self.findings.lacks.add(missing)
            else:
                yield mode

    def judge(self, expected: Expectation, mode: str, moves: bool) -> Verdict:
        seen = self.model.observe(expected, kernels=mode, moves=moves)
        if seen.is_machine_unfit:
            raise UnavailableError(seen.refusal)
        if (plain := self.model.observe(expected, kernels="off")).error:
            return self.beside_baseline(plain, expected)
        verdict = compare_runs(seen, plain, expected)
        if verdict.is_judged and not seen.error:
            verdict.outputs(seen, like(plain, expected), broken_zeros)
        return verdict.prefixed(f'with kernels="{mode}", compared with the plain form')

    def judge_first_use(self, expected: Expectation) -> Verdict:
        """Each dtype has kernels of its own, and under "auto" the plain form hides a broken one."""
        seen = self.model.observe(expected, kernels="require")
        verdict = Verdict(is_judged=False, has_crashed=seen.has_crashed)
        if seen.has_broken_kernel or seen.has_crashed:
            verdict.add(None, seen.error)
        return verdict.prefixed(f"cast to {expected.precision}")
