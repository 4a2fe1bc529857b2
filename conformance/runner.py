"""`check`: draws the cases once, and has each backend judged on them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.cases.traced_spec import Subject
from isolayer.conformance.cases.trials import kernel_trials
from isolayer.conformance.cases.variations import variations
from isolayer.conformance.checks.base import ON_EVERY_CASE
from isolayer.conformance.checks.gradients import Reach
from isolayer.conformance.checks.model import Checks
from isolayer.conformance.judge import Judge
from isolayer.conformance.oracle.rounds import Agenda
from isolayer.conformance.reports.report import Report, Tally
from isolayer.conformance.settings import Settings, settings_of
from isolayer.conformance.workers.executor import TIMEOUT, Job
from isolayer.conformance.workers.ports import Port, homes
from isolayer.conformance.workers.process import UnavailableError, Workers
from isolayer.spec import Layer
from isolayer.spec.passes.kernel_forms import KernelForm, kernel_forms

if TYPE_CHECKING:
    from isolayer.conformance.planner import Plan

Progress: TypeAlias = Callable[[str, float], None]  # a backend, and a share of its work just done


def check(
    spec: Layer,
    backends: Iterable[str] | None = None,
    *,
    against: Mapping[str, Port | Callable[..., Any]] | None = None,
    checks: Iterable[str] | None = None,
    seed: int = 0,
    examples: int | None = None,
    kernels: str = "auto",
    deep: bool = False,
    domains: Mapping[str, Domain] | None = None,
    cases: Iterable[Case] = (),
    vary: Mapping[str, Iterable[Any]] | None = None,
    timeout: float = TIMEOUT,
) -> Report:
    """Compares each backend, by default each installed one, with the reference.

    `against` has, by backend, a function that builds a hand-written model to check instead.
    `examples` cases are drawn for each method and mode: 25, or with `deep` 100, or fewer for a
    costly model. From 25 up, special values and large sizes are tried too. The same seed draws the
    same cases, and `cases` adds your own. `domains` narrows arguments, fields and run-time sizes,
    by name. `vary` lists values for static fields, by path, and each combination is checked.
    A backend that spends more than `timeout` seconds on one case is stopped, and fails it.
    """
    settings = settings_of(
        backends, against=against, checks=checks, seed=seed, examples=examples, kernels=kernels,
        deep=deep, domains=domains, cases=cases, vary=vary, timeout=timeout,
    )  # fmt: skip
    with Workers() as workers:
        return run(type(spec).__name__, spec, settings, workers)


def run(
    name: str, spec: Layer, settings: Settings, workers: Workers, progress: Progress | None = None
) -> Report:
    """Workers outlive a run, so that many specs cost one start of each framework."""
    from threadpoolctl import threadpool_limits  # an extra

    for backend in settings.backends:
        workers[backend]  # it starts while the cases are drawn
    # BLAS's threads spin as they wait for each other, which on busy cores takes ten times as long.
    with threadpool_limits(1, "blas"):
        return _run(name, spec, settings, workers, progress)


def _run(
    name: str, spec: Layer, settings: Settings, workers: Workers, progress: Progress | None
) -> Report:
    parts = list(_parts(spec, settings))
    tallies = {
        backend: {check: Tally() for check in settings.checks} for backend in settings.backends
    }
    efforts = {
        backend: sum(_effort(plan, own) for plan, own, _ in parts if backend in own.backends)
        for backend in settings.backends
    }

    def advance(backend: str, effort: float) -> None:
        if progress and effort:
            progress(backend, effort / efforts[backend])

    for plan, own, variation in parts:
        _assign(plan.subject, own, workers)
        reach, rounds = Reach(plan.subject), plan.rounds()
        for planned in rounds:
            agenda = Agenda(plan.subject, planned, "gradients" in own.checks)
            judges = _judge(agenda, own, variation, workers, tallies, advance)
            if judges and "gradients" in own.checks:
                reach.add(agenda)
                for judge in judges if planned is rounds[-1] else ():
                    judge.report_unreached(reach.unreached())
            del agenda, judges  # before the next round is drawn
    return Report(name, settings.seed, tallies, [x for plan, *_ in parts for x in plan.left_out])


def _effort(plan: "Plan", settings: Settings) -> float:
    sampled = sum(check not in ON_EVERY_CASE for check in settings.checks)
    return sum(
        each.effort + sampled * each.sample_effort for part in plan.rounds() for each in part
    )


def _parts(spec: Layer, settings: Settings) -> Iterator[tuple["Plan", Settings, str]]:
    from isolayer.conformance.planner import Plan  # Hypothesis is an extra

    forms: dict[KernelForm, None] = {}
    for varied, variation in variations(spec, settings.vary):
        subject = Subject(varied, settings.seed)
        for port in settings.ports.values():
            homes(port, subject.fields)  # refuses a bad mapping at once
        yield Plan(subject, settings), settings, variation
        forms |= dict.fromkeys(kernel_forms(subject.program))
    generated = [backend for backend in settings.backends if backend not in settings.ports]
    alone = dataclasses.replace(settings, backends=generated, checks=["kernels"], domains={})
    if generated and settings.examples and "kernels" in settings.checks:
        for form in forms:
            for layer, case in kernel_trials(form):
                given = dataclasses.replace(alone, examples=0, cases=[case])
                plan = Plan(Subject(layer, settings.seed), given)
                yield plan, given, f" of the {form.op.name} kernel alone"


def _assign(subject: Subject, settings: Settings, workers: Workers) -> None:
    from isolayer.conformance.workers.pickler import dumps  # cloudpickle is an extra

    for backend in settings.backends:
        port = settings.ports.get(backend)
        job = Job(subject.spec, settings.seed, port, settings.maker, settings.timeout)
        workers[backend].assign(dumps(job, subject.spec, port and port.make, settings.maker))


def _judge(
    agenda: Agenda,
    settings: Settings,
    variation: str,
    workers: Workers,
    tallies: Mapping[str, dict[str, Tally]],
    advance: Progress,
) -> list[Judge]:
    """Gives the judges whose backends could go on."""
    backends = settings.backends
    savers = [backend for backend in backends if backend not in settings.ports]
    partners = {b: savers[at - 1] for at, b in enumerate(savers) if len(savers) > 1}

    def judge(backend: str) -> Judge | None:
        partner = (partners[backend], workers[partners[backend]]) if backend in partners else None
        made = None
        try:
            checks = Checks(
                agenda.subject, workers[backend], settings.kernels, settings.checks,
                backend in settings.ports, partner,
            )  # fmt: skip
            made = Judge(agenda, backend, checks, settings, tallies[backend], variation)
            made.run(lambda effort: advance(backend, effort))
        except UnavailableError as error:
            for check in made.unfinished if made else settings.checks:
                tallies[backend][check].obstacle = str(error)
            return None
        return made

    with ThreadPoolExecutor(len(backends)) as pool:
        try:
            judges = [made for made in pool.map(judge, backends) if made]
        except BaseException:
            workers.close()  # or leaving the pool would wait for every backend to finish
            raise
    for own, other in itertools.permutations(judges, 2):
        with contextlib.suppress(UnavailableError):
            own.compare_with(other)
    return judges
