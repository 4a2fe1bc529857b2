"""Flows beside pzflow: training on two moons, and a catalogue with errors and missing values."""

import functools
import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from isolayer import layers, lower
from isolayer.cli.bench.memory import growth

ROWS, SAMPLES, GRID = 100_000, 20, np.linspace(-3, 3, 20, dtype=np.float32)


def two_moons() -> None:
    """The time is for building, compiling and training. Imports are left out."""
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


def _second_call(call: Callable[[], Any]) -> str:
    np.asarray(call())
    start = time.perf_counter()
    rise = growth(lambda: np.asarray(call()))
    return f"{time.perf_counter() - start:.2f} s, {(rise or 0) / 1e6:.0f} MB"


def catalogue() -> None:
    """Both flows have three columns, and two couplings with networks of 32 x 32."""
    import jax
    import pandas
    import pzflow
    import torch

    x = np.random.default_rng(0).normal(size=(ROWS, 3)).astype(np.float32)
    errors, bounds, gappy = (
        np.full_like(x, 0.1),
        np.tile(np.float32([-4, 4]), (ROWS, 3, 1)),
        x.copy(),
    )
    gappy[::20, 1] = np.nan
    table = Table("flow", "log_prob with errors", "posterior with gaps", box=box.MARKDOWN)

    names, points = ["a", "b", "c"], (np.arange(SAMPLES) + 0.5) / SAMPLES * 8 - 4
    bijector = pzflow.bijectors.RollingSplineCoupling(2, hidden_dim=32)
    peer = pzflow.Flow(names, bijector, pzflow.distributions.Normal(3))
    noisy = pandas.DataFrame(np.hstack([x, errors]), columns=names + [f"{n}_err" for n in names])
    rows, rules = pandas.DataFrame(gappy, columns=names), {"flag": np.nan, "b": lambda row: points}
    table.add_row(
        f"pzflow {pzflow.__version__}",
        _second_call(lambda: peer.log_prob(noisy, SAMPLES, seed=0)),
        _second_call(lambda: peer.posterior(rows, "a", GRID, rules, batch_size=2000)),
    )
    spec = layers.ObservedFlow(layers.SplineFlow(3, hidden=(32, 32), depth=2))
    for backend, prepared in ("torch", torch.no_grad()), ("jax", jax.jit):
        model = lower(spec, backend)
        log_prob = prepared(functools.partial(model.log_prob, samples=SAMPLES))
        posterior = prepared(functools.partial(model.posterior, column=0, samples=SAMPLES))
        table.add_row(
            backend,
            _second_call(functools.partial(log_prob, x, errors=errors)),
            _second_call(functools.partial(posterior, gappy, grid=GRID, bounds=bounds)),
        )
    Console().print(table)


if __name__ == "__main__":
    two_moons()
    catalogue()
