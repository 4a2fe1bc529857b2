"""`Result` and `Failure`: what one check found on one backend."""

import dataclasses
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from isolayer.conformance.cases.case import Case
from isolayer.conformance.oracle.expectations import UNDECIDED, UNDEFINED
from isolayer.conformance.reports.pictures import Picture
from isolayer.spec.ir.values import Array

PASSED, FAILED, TOO_FEW = "passed", "failed", "too few"
NOT_RUN, NOT_APPLICABLE = "not run", "not applicable"
_LEAST_JUDGED_SHARE = 0.25


@dataclass(frozen=True)
class Failure:
    """One disagreement with the reference, as listed in `Report.failures`.

    `field` is a field's path, an argument's name, or None for an output.

    >>> from isolayer.conformance import Failure
    >>> print(Failure("gradients", "torch", "bias", "it got no gradient", script=""))
    gradients on torch, bias: it got no gradient
    """

    check: str
    backend: str
    field: str | None
    message: str
    script: str = dataclasses.field(repr=False)  # Python source that runs into the same failure
    op: str | None = None  # the first one that diverges, with its line in the spec
    case: Case | None = dataclasses.field(default=None, repr=False, compare=False)
    got: Array | None = dataclasses.field(default=None, repr=False, compare=False)
    expected: Array | None = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        place = f", {self.field}" if self.field else ""
        op = f"\n  first diverging op: {self.op}" if self.op else ""
        return f"{self.check} on {self.backend}{place}: {self.message}{op}"


@dataclass(frozen=True)
class Result:
    """One cell of the report's table, as listed in `Report.results`.

    It counts the cases of one check on one backend, apart from empty batches.

    >>> from isolayer.conformance import Result
    >>> result = Result("values", "jax", "passed", 2, 1, 0, errors=(0.02, 0.3), notes=())
    >>> result.judged, result.undecided, max(result.errors) <= 1
    (2, 1, True)
    """

    check: str
    backend: str
    status: str  # "passed", "failed", "too few", "not run" or "not applicable"
    judged: int
    undecided: int  # rounding may decide some or all of the result
    undefined: int  # the gradient meets a NaN or an infinity
    errors: tuple[float, ...] = field(repr=False)  # each case's largest, over its tolerance
    notes: tuple[str, ...]


@dataclass
class Tally:
    """The counts, failures and notes that become a `Result` when the run ends."""

    counts: Counter[str | None] = field(default_factory=Counter)
    forms: dict[Hashable, list[bool]] = field(default_factory=dict)  # whether each case was judged
    errors: list[float] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    lacks: set[str] = field(default_factory=set)  # packages that a part of the check needs
    obstacle: str | None = None  # why the check could not run
    has_left_out: bool = False  # cases that the model cannot be held to
    shrinks: int = 0
    pictures: dict[str, Picture] = field(default_factory=dict)

    def count(self, form: Hashable, is_judged: bool, skipped: str | None, error: float) -> None:
        """A case with no `form` is an extreme one, and may be skipped without making too few."""
        self.counts[skipped] += 1
        if form and (is_judged or skipped):
            self.forms.setdefault(form, []).append(is_judged)
        if is_judged:
            self.errors.append(error)

    @property
    def status(self) -> str:
        if self.failures:
            return FAILED
        if self.obstacle or self.lacks:
            return NOT_RUN
        if any(sum(each) < _LEAST_JUDGED_SHARE * len(each) for each in self.forms.values()):
            return TOO_FEW
        if self.has_left_out:
            return TOO_FEW
        return PASSED if self.errors else NOT_APPLICABLE

    def result(self, check: str, backend: str) -> Result:
        notes = (*filter(None, [self.obstacle]), *sorted(self.lacks), *sorted(self.notes))
        skips = self.counts[UNDECIDED], self.counts[UNDEFINED]
        return Result(
            check, backend, self.status, len(self.errors), *skips, tuple(self.errors), notes
        )


def cell(result: Result) -> str:
    """A result as the table shows it."""
    return {
        PASSED: f"ok ({result.judged})",
        FAILED: "FAILED",
        TOO_FEW: f"too few ({result.judged})" if result.judged else "not judged",
        NOT_RUN: "not run",
        NOT_APPLICABLE: "-",
    }[result.status]
