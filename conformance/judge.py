"""Runs the checks on one backend, and turns wrong verdicts into failures to act on."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from isolayer.conformance.cases.case import Case, is_empty
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.cases.shrinker import shrunk
from isolayer.conformance.checks.base import ON_EVERY_CASE, Sampler, Task
from isolayer.conformance.checks.model import Checks
from isolayer.conformance.checks.verdicts import Problem, Verdict
from isolayer.conformance.oracle.divergence import first_diverging_op
from isolayer.conformance.oracle.expectations import Expectation, expect
from isolayer.conformance.oracle.noise import CLOSER, Look
from isolayer.conformance.oracle.rounds import GIVEN, LARGE, SPECIAL, Agenda
from isolayer.conformance.oracle.ties import kept_every_tie
from isolayer.conformance.reports import pictures
from isolayer.conformance.reports.report import Failure, Tally
from isolayer.conformance.reports.scripts import script
from isolayer.conformance.settings import Settings
from isolayer.conformance.workers.drivers import base
from isolayer.conformance.workers.executor import TIMEOUT, Observation
from isolayer.conformance.workers.process import UnavailableError
from isolayer.spec import SpecError
from isolayer.spec.passes.lost_gradients import Cut, advice

_MOST_SHRUNK = 2  # for each check; a large model may fail at hundreds of fields
_MOST_RECORDED = 20_000_000  # entries; finding the op holds several copies of each
_MOST_SCRIPTED = 1 << 20  # a drawn case with more entries is drawn again by its script
_MAY_BE_FUSED = " (or an op that the port does in the same call)"
_CANNOT_FOLLOW = (
    "a port cannot repeat the reference's random draws, so cases that draw are not judged: "
    "check spec and port with a dropout rate of 0"
)


class Judge:
    def __init__(
        self,
        agenda: Agenda,
        backend: str,
        checks: Checks,
        settings: Settings,
        tallies: dict[str, Tally],
        variation: str,
    ) -> None:
        """`variation` says how the subject differs from the spec that was given, if it does."""
        self._agenda, self._subject, self._settings = agenda, agenda.subject, settings
        self.backend, self.checks, self._tallies, self._variation = (
            backend,
            checks,
            tallies,
            variation,
        )
        self.unfinished = set(settings.checks)
        self._last_look: dict[Any, Expectation] = {}  # several checks in a row may want it
        self._small_cases: list[Case] = []
        self._scripts: dict[Any, str] = {}  # a large model may fail at many fields in one case

    def run(self, advance: Callable[[float], None]) -> None:
        """`advance` gets the effort of each part as it is done."""
        chosen, cases = self._settings.checks, self._agenda.cases
        sampled = [check for check in chosen if check not in ON_EVERY_CASE]
        for case, planned in cases.items():
            for check in chosen:
                if check in ON_EVERY_CASE:
                    self._record(Task(check, getattr(self.checks, check), case))
            advance(planned.effort)
        self.unfinished = set(sampled)
        sampler = Sampler(self._agenda, self.checks, self._settings, self._tallies)
        for check in sampled:
            for task in sampler.tasks(check):
                self._record(task)
            self.unfinished.remove(check)
            advance(sum(planned.sample_effort for planned in cases.values()))

    def report_unreached(self, cuts: Mapping[str, Cut]) -> None:
        for path, cut in cuts.items():
            place = f" (at {cut.line.quoted()})" if cut.line else ""
            text = f"no gradient ever reaches this trainable: {advice(cut)}{place}"
            self._fail("gradients", Problem(path, text), None, None)

    def compare_with(self, other: "Judge") -> None:
        for check in ("values", "gradients"):
            probe = functools.partial(
                self.checks.agreement, other=other.checks, name=other.backend, check=check
            )
            for case in self._agenda.cases if check in self._settings.checks else ():
                if not (self._tallies[check].failures or other._cannot_follow(case)):
                    self._record(Task(check, probe, case, rival=other.backend, is_counted=False))

    def _cannot_follow(self, case: Case) -> bool:
        return self.checks.is_port and self._agenda.expected(case).draws

    def _record(self, task: Task) -> None:
        tally = self._tallies[task.check]
        if self._cannot_follow(task.case):
            tally.notes.add(_CANNOT_FOLLOW)
            tally.has_left_out = True
            return
        expected = self._agenda.expected(task.case, task.precision)
        verdict = task.probe(expected)
        if self._new(task.check, verdict) and not verdict.has_crashed:
            expected, verdict = self._closer_look(task, task.case, expected)
        tally.notes.update(verdict.notes)
        if task.is_counted and not is_empty(task.case):
            is_extreme = task.case in self._agenda.of_kind(SPECIAL, LARGE)
            form = None if is_extreme else (self._variation, self._agenda.form(task.case))
            tally.count(form, verdict.is_judged, verdict.doubt, verdict.error)
        pictures.collect(tally.pictures, {} if is_empty(task.case) else verdict.patterns)
        if self._new(task.check, verdict):
            self._report(task, expected, verdict)

    def _new(self, check: str, verdict: Verdict) -> list[Problem]:
        """The first problem of each field that has not yet failed this check."""
        known = {failure.field for failure in self._tallies[check].failures}
        firsts: dict[str | None, Problem] = {}
        for problem in verdict.problems:
            if problem.field not in known:
                firsts.setdefault(problem.field, problem)
        return list(firsts.values())

    def _closer_look(
        self, task: Task, case: Case, like: Expectation, look: Look = CLOSER
    ) -> tuple[Expectation, Verdict]:
        rounded = like.case if case is task.case else self._subject.rounded(case, task.precision)
        expecting = functools.partial(expect, self._subject, rounded, task.precision, like.slopes)
        if (key := (case, task.precision, look)) not in self._last_look:
            self._last_look.clear()
            self._last_look[key] = expecting(look)
        verdict = task.probe(expected := self._last_look[key])
        can_record = task.check in (*ON_EVERY_CASE, "kernels")
        can_record &= self._subject.cost(case).work <= BULKY
        if verdict.problems or expected.gradient_doubt is None or not can_record:
            return expected, verdict
        # A tie is excused only if the backend's own rounding may have broken it.
        strict = task.probe(held := expecting(look._replace(holds_ties=True)))
        if strict.problems and (seen := self._recorded(task, held)):
            is_wrong = Verdict().results(seen, held).problems
            if is_wrong and kept_every_tie(self._subject, held, seen.intermediates):
                return held, strict
        return expected, verdict

    def _recorded(self, task: Task, expected: Expectation) -> Observation | None:
        options = self.checks.baseline(expected)[1] if task.check != "dtype" else {}
        options = options | {"kernels": task.kernels} if task.kernels else options
        try:
            seen = self.checks.observe(expected, records=True, **options | {"manner": base.EAGER})
        except UnavailableError:
            return None
        return None if seen.error or seen.refusal else seen

    def _report(self, task: Task, expected: Expectation, verdict: Verdict) -> None:
        found, tally = [(task.case, expected, verdict)], self._tallies[task.check]
        is_bulky = self._subject.weights > BULKY
        is_worth_it = self._settings.shrinks and tally.shrinks < (1 if is_bulky else _MOST_SHRUNK)
        try:
            if is_worth_it and not verdict.has_crashed:
                tally.shrinks += 1
                small = self._shrunk(task, expected, self._new(task.check, verdict)[0])
                found.insert(0, (small, *self._closer_look(task, small, expected)))
        finally:  # a crash on the way must not lose the failure
            for case, expected, verdict in found:
                for problem in self._new(task.check, verdict):
                    op = self._op(task, expected, problem) if is_worth_it else None
                    is_worth_it &= not is_bulky  # each costs several runs
                    is_drawn = task.case not in self._agenda.of_kind(GIVEN)
                    self._fail(task.check, problem, case, op, task.rival, is_drawn)

    def _shrunk(self, task: Task, expected: Expectation, problem: Problem) -> Case:
        def fails(case: Case) -> bool:
            try:
                _, verdict = self._closer_look(task, case, expected, CLOSER._replace(pairs=3))
            except SpecError:
                return False
            kinds = [(p.field, p.got is None) for p in verdict.problems]
            return (problem.field, problem.got is None) in kinds and not verdict.has_crashed

        form = self._agenda.form(task.case)
        earlier = (c for c in self._small_cases if self._agenda.form(c) == form and fails(c))
        small = next(earlier, None) or shrunk(
            self._subject, task.case, fails, self._settings.domains
        )
        self._small_cases.append(small)
        return small

    def _op(self, task: Task, expected: Expectation, problem: Problem) -> str | None:
        if problem.locus is None or task.check not in ("values", "gradients", "sparsity", "dtype"):
            return None
        if self._subject.cost(expected.case).entries > _MOST_RECORDED:
            return None
        if not (seen := self._recorded(task, expected)):
            return None
        op = first_diverging_op(self._subject, expected, problem.locus, seen.intermediates)
        return op + _MAY_BE_FUSED if op and self.checks.is_port else op

    def _fail(
        self,
        check: str,
        problem: Problem,
        case: Case | None,
        op: str | None,
        rival: str | None = None,
        is_drawn: bool = True,
    ) -> None:
        if any(failure.field == problem.field for failure in self._tallies[check].failures):
            return
        arrays = [*case.arguments.values(), *case.fields.values()] if case else []
        is_redrawn = is_drawn and sum(map(np.size, arrays)) > _MOST_SCRIPTED
        if (key := (check, None if is_redrawn else case, rival)) not in self._scripts:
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

    def _script(self, check: str, case: Case | None, rival: str | None) -> str:
        settings = self._settings
        options = {"checks": [check], "seed": settings.seed, "kernels": settings.kernels}
        options |= {"deep": True} if settings.deep else {}
        options |= {"timeout": settings.timeout} if settings.timeout != TIMEOUT else {}
        options |= {} if case or settings.scales else {"examples": settings.examples or 1}
        backends = {name: settings.ports.get(name) for name in (self.backend, rival) if name}
        return script(self._subject.spec, backends, case, options, settings.domains)
