"""What a run found, as data and as a table."""

from __future__ import annotations

import dataclasses
import io
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from isolayer.conformance.cases.case import Case
from isolayer.conformance.oracle.expectations import UNDECIDED, UNDEFINED

if TYPE_CHECKING:
    from isolayer.conformance.reports.pictures import Picture

CHECKS = (
    *("values", "gradients", "roles", "placement", "sparsity"),
    *("dtype", "state", "compiled", "kernels"),
)
PASSED, FAILED, TOO_FEW, NOT_RUN, NOT_APPLICABLE = (
    "passed",
    "failed",
    "too few",
    "not run",
    "not applicable",
)
_MOST_FAILURES_SHOWN = 12
_LEAST_JUDGED_SHARE = 0.25


@dataclass(frozen=True)
class Failure:
    """One disagreement. `field` is a field's path, an argument, or None for an output."""

    check: str
    backend: str
    field: str | None
    message: str
    script: str = dataclasses.field(repr=False)  # Python source that runs into the same failure
    op: str | None = None  # the first one that diverges, with its line in the spec
    case: Case | None = dataclasses.field(default=None, repr=False, compare=False)
    got: NDArray[Any] | None = dataclasses.field(default=None, repr=False, compare=False)
    expected: NDArray[Any] | None = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        subject = f", {self.field}" if self.field else ""
        op = f"\n  first diverging op: {self.op}" if self.op else ""
        return f"{self.check} on {self.backend}{subject}: {self.message}{op}"


@dataclass(frozen=True)
class Result:
    """One check on one backend. The counts leave out empty batches."""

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
    """A result in the making."""

    counts: Counter[str | None] = field(default_factory=Counter)
    forms: dict[Any, list[bool]] = field(default_factory=dict)  # whether each case was judged
    errors: list[float] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    lacks: set[str] = field(default_factory=set)  # packages that a part of the check needs
    obstacle: str | None = None  # why the check could not run
    has_left_out: bool = False  # cases that the model cannot be held to
    shrinks: int = 0
    pictures: dict[str, Picture] = field(default_factory=dict)

    def count(self, form: Any, is_judged: bool, doubt: str | None, error: float) -> None:
        """A case with no `form` is an extreme one, whose doubt says little about the others."""
        self.counts[doubt] += 1
        if form and (is_judged or doubt):
            self.forms.setdefault(form, []).append(is_judged)
        self.errors += [error] * is_judged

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
        doubts = self.counts[UNDECIDED], self.counts[UNDEFINED]
        return Result(
            check, backend, self.status, len(self.errors), *doubts, tuple(self.errors), notes
        )


def cell(result: Result) -> str:
    return {
        PASSED: f"ok ({result.judged})",
        FAILED: "FAILED",
        TOO_FEW: f"too few ({result.judged})" if result.judged else "not judged",
        NOT_RUN: "not run",
        NOT_APPLICABLE: "-",
    }[result.status]


class Report:
    """The result of `check`. Printing it gives a table of checks by backend."""

    def __init__(
        self,
        name: str,
        seed: int,
        tallies: Mapping[str, Mapping[str, Tally]],
        left_out: Iterable[str] = (),
    ) -> None:
        self.name, self.seed, self._tallies = name, seed, tallies
        self.left_out = list(dict.fromkeys(left_out))
        """What was not tried, because it would take too much time or memory."""
        each = [(c, b, tally) for b, by_check in tallies.items() for c, tally in by_check.items()]
        self.results = [tally.result(check, backend) for check, backend, tally in each]
        self.failures = [failure for *_, tally in each for failure in tally.failures]
        self.ok = not any(t.obstacle or t.status in (FAILED, TOO_FEW) for *_, t in each)
        """Whether nothing failed, and every check ran whose packages are installed."""

    def to_json(self) -> str:
        from isolayer.conformance.reports.page import as_json

        return as_json([self])

    def to_html(self) -> str:
        """One page that needs no other file."""
        from isolayer.conformance.reports.page import as_html

        return as_html([self])

    def _rows(self) -> dict[str, list[Result]]:
        checks = dict.fromkeys(result.check for result in self.results)
        return {check: [r for r in self.results if r.check == check] for check in checks}

    def __rich__(self) -> Group:
        styles = {PASSED: "green", FAILED: "bold red", NOT_APPLICABLE: "dim"}
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for heading in (self.name, *self._tallies):
            table.add_column(Text(heading))
        for check, row in self._rows().items():
            table.add_row(check, *(Text(cell(r), styles.get(r.status, "yellow")) for r in row))
        notes = [Text(note, "dim") for note in self._notes()]
        failures = [Text(str(failure), "red") for failure in self.failures[:_MOST_FAILURES_SHOWN]]
        if more := len(self.failures) - len(failures):
            failures.append(Text(f"...and {more} more", "red"))
        return Group(table, "", *notes, *failures)

    def _notes(self) -> list[str]:
        notes: dict[tuple[str, str], list[str]] = {}
        for result in self.results:
            for note in result.notes:
                notes.setdefault((result.backend, note), []).append(result.check)
        lines = [
            f"{backend} could not run: {note}"
            if self._tallies[backend][checks[0]].obstacle == note
            else f"{', '.join(checks)} on {backend}: {note}"
            for (backend, note), checks in notes.items()
        ]
        for kind, heading in (
            (UNDECIDED, "Undecided cases, where rounding may flip a choice or overflow"),
            (UNDEFINED, "Cases with no defined gradient, because of a NaN or infinity"),
        ):
            counts = {c: max(getattr(r, kind) for r in row) for c, row in self._rows().items()}
            if shown := [f"{count} in {check}" for check, count in counts.items() if count]:
                lines.append(f"{heading}: {', '.join(shown)}")
        if any(r.status == TOO_FEW and (r.undecided or r.undefined) for r in self.results):
            lines.append("To have more cases judged, narrow the inputs with domains= or --domain.")
        return lines + [f"Left out: {what}." for what in self.left_out]

    def __str__(self) -> str:
        console = Console(file=io.StringIO(), width=100, color_system=None)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    __repr__ = __str__
