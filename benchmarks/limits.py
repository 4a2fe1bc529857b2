"""Where a kernel could lose: hard rows, small inputs, ten times the rows, and the first call.

It exits 1 if one of them misses its limit. `--only` picks one of the four.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.allocator import use_fresh_pages
from benchmarks.kernels import peers
from benchmarks.kernels.calls import calls_of, own_work
from benchmarks.kernels.cases import BACKENDS, TOP_K_SHAPES, Distances, Spline, normal
from isolayer.backends.live.timed_call import Work
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds
from isolayer.layers import Dense, MaskedDense, Sequential, SparseLinear, TopK
from isolayer.spec import Layer, init

Row = tuple[str, list[float], float]  # a name, a figure for each backend, and their limit
_NOISE = 1.15
_HARD_ROWS: dict[str, Callable[[Any], Any]] = {
    "sorted": np.sort,
    "reversed": lambda x: -np.sort(x),
    "constant": np.ones_like,
    "five values": lambda x: np.round(x).clip(-2, 2),
    "a third NaN": lambda x: np.where(x > 0.43, np.float32("nan"), x),
}
# A spec, and its inputs for a number of rows.
_USES: dict[str, tuple[Layer, Callable[[int], list[Any]]]] = {
    "top-k": (TopK(k=8), lambda rows: [normal(rows, 256)]),
    "top-k, then dense": (Sequential([TopK(k=8), Dense(256, 64)]), lambda n: [normal(n, 256)]),
    "neighbours": (Distances(), lambda rows: [normal(rows + 16, 8)]),
    "spline": (Spline(), lambda n: [normal(n, 4, *end) for end in ((), (16,), (16,), (15,))]),
    "MaskedDense": (MaskedDense(64, 64, init.ones, "relu"), lambda rows: [normal(rows, 64)]),
    "SparseLinear": (SparseLinear(256, 256, 2000), lambda rows: [normal(rows, 256)]),
}


def _medians(runs: Mapping[Any, Any], rounds: int, calls: int = 1) -> dict[Any, float]:
    return {key: statistics.median(t) for key, t in milliseconds(runs, rounds, calls).items()}


def _quickest(backend: str, work: Work) -> Callable[[], Any]:
    calls = calls_of(backend, work, is_quick=True)
    return calls.get("compiled", calls.get("eager"))


def hard_rows() -> Iterator[Row]:
    """Time over that of the framework's own top-k and scatter, at the worst of three shapes."""
    for name, make in _HARD_ROWS.items():
        ratios = dict.fromkeys(BACKENDS, 0.0)
        for rows, width, k in TOP_K_SHAPES:
            inputs = [make(normal(rows, width))]
            for backend in BACKENDS:
                own = _quickest(backend, own_work(TopK(k=k), inputs, False, backend))
                peer = _quickest(backend, Work(peers.top_k(backend, k), inputs, False))
                times = _medians({"own": own, "peer": peer}, 7)
                ratios[backend] = max(ratios[backend], times["own"] / times["peer"])
        yield name, [*ratios.values()], 1


def small_inputs() -> Iterator[Row]:
    """Time of "auto" over that of "off" with the backward pass, in the worse of two modes."""
    for name, (spec, inputs) in _USES.items():
        for rows in (1, 16, 64, 256, 1024):
            ratios = []
            for backend in BACKENDS:
                auto, off = (
                    calls_of(backend, own_work(spec, inputs(rows), True, backend, kernels))
                    for kernels in ("auto", "off")
                )
                times = [_medians({0: auto[mode], 1: off[mode]}, 15, 5) for mode in auto]
                ratios.append(max(each[0] / each[1] for each in times))
            yield f"{name}, {rows} rows", ratios, _NOISE


def scaling() -> Iterator[Row]:
    """What ten times the rows cost, with the backward pass."""
    use_fresh_pages()
    for name, rows in {
        "top-k": 40_000,
        "top-k, then dense": 40_000,
        "neighbours": 3000,
        "spline": 150_000,
    }.items():
        (spec, inputs), times, sizes = _USES[name], [], []
        for backend in BACKENDS:
            runs = {
                n: _quickest(backend, own_work(spec, inputs(n * rows), True, backend))
                for n in (1, 10)
            }
            found = _medians(runs, 5)
            times.append(found[10] / found[1])
            # TensorFlow's threads may or may not have freed one array before they make the next.
            peaks = {n: max(memory.growth(run) for _ in range(3)) for n, run in runs.items()}
            sizes.append(peaks[10] / peaks[1])
        yield f"{name}, time", times, 120 if name == "neighbours" else 12
        yield f"{name}, memory", sizes, 12


_FIRST_CALL = """
import sys, time
from benchmarks import limits
(spec, inputs), backend = limits._USES[sys.argv[1]], sys.argv[2]
call = limits._quickest(backend, limits.own_work(spec, inputs(2048), True, backend))
started = time.perf_counter()
call()
print(time.perf_counter() - started)
"""


def first_call() -> Iterator[Row]:
    """Seconds in a new process with a warm cache. On JAX and TensorFlow they include tracing."""

    def seconds(*use: str) -> float:
        command = [sys.executable, "-c", _FIRST_CALL, *use]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)

    for name in _USES:
        seconds(name, BACKENDS[0])
        yield name, [seconds(name, backend) for backend in BACKENDS], 1


def main() -> None:
    parts = {part.__name__: part for part in (hard_rows, small_inputs, scaling, first_call)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    if not (only := parser.parse_args().only):
        # Each has a process of its own, or the heap that one leaves would favour small sizes.
        commands = ([sys.executable, "-m", "benchmarks.limits", "--only", name] for name in parts)
        sys.exit(max(subprocess.run(command, check=False).returncode for command in commands))
    table, has_missed = Table("", *BACKENDS, "limit", box=box.MARKDOWN), False
    for name, figures, limit in parts[only]():
        table.add_row(name, *(f"{figure:.2f}" for figure in figures), str(limit))
        has_missed |= max(figures) > limit
    Console(width=120).print(parts[only].__doc__, table)
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
