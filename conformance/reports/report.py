"""`Report`: all the results of a run, as a table or as JSON."""

import dataclasses
import io
import json
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from isolayer.conformance.oracle.expectations import UNDECIDED, UNDEFINED
from isolayer.conformance.reports.page import as_html
from isolayer.conformance.reports.results import (
    FAILED,
    NOT_APPLICABLE,
    PASSED,
    TOO_FEW,
    Failure,
    Result,
    Tally,
    cell,
)

FORMAT_VERSION = 1
_MOST_FAILURES_SHOWN = 12
_MOST_ENTRIES = 256  # of an array in JSON


class Report:
    """What `check` returns. Printing it gives a table of checks by backend, and the failures.

    >>> from isolayer import check, layers
    >>> report = check(layers.Dense(4, 2), ["jax"], checks=["roles"], examples=1)
    >>> report.ok, report.failures, [result.status for result in report.results]
    (True, [], ['passed'])
    """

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

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update({"left_out": [], **state})  # which a released pickle lacks

    def to_json(self) -> str:
        return as_json([self])

    def to_html(self) -> str:
        """One page that needs no other file."""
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


def _numbers(value: object) -> object:
    """JSON has no NaN or infinity, so those are strings. A large array gives only its shape."""
    if isinstance(value, np.ndarray):
        values = value if value.dtype.kind in "bi" else value.astype(float)
        shown = _numbers(values.tolist()) if value.size <= _MOST_ENTRIES else None
        return {"shape": list(value.shape), "dtype": value.dtype.name, "values": shown}
    if isinstance(value, list | tuple):
        return [*map(_numbers, value)]
    if isinstance(value, dict):
        return {key: _numbers(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _failure(failure: Failure) -> dict[str, object]:
    return {**vars(failure), "case": vars(failure.case) if failure.case else None}


def as_json(reports: Sequence[Report]) -> str:
    """The text that `isolayer check --json` writes."""
    layers = [
        {
            "name": report.name,
            "seed": report.seed,
            "ok": report.ok,
            "results": [*map(dataclasses.asdict, report.results)],
            "failures": [*map(_failure, report.failures)],
            "left_out": report.left_out,
        }
        for report in reports
    ]
    whole = {"version": FORMAT_VERSION, "ok": all(r.ok for r in reports), "layers": layers}
    return json.dumps(_numbers(whole), indent=2, allow_nan=False) + "\n"
