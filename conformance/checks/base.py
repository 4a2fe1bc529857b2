"""The base classes of the checks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

from isolayer.conformance.cases.case import Case
from isolayer.conformance.checks.experiments import Observation
from isolayer.conformance.checks.model import ModelUnderTest
from isolayer.conformance.checks.verdicts import Verdict, like
from isolayer.conformance.oracle.expectations import Expectation


class Findings(Protocol):
    """What the report holds of one check on one backend so far."""

    notes: set[str]
    lacks: set[str]  # packages that a part of the check needs

    @property
    def failures(self) -> Sequence[object]: ...


class Check:
    """One row of the report, for one model. Derive from `EveryCaseCheck` or `SampledCheck`."""

    name: ClassVar[str]
    needs_training: ClassVar[bool] = False  # it reads `Observation.trained` of the plain run
    names_op: ClassVar[bool] = False  # a wrong number is followed back to the first diverging op
    verifies_ties: ClassVar[bool] = False  # in a recorded eager run, before one is excused

    def __init__(self, model: ModelUnderTest, findings: Findings) -> None:
        self.model, self.traced, self.findings = model, model.traced, findings

    def overrides_for_recording(self, expected: Expectation) -> dict[str, str]:
        """Those of the run that records every array, to find an op or to verify a tie."""
        return self.model.baseline(expected).overrides


class Task(NamedTuple):
    """One comparison to make. `judge` runs again on smaller cases if it fails."""

    check: Check
    judge: Callable[[Expectation], Verdict]
    case: Case
    precision: str = "float32"
    other_backend: str | None = None  # where two take part
    kernels: str | None = None  # the mode under test, if it is not the run's
    is_counted: bool = True


class EveryCaseCheck(Check, ABC):
    """A check that reads the plain run, and so is cheap enough for every case."""

    verifies_ties = True

    @abstractmethod
    def judge(self, expected: Expectation) -> Verdict: ...

    def plain_run(
        self, expected: Expectation, skipped: str | None = None
    ) -> tuple[Observation, Verdict | None]:
        """The plain run, and the verdict to return at once if it did not finish."""
        seen, verdict = self.model.baseline(expected).seen, Verdict.unless_skipped(skipped)
        if not verdict.has_failed_to_run(seen):
            return seen, None
        return seen, Verdict.left_to_values() if "values" in self.model.checks else verdict


class CrossBackendCheck(EveryCaseCheck):
    """A check that also holds any two backends to each other."""

    names_op = True

    @abstractmethod
    def compare(self, verdict: Verdict, seen: Observation, expected: Expectation) -> Verdict:
        """Adds to the verdict how the arrays that this check covers differ."""

    def agreement(self, expected: Expectation, other: Self, backend: str) -> Verdict:
        """Two backends that each pass may be twice the tolerance apart. The further one fails."""
        own, theirs, verdict = self.judge(expected), other.judge(expected), Verdict.unjudged()
        if own.is_judged and theirs.is_judged and theirs.error <= own.error:
            around_theirs = like(other.model.baseline(expected).seen, expected)
            self.compare(verdict, self.model.baseline(expected).seen, around_theirs)
        return verdict.prefixed(f"compared with {backend}")
