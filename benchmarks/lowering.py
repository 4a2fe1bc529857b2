"""How long `lower` takes for GPT-2 of several depths, apart from imports and initial values."""

import functools
import importlib
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from examples.decoding import BACKENDS
from isolayer import Layer
from isolayer.backends.lowering import _traced, model_maker
from isolayer.backends.runtime import recipes
from isolayer.cli.bench.timing import milliseconds, with_spread

DEPTHS = [6, 12, 120]


def lower_afresh(spec: Layer, backend: str) -> None:
    """Traces the spec, looks for lost gradients, prints its code and runs that."""
    recipes._load.cache_clear()
    model_maker(_traced(spec, backend), backend)


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))  # it imports its neighbour
    gpt2 = importlib.import_module("gpt2")
    table = Table("backend", *(f"{n} blocks, ms" for n in DEPTHS), "120 / 12", box=box.MARKDOWN)
    for backend in BACKENDS:
        times = milliseconds(
            {n: functools.partial(lower_afresh, gpt2.GPT2(depth=n), backend) for n in DEPTHS}, 3
        )
        ratio = f"{min(times[120]) / min(times[12]):.1f}"
        table.add_row(backend, *(with_spread(times[n], 0) for n in DEPTHS), ratio)
    Console().print(table)


if __name__ == "__main__":
    main()
