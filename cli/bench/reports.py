"""The tables and the JSON of `isolayer bench`."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from isolayer.cli.bench.rows import PLAIN, Framework, Measurement, Row, Settings
from isolayer.cli.bench.timing import median_and_spread, with_spread

FORMAT_VERSION = 1


def print_tables(
    rows: Sequence[Row], frameworks: Mapping[str, Framework], settings: Settings
) -> None:
    # Wider than any table, so that a narrow terminal cuts no figure short.
    console = Console(markup=False, emoji=False, highlight=False, width=200, soft_wrap=True)
    dtypes = settings.dtype + (f" with products in {settings.compute}" if settings.compute else "")
    for name, framework in frameworks.items():
        console.print(f"{name} {framework.version} on {framework.device}, in {dtypes}")
    for title in dict.fromkeys(str(row.workload) for row in rows):
        console.print(f"\n{title}", style="bold")
        for part in _section([row for row in rows if str(row.workload) == title], settings.kernels):
            console.print(part)


def _section(rows: Sequence[Row], kernels: str) -> Iterator[Table | str]:
    workload = rows[0].workload
    compares = bool(workload.kernels) and kernels != PLAIN
    if not workload.kernels:
        yield "It has no kernels, so it is timed once."
    elif compares:
        yield f'The kernels of the spec, in mode "{kernels}": {", ".join(workload.kernels)}.'
    if not workload.has_gradients:
        yield "It has no gradient, so it has no backward pass."
    figures = ["plain\nms", "kernels\nms", "speed-\nup", "plain\nMB", "kernels\nMB"]
    columns = [Column(x, justify="right") for x in (figures if compares else ["ms", "MB"])]
    table = Table("backend", "run", "pass", *columns, box=box.SIMPLE_HEAD, show_edge=False)
    table.padding, numbers = (0, 0), dict[str, int]()
    for row in rows:
        notes = [*row.notes, *([f"It could not run: {row.error}"] if row.error else [])]
        marks = "".join(f"[{numbers.setdefault(note, len(numbers) + 1)}]" for note in notes)
        found = row.measurements.values()
        cells = [*map(_time, found), *([f"{row.speed_up:.2f}"] if row.speed_up else [])]
        cells += ["-" if x.peak_bytes is None else f"{x.peak_bytes / 1e6:.1f}" for x in found]
        passes = "fwd+bwd" if row.backward else "fwd"
        cells = cells or ["failed", *[""] * (len(columns) - 1)]
        table.add_row(row.backend, row.execution, passes, *cells, *([marks] if marks else []))
    yield table
    yield from (f"[{number}] {note}" for note, number in numbers.items())


def _time(found: Measurement) -> str:
    """To three figures."""
    median, _ = median_and_spread(found.milliseconds)
    return with_spread(found.milliseconds, max(2 - math.floor(math.log10(median)), 0))


def as_json(rows: Sequence[Row], frameworks: Mapping[str, Framework], settings: Settings) -> str:
    whole = {
        "version": FORMAT_VERSION,
        "dtype": settings.dtype,
        **({"compute": settings.compute} if settings.compute else {}),
        "kernels": settings.kernels,
        "backends": {name: framework._asdict() for name, framework in frameworks.items()},
        "rows": [_entry(row, settings.kernels) for row in rows],
    }
    return json.dumps(whole, indent=2, allow_nan=False) + "\n"


def _entry(row: Row, kernels: str) -> dict[str, object]:
    def side(mode: str) -> dict[str, object] | None:
        if (found := row.measurements.get(mode)) is None:
            return None
        median, spread = median_and_spread(found.milliseconds)
        return {"median_ms": median, "spread_ms": spread, **found._asdict()}

    workload = row.workload
    return {
        "spec": workload.spec,
        "method": workload.method,
        "arguments": {**{name: x.shape for name, x in workload.inputs.items()}, **workload.sizes},
        "kernels": workload.kernels,
        "backend": row.backend,
        "execution": row.execution,
        "backward": row.backward,
        "plain": side(PLAIN),
        "with_kernels": None if kernels == PLAIN else side(kernels),
        "speed_up": row.speed_up,
        "notes": row.notes,
        "error": row.error,
    }
