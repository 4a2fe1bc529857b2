"""A GRU under `torch.compile`: the time to compile it for each length, and to run it."""

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from isolayer import layers, lower
from isolayer.cli.bench.timing import milliseconds, with_spread

LENGTHS, ROUNDS = (16, 128, 1024), 7


def step(call: Callable[[torch.Tensor], torch.Tensor], length: int) -> None:
    call(torch.ones(24, length, 32)).square().sum().backward()


def seconds(run: Callable[[], None]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def main() -> None:
    torch.compiler.config.force_disable_caches = True
    model = lower(layers.GRU(32, 64), "torch")
    step(torch.compile(model, fullgraph=True), 8)  # Inductor's own start
    table = Table("length", "compiling, s", "eager, ms", "compiled / eager", box=box.MARKDOWN)
    for length in LENGTHS:
        torch.compiler.reset()
        compiled = torch.compile(model, fullgraph=True, dynamic=True)
        runs = {call: functools.partial(step, call, length) for call in (model, compiled)}
        first = seconds(runs[compiled])
        with torch.compiler.set_stance("fail_on_recompile"):
            step(compiled, length + 1)
        times = milliseconds(runs, ROUNDS)
        table.add_row(
            str(length),
            f"{first - statistics.median(times[compiled]) / 1000:.1f}",
            f"{statistics.median(times[model]):.0f}",
            with_spread([*np.divide(times[compiled], times[model])], 2),
        )
    Console().print(table)


if __name__ == "__main__":
    main()
