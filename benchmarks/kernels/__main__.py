"""Each kernel through a generated model, beside its peers and a copy of its arrays.

All take turns in one process, eagerly and compiled, and each one's faster mode counts. It uses a
GPU if there is one. The table is printed, and JSON and a plot go to a folder.
"""

import argparse
import importlib.util
import json
import platform
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.kernels.calls import calls_of, copies, own_work
from benchmarks.kernels.cases import BACKENDS, Case, cases
from isolayer.backends.registry import find_backend
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds, with_spread
from isolayer.conformance.workers.drivers import find_driver


def measure(case: Case, backends: list[str], options: argparse.Namespace) -> list[dict[str, Any]]:
    kernels = "require" if options.gpu else "auto"
    works = {
        ("isolayer", backend): own_work(case.spec, case.inputs, case.backward, backend, kernels)
        for backend in backends
    }
    works |= {(name, b): make() for name, (b, make) in case.peers.items() if b in backends}
    runs = {
        (*key, mode): call
        for key, work in works.items()
        for mode, call in calls_of(key[1], work, options.quick).items()
    }
    results = {key: call() for key, call in runs.items()}
    # Frameworks break ties in their own ways, which a sum does not show.
    sums = [
        np.asarray(y.cpu() if key[1] == "torch" else y).sum(dtype=float)
        for key, y in results.items()
        if case.agrees or key[0] == "isolayer"
    ]
    np.testing.assert_allclose(sums, sums[0], rtol=1e-2)
    del results
    arrays = [*map(np.asarray, works[next(reversed(works))].arrays)] * (1 + case.backward)
    copy = copies(arrays, backends[0] if options.gpu else None)
    rounds = options.rounds if options.gpu else min(options.rounds, case.most_rounds)
    times = milliseconds({**runs, ("copy", "", ""): copy}, rounds)
    rows = []
    for name, backend in [*works, ("copy", "")]:
        key = min(
            (k for k in times if k[:2] == (name, backend)),
            key=lambda k: statistics.median(times[k]),
        )
        growth = memory.growth(runs[key]) if key in runs and not options.gpu else None
        found = {"contender": name, "backend": backend, "mode": key[2], "peak_bytes": growth}
        rows.append({"case": case.name, **found, "milliseconds": times[key]})
    return rows


def median(row: dict[str, Any]) -> float:
    return statistics.median(row["milliseconds"])


def table_of(measured: list[list[dict[str, Any]]], digits: int) -> Table:
    headings = (
        "work",
        "backend",
        "ms",
        "MB",
        "its own peer",
        "fastest peer",
        "ms",
        "MB",
        "copy",
        "faster by",
    )
    table = Table(*headings, box=box.MARKDOWN)
    for *rows, copy in measured:
        peers = [row for row in rows if row["contender"] != "isolayer"]
        best = min(peers, key=median, default=None)
        for at, row in enumerate(rows[: len(rows) - len(peers)]):
            own = [median(peer) for peer in peers if peer["backend"] == row["backend"]]
            shared = (
                [best["contender"], *_cells(best, digits), f"{median(copy):.{digits}f}"]
                if best and not at
                else [""] * 4
            )
            table.add_row(
                "" if at else row["case"],
                row["backend"],
                *_cells(row, digits),
                f"{min(own):.{digits}f}" if own else "",
                *shared,
                f"{median(best) / median(row):.1f}" if best else "",
            )
    return table


def _cells(row: dict[str, Any], digits: int) -> tuple[str, str]:
    megabytes = "" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 1e6:.0f}"
    return with_spread(row["milliseconds"], digits), megabytes


def _label(row: dict[str, Any]) -> str:
    contender, backend = row["contender"], row["backend"]
    return contender if contender.endswith(backend) else f"{contender} on {backend}"


def plot(measured: list[list[dict[str, Any]]], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1.9 * len(measured)), layout="constrained")
    for axes, rows in zip(
        figure.subplots(len(measured), squeeze=False).flat, measured, strict=True
    ):
        labels = [*map(_label, rows)]
        colors = ["C0" if row["contender"] == "isolayer" else "0.6" for row in rows]
        axes.bar_label(axes.barh(labels, [*map(median, rows)], color=colors), fmt=" %.1f")
        axes.set(title=rows[0]["case"], ylim=(len(rows) - 0.5, -0.5))
    figure.suptitle(f"Milliseconds on {title}")
    figure.savefig(file)


def device_name(backends: list[str]) -> str:
    gpus = (find_backend(backend).timed_call.gpu() for backend in backends)
    return next(filter(None, gpus), f"the CPU ({platform.machine()})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases whose names hold this text")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--quick", action="store_true", help="leave torch.compile out")
    parser.add_argument("--backend", action="append", help="default: those that are installed")
    parser.add_argument("--output", type=Path, default=Path("reports"), metavar="DIR")
    parser.add_argument("--gpu", action="store_true", help="no TF32, a copy there, no memory")
    parser.add_argument("--rehearse", action="store_const", const=3, dest="rounds", help="3 rounds")
    options = parser.parse_args()
    backends = options.backend or [name for name in BACKENDS if importlib.util.find_spec(name)]
    for backend in backends if options.gpu else ():
        find_driver(backend).prepare()
    device, measured = device_name(backends), []
    options.output.mkdir(parents=True, exist_ok=True)
    for case in (case for case in cases(options.gpu) if options.only in case.name):
        measured.append(measure(case, backends, options))
        times = (f"{_label(row)} {median(row):.3g}" for row in measured[-1])
        print(f"{case.name}, in ms: {', '.join(times)}", flush=True)
        report = {"version": 1, "device": device, "rows": [r for rows in measured for r in rows]}
        (options.output / "kernels.json").write_text(json.dumps(report, indent=1))
    table = table_of(measured, digits=3 if options.gpu else 1)
    Console(width=170).print(f"\nOn {device}.", table)
    if not options.gpu:
        plot(measured, device, options.output / "kernels.png")


if __name__ == "__main__":
    main()
