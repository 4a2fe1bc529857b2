"""`ModelUnderTest`: one spec on one backend, and the plain run that all its checks share."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.experiments import EAGER, Experiment, Observation, Observer
from isolayer.conformance.checks.verdicts import Verdict
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.rounds import SAMPLE_SIZE, Round
from isolayer.spec.tracing.kernel_forms import kernel_forms


class Baseline(NamedTuple):
    """The plain run of a case: float32, on the default device, with no checkpoint."""

    seen: Observation
    overrides: dict[str, str]  # of the experiment, to avoid a faulty kernel or compiler


class Partner(NamedTuple):
    """The backend whose checkpoints a model loads."""

    backend: str
    worker: Observer


@dataclass
class ModelUnderTest:
    round: Round
    worker: Observer
    kernels: str
    checks: Collection[str]  # the names of those that were chosen
    trains: bool  # the plain run ends with steps of SGD
    is_port: bool
    partner: Partner | None
    deep: bool
    draws_cases: bool  # beside those that the user gave
    has_wrong_numbers: bool = False  # in float32, as far as is known

    def __post_init__(self) -> None:
        self.traced, self.framework = self.round.traced, self.worker.open()
        self.has_kernels = not self.is_port and bool(kernel_forms(self.traced.program))
        # Weak, so that what the shrinker tried and dropped is freed.
        self._baselines = WeakKeyDictionary[Case, Baseline]()
        self.suspects: dict[Case, str] = {}  # the check that should explain a faulty plain run

    def execution(self, expected: Expectation) -> str:
        """How the plain run executes. A large case runs eagerly, as its user would run it."""
        return EAGER if self.traced.is_large(expected.case) else self.framework.baseline

    def observe(self, expected: Expectation, **changes: Any) -> Observation:
        """Runs a case in the worker. The keywords are fields of `Experiment`."""
        plain = Experiment(
            expected.case,
            expected.upstream,
            self.execution(expected),
            self.kernels,
            expected.precision,
        )
        return self.worker.observe(dataclasses.replace(plain, **changes))

    def baseline(self, expected: Expectation) -> Baseline:
        if expected.case not in self._baselines:
            self._baselines[expected.case] = self._find_baseline(expected)
        return self._baselines[expected.case]

    def _find_baseline(self, expected: Expectation) -> Baseline:
        """A fault that goes away with no kernel or no compiler is left to that one's check."""
        seen, fallbacks = self.observe(expected, trains=self.trains), {}
        if self.has_kernels and self.kernels != "off":
            fallbacks["kernels"] = {"kernels": "off"}
        if self.execution(expected) != EAGER:
            fallbacks["compiled"] = {"execution": EAGER}
        if _is_faulty(seen, expected) and not seen.has_crashed:
            for check, overrides in fallbacks.items():
                # A port that cannot be compiled may still have the right numbers.
                if check in self.checks or (self.is_port and seen.error):
                    other = self.observe(expected, trains=self.trains, **overrides)
                    if not _is_faulty(other, expected):
                        self.suspects[expected.case] = check
                        return Baseline(other, overrides)
        return Baseline(seen, {})

    @functools.cached_property
    def cases_in_the_other_mode(self) -> list[Case]:
        """A port may have modes where the spec has none, and a sample may be all of one mode."""
        by_form = defaultdict(list)
        for case in self.round.sample(SAMPLE_SIZE):
            if not self.traced.methods[case.method].reads_training:
                by_form[self.traced.form(case)].append(case)
        return [
            dataclasses.replace(first, training=not first.training)
            for first, *others in by_form.values()
            if all(case.training == first.training for case in others)
            and (others or self.draws_cases)  # a failure's script runs just its case
        ]


def _is_faulty(seen: Observation, expected: Expectation) -> bool:
    if seen.error or seen.refusal or expected.values_skipped:
        return bool(seen.error)
    return bool(Verdict().results(seen, expected).problems)
