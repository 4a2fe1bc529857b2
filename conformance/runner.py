"""`check`: plans the cases, draws them once, and has each backend judged on them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.styles import Domain
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import kernel_trials
from isolayer.conformance.cases.variations import variations
from isolayer.conformance.checks import CHECKS
from isolayer.conformance.checks.experiments import UnavailableError
from isolayer.conformance.checks.gradients import GradientReach
from isolayer.conformance.checks.kernel_code import inspect_kernel
from isolayer.conformance.checks.model import ModelUnderTest, Partner
from isolayer.conformance.checks.samples import SampledCheck
from isolayer.conformance.judge import Judge
from isolayer.conformance.oracle.rounds import Round
from isolayer.conformance.reports.report import Report
from isolayer.conformance.reports.results import Tally
from isolayer.conformance.settings import Settings, settings_of
from isolayer.conformance.workers.executor import TIMEOUT, Job
from isolayer.conformance.workers.ports import Port, locations
from isolayer.conformance.workers.process import Workers
from isolayer.spec import Layer
from isolayer.spec.tracing.kernel_forms import KernelForm, kernel_forms

if TYPE_CHECKING:
    from isolayer.conformance.planner import Plan

Progress: TypeAlias = Callable[[str, float], None]  # a backend, and a share of its work just done


def check(
    spec: Layer,
    backends: Iterable[str] | None = None,
    *,
    against: Mapping[str, Port | Callable[..., object]] | None = None,
    checks: Iterable[str] | None = None,
    seed: int = 0,
    examples: int | None = None,
    kernels: str = "auto",
    compute: Any = None,
    deep: bool = False,
    domains: Mapping[str, Domain] | None = None,
    cases: Iterable[Case] = (),
    vary: Mapping[str, Iterable[object]] | None = None,
    timeout: float = TIMEOUT,
) -> Report:
    """Compares a spec's generated or hand-written models with its float64 NumPy reference.

    - `backends`: by default, each installed framework.
    - `against`: by backend, a `Port` or a function that builds a hand-written model to check.
    - `checks`: the names of the checks to run; by default, all.
    - `seed`: the same seed draws the same cases.
    - `examples`: cases for each method and mode: 25, or 100 with `deep`, or fewer for a costly
      model. From 25 up, special values and large sizes are tried too.
    - `compute`: the dtype of products, as in `lower`. The reference rounds them to it too.
    - `domains`: by name, a range for an argument, a field or a run-time size.
    - `cases`: your own, beside the drawn ones.
    - `vary`: by path, values for static fields. Each combination is checked.
    - `timeout`: a backend that spends more seconds on one case is stopped, and fails it.

    >>> from isolayer import check, layers
    >>> check(layers.Dense(4, 2), ["jax"], checks=["values"], examples=2).ok
    True
    """
    settings = settings_of(
        backends, against=against, checks=checks, seed=seed, examples=examples, kernels=kernels,
        compute=compute, deep=deep, domains=domains, cases=cases, vary=vary, timeout=timeout,
    )  # fmt: skip
    with Workers() as workers:
        return run(type(spec).__name__, spec, settings, workers)


def run(
    name: str, spec: Layer, settings: Settings, workers: Workers, progress: Progress | None = None
) -> Report:
    """`check` with workers that outlive it, so that many specs start each framework once."""
    from threadpoolctl import threadpool_limits  # an extra

    for backend in settings.backends:
        workers[backend]  # it starts while the cases are drawn
    # BLAS's threads spin as they wait for each other, which on busy cores takes ten times as long.
    with threadpool_limits(1, "blas"):
        return _run(name, spec, settings, workers, progress)


def _run(
    name: str, spec: Layer, settings: Settings, workers: Workers, progress: Progress | None
) -> Report:
    settings = _suited_to_an_original(spec, settings, workers)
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

    inspected = functools.cache(inspect_kernel)  # once for all backends
    for plan, own, variation in parts:
        _assign(plan.traced.spec, plan.traced.program.compute, own, workers)
        reach, rounds = GradientReach(plan.traced), plan.rounds()
        for planned in rounds:
            round_ = Round(plan.traced, planned, "gradients" in own.checks)
            judges = _judge(round_, own, variation, workers, tallies, advance)
            if judges and "gradients" in own.checks:
                reach.add(round_)
                for judge in judges if planned is rounds[-1] else ():
                    judge.report_unreached(reach.unreached())
            if "kernels" in own.checks and own.examples and planned is rounds[-1]:
                for judge in (each for each in judges if each.backend not in own.ports):
                    judge.report_kernel_code(inspected)
            del round_, judges  # before the next round is drawn
    return Report(name, settings.seed, tallies, [x for plan, *_ in parts for x in plan.left_out])


def _suited_to_an_original(spec: Layer, settings: Settings, workers: Workers) -> Settings:
    """An import's original gets only calls that PyTorch accepts, and follows fixed draws."""
    if "torch" not in settings.ports:
        return settings
    _assign(spec, settings.compute, settings, workers)
    try:
        own = workers["torch"].open().domains
    except UnavailableError:  # the checks will say why
        return settings
    if own is None:
        return settings
    domains = {**own, **settings.domains}
    return dataclasses.replace(settings, domains=domains, has_chance=len(settings.backends) > 1)


