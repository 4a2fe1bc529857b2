"""Memory and time for 16 neighbours of 50,000 points of 64 dimensions, forward and backward.

Each case runs in a fresh process, after a small call that loads whatever the framework needs.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from sklearn import neighbors

from isolayer.backends import lower
from isolayer.cli.bench import memory
from isolayer.layers import NearestNeighbors

N, WIDTH, K = 50_000, 64, 16
_COMPARED = 500  # points


def with_gradient(model: Any, backend: str) -> Callable[[np.ndarray], Any]:
    """Gives the gradient of the sum of the distances, and the indices."""
    if backend == "torch":
        import torch

        def run(points: np.ndarray) -> Any:
            distances, indices = model(x := torch.tensor(points, requires_grad=True))
            return torch.autograd.grad(distances.sum(), x)[0], indices

    elif backend == "jax":
        import jax

        run = jax.jit(jax.grad(lambda x: ((found := model(x))[0].sum(), found[1]), has_aux=True))
    else:
        import tensorflow as tf

        def run(points: np.ndarray) -> Any:
            with tf.GradientTape() as tape:
                tape.watch(x := tf.constant(points))
                distances, indices = model(x)
            return tape.gradient(distances, x), indices

    return run


def measure(backend: str, kernels: str) -> None:
    points = np.random.default_rng(0).standard_normal((N, WIDTH), np.float32)
    run, found = with_gradient(lower(NearestNeighbors(K), backend, kernels=kernels), backend), []
    np.asarray(run(points[:1000])[0])
    start = time.perf_counter()
    growth = memory.growth(lambda: found.extend(map(np.asarray, run(points))))
    seconds = time.perf_counter() - start
    search = neighbors.NearestNeighbors(n_neighbors=K + 1).fit(points.astype(float))
    expected = search.kneighbors(points[:_COMPARED].astype(float))[1][:, 1:]
    print(growth, seconds, np.mean(found[1][:_COMPARED] == expected))


def main() -> None:
    table = Table("backend", "kernels", "growth", "time", "as scikit-learn", box=box.MARKDOWN)
    for kernels in ("auto", "off"):
        for backend in ("torch", "jax", "tensorflow"):
            command = [sys.executable, "-m", "benchmarks.neighbors", backend, kernels]
            done = subprocess.run(command, check=True, capture_output=True, text=True)
            growth, seconds, share = map(float, done.stdout.split())
            table.add_row(
                backend, kernels, f"{growth / 1e6:.0f} MB", f"{seconds:.1f} s", f"{share:.2%}"
            )
    Console().print(table)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        main()
