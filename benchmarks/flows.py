"""Two moons: `SplineFlow` on each backend, beside pzflow with its defaults.

The time is for building, compiling and training. Imports are left out.
"""

import importlib
import sys
import time
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table


def main() -> None:
    import pandas
    import pzflow

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("two_moons")
    for package in ("torch._dynamo", "optax", "tensorflow", "keras"):
        importlib.import_module(package)
    table = Table("flow", "held-out log-likelihood", "seconds", box=box.MARKDOWN)
    train, held_out = (example.moons(10_000, seed) for seed in (0, 1))

    start, flow = time.perf_counter(), pzflow.Flow(["x", "y"])
    flow.train(pandas.DataFrame(train, columns=["x", "y"]))
    seconds = time.perf_counter() - start
    score = flow.log_prob(pandas.DataFrame(held_out, columns=["x", "y"])).mean()
    table.add_row(f"pzflow {pzflow.__version__}", f"{score:.3f}", f"{seconds:.1f}")
    for backend in ("torch", "jax", "tensorflow"):
        start, trainer = time.perf_counter(), example.trained(backend)
        score = trainer.evaluate("log_prob", held_out).mean()  # which waits for the last step
        table.add_row(backend, f"{score:.3f}", f"{time.perf_counter() - start:.1f}")
    Console().print(table)


if __name__ == "__main__":
    main()
