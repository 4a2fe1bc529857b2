"""A step of SGD on three models: generated, written by hand in the same framework, and in Keras 3.

Each framework has a process of its own, because Keras serves only one. The generated model and
the hand-written one start from the same weights, and must give the same losses.
"""

import importlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.training.specs import CLASSES, SHAPES, SPECS
from isolayer.backends import lower, state
from isolayer.cli.bench.timing import milliseconds, with_spread

ROUNDS, MILLISECONDS_A_TURN = 61, 25


def rows(backend: str, names: list[str]) -> Iterator[list[str]]:
    from benchmarks.training.in_keras import keras_model

    framework = importlib.import_module(f"benchmarks.training.in_{backend}")
    for name in names:
        rng, arrays = np.random.default_rng(0), state(lower(SPECS[name], backend))
        x = rng.standard_normal(SHAPES[name], np.float32)
        labels = rng.integers(CLASSES, size=len(x))
        trainables = [a for path, a in arrays.items() if not path.endswith((".mean", ".var"))]
        for mode in framework.MODES:
            models = {
                "isolayer": lower(SPECS[name], backend),
                "by hand": framework.by_hand(name, trainables),
                "keras": keras_model(name),
            }
            steps = {k: framework.step_of(k, model, mode, x, labels) for k, model in models.items()}
            losses = {k: [step() for _ in range(4)] for k, step in steps.items()}
            np.testing.assert_allclose(losses["isolayer"], losses["by hand"], rtol=1e-4)
            calls = MILLISECONDS_A_TURN / min(milliseconds(steps, 3)["by hand"])
            keras = steps.pop("keras")
            times = milliseconds(steps, ROUNDS, max(1, round(calls)))
            others = milliseconds({**steps, "keras": keras}, ROUNDS // 4, max(1, round(calls)))
            yield [
                *(backend, name, mode, f"{statistics.median(times['by hand']):.2f}"),
                with_spread(list(np.divide(times["isolayer"], times["by hand"])), 2),
                with_spread(list(np.divide(others["keras"], others["by hand"])), 2),
            ]


def main() -> None:
    headings = "backend", "model", "mode", "by hand, ms", "isolayer / by hand", "Keras / by hand"
    table = Table(*headings, box=box.MARKDOWN)
    for backend in ("torch", "jax", "tensorflow"):
        command = [sys.executable, "-m", "benchmarks.training", backend]
        environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
        done = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE)
        for line in done.stdout.splitlines():
            table.add_row(*json.loads(line))
    Console(width=110).print(table)


if __name__ == "__main__":
    if sys.argv[1:]:
        for row in rows(sys.argv[1], sys.argv[2:] or list(SPECS)):
            print(json.dumps(row, ensure_ascii=False), flush=True)
    else:
        main()