def _effort(plan: "Plan", settings: Settings) -> float:
    sampled = sum(issubclass(CHECKS[check], SampledCheck) for check in settings.checks)
    return sum(
        each.effort + sampled * each.sample_effort for part in plan.rounds() for each in part
    )


def _parts(spec: Layer, settings: Settings) -> Iterator[tuple["Plan", Settings, str]]:
    """A plan for each variation of the spec, and then for each of its kernels alone."""
    from isolayer.conformance.planner import Plan  # Hypothesis is an extra

    forms: dict[KernelForm, None] = {}
    for varied, variation in variations(spec, settings.vary):
        traced = TracedSpec(varied, settings.seed, settings.compute, settings.has_chance)
        for port in settings.ports.values():
            locations(port, traced.fields)  # refuses a bad mapping at once
        yield Plan(traced, settings), settings, variation
        forms |= dict.fromkeys(kernel_forms(traced.program))
    generated = [backend for backend in settings.backends if backend not in settings.ports]
    alone = dataclasses.replace(settings, backends=generated, checks=["kernels"], domains={})
    if generated and settings.examples and "kernels" in settings.checks:
        for form in forms:
            for layer, case in kernel_trials(form):
                given = dataclasses.replace(alone, examples=0, cases=[case])
                plan = Plan(TracedSpec(layer, settings.seed), given)
                yield plan, given, f" of the {form.name} kernel alone"


def _assign(spec: Layer, compute: str | None, settings: Settings, workers: Workers) -> None:
    from isolayer.conformance.workers.pickler import dumps  # cloudpickle is an extra

    for backend in settings.backends:
        port = settings.ports.get(backend)
        job = Job(spec, settings.seed, port, settings.maker, settings.timeout, compute)
        workers[backend].assign(dumps(job, spec, port and port.make, settings.maker))


def _judge(
    round_: Round,
    settings: Settings,
    variation: str,
    workers: Workers,
    tallies: Mapping[str, dict[str, Tally]],
    advance: Progress,
) -> list[Judge]:
    """Judges one round on every backend at once, and returns the judges that could finish."""
    backends = settings.backends
    savers = [backend for backend in backends if backend not in settings.ports]
    partners = {b: savers[at - 1] for at, b in enumerate(savers) if len(savers) > 1}

    def judge(backend: str) -> Judge | None:
        other, made = partners.get(backend), None
        try:
            model = ModelUnderTest(
                round_,
                workers[backend],
                settings.kernels,
                settings.checks,
                trains=any(CHECKS[check].needs_training for check in settings.checks),
                is_port=backend in settings.ports,
                partner=Partner(other, workers[other]) if other else None,
                deep=settings.deep,
                draws_cases=settings.examples > 0,
            )
            made = Judge(backend, model, settings, tallies[backend], variation)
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
