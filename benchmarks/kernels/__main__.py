"""Each kernel through a generated model, beside its peers and a copy of its arrays.

All take turns in one process, eagerly and compiled, and each one's faster mode counts. It uses a
GPU if there is one. The table is printed, and JSON and a plot go to the folder `reports`.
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

from benchmarks import memory
from benchmarks.kernels.calls import CALLS, own_work, torch_device
from benchmarks.kernels.cases import BACKENDS, Case, cases
from benchmarks.timing import milliseconds, with_spread


def measure(case: Case, backends: list[str], rounds: int, is_quick: bool) -> list[dict[str, Any]]:
    works = {
        ("isolayer", backend): own_work(case.spec, case.inputs, case.backward, backend)
        for backend in backends
    }
    works |= {(name, b): make() for name, (b, make) in case.peers.items() if b in backends}
    runs = {
        (*key, mode): call
        for key, work in works.items()
        for mode, call in CALLS[key[1]](
            work._replace(compiles=work.compiles and not is_quick)
        ).items()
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
    times = milliseconds({**runs, ("copy", "", ""): lambda: [x.copy() for x in arrays]}, rounds)
    rows = []
    for name, backend in [*works, ("copy", "")]:
        key = min(
            (k for k in times if k[:2] == (name, backend)),
            key=lambda k: statistics.median(times[k]),
        )
        growth = memory.growth(runs[key]) if key in runs else None
        found = {"contender": name, "backend": backend, "mode": key[2], "peak_bytes": growth}
        rows.append({"case": case.name, **found, "milliseconds": times[key]})
    return rows


def median(row: dict[str, Any]) -> float:
    return statistics.median(row["milliseconds"])


def table_of(measured: list[list[dict[str, Any]]]) -> Table:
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
                [best["contender"], *_cells(best), f"{median(copy):.1f}"]
                if best and not at
                else [""] * 4
            )
            table.add_row(
                "" if at else row["case"],
                row["backend"],
                *_cells(row),
                f"{min(own):.1f}" if own else "",
                *shared,
                f"{median(best) / median(row):.1f}" if best else "",
            )
    return table


def _cells(row: dict[str, Any]) -> tuple[str, str]:
    return with_spread(row["milliseconds"], 1), f"{row['peak_bytes'] / 1e6:.0f}"


def plot(measured: list[list[dict[str, Any]]], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1.9 * len(measured)), layout="constrained")
    for axes, rows in zip(
        figure.subplots(len(measured), squeeze=False).flat, measured, strict=True
    ):
        labels = [
            " on ".join(dict.fromkeys(filter(None, (r["contender"], r["backend"])))) for r in rows
        ]
        colors = ["C0" if row["contender"] == "isolayer" else "0.6" for row in rows]
        axes.bar_label(axes.barh(labels, [*map(median, rows)], color=colors), fmt=" %.1f")
        axes.set(title=rows[0]["case"], ylim=(len(rows) - 0.5, -0.5))
    figure.suptitle(f"Milliseconds on {title}")
    figure.savefig(file)


def device_name(backends: list[str]) -> str:
    if "torch" in backends and torch_device() == "cuda":
        return importlib.import_module("torch").cuda.get_device_name()
    if "jax" in backends and (jax := importlib.import_module("jax")).default_backend() != "cpu":
        return jax.devices()[0].device_kind
    return f"the CPU ({platform.machine()})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="cases whose names hold this text")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--quick", action="store_true", help="leave torch.compile out")
    options, folder = parser.parse_args(), Path("reports")
    backends = [backend for backend in BACKENDS if importlib.util.find_spec(backend)]
    chosen = (case for case in cases() if options.only in case.name)
    measured = [measure(case, backends, options.rounds, options.quick) for case in chosen]
    device = device_name(backends)
    Console(width=160).print(f"On {device}. Memory is the host's.", table_of(measured))
    folder.mkdir(exist_ok=True)
    report = {"version": 1, "device": device, "rows": [row for rows in measured for row in rows]}
    (folder / "kernels.json").write_text(json.dumps(report, indent=1))
    plot(measured, device, folder / "kernels.png")


if __name__ == "__main__":
    main()
