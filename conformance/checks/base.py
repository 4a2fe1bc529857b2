"""Which cases the costly checks run on, and with which compilers, dtypes and kernels."""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from isolayer.backends.runtime.dispatch import has_cpu_kernel, missing_compiler
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.checks.model import Checks
from isolayer.conformance.checks.verdicts import Verdict
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.rounds import GIVEN, LARGE, SPECIAL, Agenda
from isolayer.conformance.reports.report import Tally
from isolayer.conformance.settings import Settings
from isolayer.spec.passes.kernel_forms import kernel_forms

ON_EVERY_CASE = ("values", "gradients", "roles", "sparsity")
_SAMPLE, _DEEP_SAMPLE = 2, 5
_PRECISIONS = ("bfloat16", "float16", "float64")
_LONG = 2_000  # ops that loops run
_LONG_LOOPS = "large cases with long loops were left out, since compiling may unroll them"


class Task(NamedTuple):
    check: str
    probe: Callable[[Expectation], Verdict]
    case: Case
    precision: str = "float32"
    rival: str | None = None  # the other backend, where two take part
    kernels: str | None = None  # the mode under test, if it is not the run's
    is_counted: bool = True


class Sampler:
    def __init__(
        self, agenda: Agenda, checks: Checks, settings: Settings, tallies: Mapping[str, Tally]
    ) -> None:
        self._agenda, self._subject, self._settings = agenda, agenda.subject, settings
        self._checks, self._tallies = checks, tallies

    def tasks(self, check: str) -> Iterator[Task]:
        """Each should be judged before the next is asked for."""
        cases = self._agenda.sample(_DEEP_SAMPLE if self._settings.deep else _SAMPLE)
        # Their plain run pointed at this check, so no other one reports them.
        suspects = [case for case, name in self._checks.suspects.items() if name == check]
        cases = list(dict.fromkeys([*suspects[:_SAMPLE], *cases]))
        cases += self._in_the_other_mode if self._checks.is_port else []
        yield from self._tasks(check, cases)
        if check in ("compiled", "kernels"):
            # No compiled model of that size is kept for another case.
            kinds = [LARGE] if self._subject.weights > BULKY else [SPECIAL, LARGE]
            extremes = [case for case in self._agenda.of_kind(*kinds) if case not in cases]
            yield from self._extreme_tasks(check, extremes)
        # The first few may have been excused. The rest are no fair sample, so they are not counted.
        for task in self._tasks(check, [case for case in suspects if case not in cases]):
            if not self._tallies[check].failures:
                yield task._replace(is_counted=False)

    def _extreme_tasks(self, check: str, cases: Sequence[Case]) -> Iterator[Task]:
        traits, large = self._checks.traits, self._agenda.of_kind(LARGE)
        if check == "kernels":  # a large case takes the kernels in its plain run
            tasks = self._tasks(check, [case for case in cases if case not in large])
            yield from (task for task in tasks if task.kernels == "require")
            return
        # A port may write any loop in Python.
        unrolls = traits.unrolls_loops or self._checks.is_port
        long = [case for case in large if unrolls and self._subject.cost(case).repeats > _LONG]
        self._tallies[check].notes.update([_LONG_LOOPS] if long else [])
        yield from self._tasks(check, [case for case in cases if case not in long])
        probe = functools.partial(self._checks.compiled, compiler=traits.compilers[-1], infers=True)
        for case in [*self._agenda.of_kind(GIVEN), *large]:
            if case not in long:
                yield Task(check, probe, case)

    def _tasks(self, check: str, cases: Sequence[Case]) -> Iterator[Task]:
        checks, traits, deep = self._checks, self._checks.traits, self._settings.deep
        options: list[dict[str, Any]] = [{}]
        if check == "dtype":
            failures = (f for tally in self._tallies.values() for f in tally.failures)
            is_sound = not any(
                f.check in ON_EVERY_CASE and f.expected is not None for f in failures
            )
            planned = self._agenda.cases
            cases = [case for case in cases if case not in planned or planned[case].is_cast]
            for dtype, case in itertools.product(_PRECISIONS, cases):
                seen, sound = checks.baseline(self._agenda.expected(case))
                probe = functools.partial(checks.dtype, are_numbers_sound=is_sound, options=sound)
                if seen.error:
                    yield Task(check, checks.without_baseline, case)
                else:
                    yield Task(check, probe, case, dtype)
            return
        if check == "state":
            options = [
                {"is_own_format": own} for own in (True, False)[: 1 if checks.is_port else 2]
            ]
        elif check == "compiled":
            slow = [] if deep else traits.deep_compilers
            self._tallies[check].notes.update(f"{name} runs only under --deep" for name in slow)
            options = [
                {"compiler": name} for name in traits.compilers + traits.deep_compilers * deep
            ]
        elif check == "kernels":
            options = self._kernel_options() if checks.has_kernels else []
        for each in options:
            probe = functools.partial(getattr(checks, check), **each)
            loads_theirs = check == "state" and not each["is_own_format"]
            rival = checks.partner[0] if loads_theirs and checks.partner else None
            for case in cases:
                if each.get("mode") == "interpret" and case in self._agenda.of_kind(LARGE):
                    continue  # the interpreter would take hours
                yield Task(check, probe, case, rival=rival, kernels=each.get("mode"))
        if check == "kernels" and checks.has_kernels and self._uses_gpu_kernels:
            for dtype, case in itertools.product(_PRECISIONS, cases[:1]):
                yield Task(check, checks.first_use, case, dtype, is_counted=False)

    @property
    def _uses_gpu_kernels(self) -> bool:
        return bool(self._checks.traits.gpus) and not missing_compiler("gpu")

    @functools.cached_property
    def _in_the_other_mode(self) -> list[Case]:
        """A port may have modes where the spec has none, and a sample may be all of one mode."""
        by_form = defaultdict(list)
        for case in self._agenda.sample(_SAMPLE):
            if not self._subject.methods[case.method].reads_training:
                by_form[self._agenda.form(case)].append(case)
        return [
            dataclasses.replace(first, training=not first.training)
            for first, *others in by_form.values()
            if all(case.training == first.training for case in others)
            and (others or self._settings.examples)  # a failure's script runs just its case
        ]

    def _kernel_options(self) -> list[dict[str, Any]]:
        options, gpus = [], self._checks.traits.gpus
        on_cpu = any(has_cpu_kernel(form.op.name) for form in kernel_forms(self._subject.program))
        for mode, route in (("require", "cpu"), ("interpret", "interpret"))[not on_cpu :]:
            if missing := missing_compiler(route):
                self._tallies["kernels"].lacks.add(missing)
            else:  # with a GPU, a model starts there, and a move takes it to the CPU
                options.append({"mode": mode, "moves": bool(gpus)})
        if self._uses_gpu_kernels:  # last, since an unfit machine ends the check
            options.append({"mode": "require", "moves": False})
        return options
