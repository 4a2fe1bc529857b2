"""`Judge`: runs the checks on one backend, and turns each wrong verdict into a `Failure`."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from isolayer.conformance.cases.case import Case, is_empty
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.cases.shrinker import shrink
from isolayer.conformance.checks import CHECKS
from isolayer.conformance.checks.base import CrossBackendCheck, EveryCaseCheck, Task
from isolayer.conformance.checks.experiments import EAGER, Observation, UnavailableError
from isolayer.conformance.checks.kernel_code import Inspection
from isolayer.conformance.checks.model import ModelUnderTest
from isolayer.conformance.checks.samples import SampledCheck
from isolayer.conformance.checks.verdicts import Problem, Verdict
from isolayer.conformance.oracle.divergence import first_diverging_op
from isolayer.conformance.oracle.expectations import Expectation, expect
from isolayer.conformance.oracle.noise import STRONG_NOISE, NoiseLevel
from isolayer.conformance.oracle.rounds import GIVEN, LARGE, SPECIAL
from isolayer.conformance.oracle.ties import kept_every_tie
from isolayer.conformance.reports import pictures
from isolayer.conformance.reports.results import Failure, Tally
from isolayer.conformance.reports.scripts import script
from isolayer.conformance.settings import Settings
from isolayer.conformance.workers.executor import TIMEOUT
from isolayer.spec import SpecError
from isolayer.spec.passes.lost_gradients import Cut, advice
from isolayer.spec.tracing.kernel_forms import KernelForm, kernel_forms

_MOST_SHRUNK = 2  # for each check; a large model may fail at hundreds of fields
_MOST_RECORDED = 20_000_000  # entries; finding the op holds several copies of each
_MOST_SCRIPTED = 1 << 20  # a drawn case with more entries is drawn again by its script
_MAY_BE_FUSED = " (or an op that the port does in the same call)"
_WITHOUT_CHANCE = "each random draw has one outcome, with which dropout keeps every entry"
_CANNOT_FOLLOW = (
    "a port cannot repeat the reference's random draws, so cases that draw are not judged: "
    "check spec and port with a dropout rate of 0"
)


class Judge:
    def __init__(
        self,
        backend: str,
        model: ModelUnderTest,
        settings: Settings,
        tallies: dict[str, Tally],
        variation: str,
    ) -> None:
        """`variation` says how the checked spec differs from the one that was given, if it does."""
        self.backend, self._model, self._settings = backend, model, settings
        self._round, self._traced = model.round, model.traced
        self._tallies, self._variation = tallies, variation
        self._checks = {name: CHECKS[name](model, tallies[name]) for name in settings.checks}
        self.unfinished = set(settings.checks)
        # Several checks in a row may want the same one.
        self._last_recheck: dict[tuple[Case, str, NoiseLevel], Expectation] = {}
        self._small_cases: list[Case] = []
        # A large model may fail at many fields in one case.
        self._scripts: dict[tuple[str, Case | None, str | None], str] = {}

    def run(self, advance: Callable[[float], None]) -> None:
        """`advance` gets the effort of each part as it is done."""
        cheap = [check for check in self._checks.values() if isinstance(check, EveryCaseCheck)]
        sampled = [check for check in self._checks.values() if isinstance(check, SampledCheck)]
        for case, planned in self._round.cases.items():
            for check in cheap:
                self._record(Task(check, check.judge, case))
            advance(planned.effort)
        self.unfinished = {check.name for check in sampled}
        failures = (failure for check in cheap for failure in self._tallies[check.name].failures)
        self._model.has_wrong_numbers = any(failure.expected is not None for failure in failures)
        for costly in sampled:
            for task in costly.tasks():
                self._record(task)
            self.unfinished.remove(costly.name)
            advance(sum(planned.sample_effort for planned in self._round.cases.values()))

    def report_unreached(self, cuts: Mapping[str, Cut]) -> None:
        for path, cut in cuts.items():
            place = f" (at {cut.line.quoted()})" if cut.line else ""
            text = f"no gradient ever reaches this trainable: {advice(cut)}{place}"
            self._fail("gradients", Problem(path, text), None, None)

    def report_kernel_code(self, inspected: Callable[[KernelForm], Inspection]) -> None:
        for form in kernel_forms(self._traced.program):
            faults, notes = inspected(form)
            self._tallies["kernels"].notes.update(notes)
            if faults:
                self._fail("kernels", Problem(form.name, "\n  ".join(faults)), None, None)

    def compare_with(self, other: "Judge") -> None:
        for name, check in self._checks.items():
            theirs = other._checks[name]
            if not (isinstance(check, CrossBackendCheck) and isinstance(theirs, CrossBackendCheck)):
                continue
            judge = functools.partial(check.agreement, other=theirs, backend=other.backend)
            for case in self._round.cases:
                if not (check.findings.failures or other._cannot_follow(case)):
                    self._record(
                        Task(check, judge, case, other_backend=other.backend, is_counted=False)
                    )

    def _cannot_follow(self, case: Case) -> bool:
        is_fixed = case.training and not self._traced.has_chance
        return self._model.is_port and self._round.expected(case).draws and not is_fixed

    def _record(self, task: Task) -> None:
        tally = self._tallies[task.check.name]
        if self._cannot_follow(task.case):
            tally.notes.add(_CANNOT_FOLLOW)
            tally.has_left_out = True
            return
        expected = self._round.expected(task.case, task.precision)
        if expected.draws and not self._traced.has_chance:
            tally.notes.add(_WITHOUT_CHANCE)
        verdict = task.judge(expected)
        if self._new(task.check.name, verdict) and not verdict.has_crashed:
            expected, verdict = self._recheck(task, task.case, expected)
        tally.notes.update(verdict.notes)
        if task.is_counted and not is_empty(task.case):
            is_extreme = task.case in self._round.of_kind(SPECIAL, LARGE)
            form = None if is_extreme else (self._variation, self._traced.form(task.case))
            tally.count(form, verdict.is_judged, verdict.skipped, verdict.error)
            pictures.collect(tally.pictures, verdict.patterns)
        if self._new(task.check.name, verdict):
            self._report(task, expected, verdict)

    def _new(self, check: str, verdict: Verdict) -> list[Problem]:
        """The first problem of each field that has not yet failed this check."""
        known = {failure.field for failure in self._tallies[check].failures}
        firsts: dict[str | None, Problem] = {}
        for problem in verdict.problems:
            if problem.field not in known:
                firsts.setdefault(problem.field, problem)
        return list(firsts.values())

    def _recheck(
        self, task: Task, case: Case, like: Expectation, level: NoiseLevel = STRONG_NOISE
    ) -> tuple[Expectation, Verdict]:
        """Judges a case with more and stronger noise, since a few runs can miss a near tie."""
        rounded = like.case if case is task.case else self._traced.rounded(case, task.precision)
        expecting = functools.partial(expect, self._traced, rounded, task.precision, like.slopes)
        if (key := (case, task.precision, level)) not in self._last_recheck:
            self._last_recheck.clear()
            self._last_recheck[key] = expecting(level)
        verdict = task.judge(expected := self._last_recheck[key])
        can_record = task.check.verifies_ties and self._traced.cost(case).work <= BULKY
        if verdict.problems or expected.gradients_skipped is None or not can_record:
            return expected, verdict
        # A tie is excused only if the backend's own rounding may have broken it.
        strict = task.judge(held := expecting(level._replace(holds_ties=True)))
        if strict.problems and (seen := self._recorded(task, held)):
            is_wrong = Verdict().results(seen, held).problems
            if is_wrong and kept_every_tie(self._traced, held, seen.intermediates):
                return held, strict
        return expected, verdict

    def _recorded(self, task: Task, expected: Expectation) -> Observation | None:
        """An eager run that keeps every array which the framework computes."""
        overrides = task.check.overrides_for_recording(expected) | {"execution": EAGER}
        if task.kernels:
            overrides["kernels"] = task.kernels
        try:
            seen = self._model.observe(expected, records=True, **overrides)
        except UnavailableError:
            return None
        return None if seen.error or seen.refusal else seen

    def _report(self, task: Task, expected: Expectation, verdict: Verdict) -> None:
        """Adds failures for a verdict's new problems, on a shrunk case where that is affordable."""
        found, tally = [(task.case, expected, verdict)], self._tallies[task.check.name]
        is_bulky = self._traced.weights > BULKY
        is_worth_it = self._settings.shrinks and tally.shrinks < (1 if is_bulky else _MOST_SHRUNK)
        try:
            if is_worth_it and not verdict.has_crashed:
                tally.shrinks += 1
                small = self._shrink(task, expected, self._new(task.check.name, verdict)[0])
                found.insert(0, (small, *self._recheck(task, small, expected)))
        finally:  # a crash on the way must not lose the failure
            for case, expected, verdict in found:
                for problem in self._new(task.check.name, verdict):
                    op = self._op(task, expected, problem) if is_worth_it else None
                    is_worth_it &= not is_bulky  # each costs several runs
                    is_drawn = task.case not in self._round.of_kind(GIVEN)
                    self._fail(task.check.name, problem, case, op, task.other_backend, is_drawn)

    def _shrink(self, task: Task, expected: Expectation, problem: Problem) -> Case:
        def fails(case: Case) -> bool:
            try:
                _, verdict = self._recheck(task, case, expected, STRONG_NOISE._replace(pairs=3))
            except SpecError:
                return False
            kinds = [(p.field, p.got is None) for p in verdict.problems]
            return (problem.field, problem.got is None) in kinds and not verdict.has_crashed

        form = self._traced.form(task.case)
        earlier = (c for c in self._small_cases if self._traced.form(c) == form and fails(c))
        small = next(earlier, None) or shrink(
            self._traced, task.case, fails, self._settings.domains
        )
        self._small_cases.append(small)
        return small

    def _op(self, task: Task, expected: Expectation, problem: Problem) -> str | None:
        if problem.origin is None or not task.check.names_op:
            return None
        if self._traced.cost(expected.case).entries > _MOST_RECORDED:
            return None
        if not (seen := self._recorded(task, expected)):
            return None
        op = first_diverging_op(self._traced, expected, problem.origin, seen.intermediates)
        return op + _MAY_BE_FUSED if op and self._model.is_port else op

    def _fail(
        self,
        check: str,
        problem: Problem,
        case: Case | None,
        op: str | None,
        other_backend: str | None = None,
        is_drawn: bool = True,
    ) -> None:
        if any(failure.field == problem.field for failure in self._tallies[check].failures):
            return
        arrays = [*case.arguments.values(), *case.fields.values()] if case else []
        is_redrawn = is_drawn and sum(map(np.size, arrays)) > _MOST_SCRIPTED
        if (key := (check, None if is_redrawn else case, other_backend)) not in self._scripts:
            self._scripts[key] = self._script(*key)
        failure = Failure(
            check,
            self.backend,
            problem.field,
            problem.text + (f", in {case}" if case else "") + self._variation,
            self._scripts[key],
            op,
            case,
            problem.got,
            problem.expected,
        )
        self._tallies[check].failures.append(failure)

    def _script(self, check: str, case: Case | None, other_backend: str | None) -> str:
        settings = self._settings
        options = {"checks": [check], "seed": settings.seed, "kernels": settings.kernels}
        if self._traced.program.compute:
            options["compute"] = self._traced.program.compute
        if settings.deep:
            options["deep"] = True
        if settings.timeout != TIMEOUT:
            options["timeout"] = settings.timeout
        if not (case or settings.scales):
            options["examples"] = settings.examples or 1
        backends = {
            name: settings.ports.get(name) for name in (self.backend, other_backend) if name
        }
        return script(self._traced.spec, backends, case, options, settings.domains)
