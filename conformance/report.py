"""What a check found, as data and as a table."""

import dataclasses
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

CHECKS = ("values", "gradients", "roles", "placement", "sparsity")
_MOST_FAILURES_SHOWN = 12


class Finding(NamedTuple):
    field: str | None
    problem: str
    case: str


@dataclass
class Tally:
    """One check on one backend."""

    judged: int = 0
    undecided: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)
    note: str | None = None  # the device, for placement
    obstacle: str | None = None  # why the check could not run

    @property
    def could_not_run(self) -> bool:
        return bool(self.obstacle or (self.undecided and not self.judged))

    def cell(self) -> Text:
        if self.findings:
            return Text("FAILED", "bold red")
        if self.could_not_run:
            return Text("not run" if self.obstacle else "not judged", "yellow")
        return Text(f"ok ({self.judged})", "green") if self.judged else Text("-", "dim")


@dataclass(frozen=True)
class Failure:
    """One disagreement with the reference. `field` is a field's path, an argument, or None."""

    check: str
    backend: str
    field: str | None
    message: str
    script: str = dataclasses.field(repr=False)  # Python source that runs into the same failure

    def __str__(self) -> str:
        subject = f", {self.field}" if self.field else ""
        return f"{self.check} on {self.backend}{subject}: {self.message}"


class Report:
    """The result of `check`. Printing it gives a table of checks by backend."""

    def __init__(
        self, name: str, tallies: Mapping[str, Mapping[str, Tally]], scripts: Mapping[str, str]
    ) -> None:
        self._name, self._tallies = name, tallies
        self.failures = [
            Failure(
                check, backend, found.field, f"{found.problem}, in {found.case}", scripts[backend]
            )
            for backend, by_check in tallies.items()
            for check, tally in by_check.items()
            for found in tally.findings
        ]

    @property
    def ok(self) -> bool:
        """Whether every check ran, and none failed."""
        tallies = (tally for by_check in self._tallies.values() for tally in by_check.values())
        return not self.failures and not any(tally.could_not_run for tally in tallies)

    def __rich__(self) -> Group:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False)
        for heading in (self._name, *self._tallies):
            table.add_column(Text(heading))
        for check in CHECKS:
            table.add_row(check, *(by_check[check].cell() for by_check in self._tallies.values()))
        notes = [Text(note, "dim") for note in self._notes()]
        failures = [Text(str(failure), "red") for failure in self.failures[:_MOST_FAILURES_SHOWN]]
        if more := len(self.failures) - len(failures):
            failures.append(Text(f"...and {more} more", "red"))
        return Group(table, "", *notes, *failures)

    def _notes(self) -> list[str]:
        notes = []
        for backend, by_check in self._tallies.items():
            if obstacle := by_check["values"].obstacle:
                notes.append(f"{backend} could not run: {obstacle}")
            if device := by_check["placement"].note:
                notes.append(f"placement on {backend}: {device}")
            if count := by_check["values"].undecided:
                notes.append(f"Cases left out, because rounding may decide them: {count}")
            if count := by_check["gradients"].undecided:
                notes.append(
                    f"Cases with no defined gradient, because of a NaN or infinity: {count}"
                )
        return sorted(set(notes), key=lambda note: (note.startswith("Cases"), notes.index(note)))

    def __str__(self) -> str:
        console = Console(file=io.StringIO(), width=100, color_system=None)
        with console.capture() as capture:
            console.print(self)
        return "\n".join(line.rstrip() for line in capture.get().splitlines())

    __repr__ = __str__
