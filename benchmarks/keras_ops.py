"""What a few of Keras's ops give on each of its backends, at points where the frameworks differ."""

import functools
import os
import subprocess
import sys
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

BACKENDS = ("torch", "jax", "tensorflow")
# A function of the ops and of x, a value of x, and whether to show its gradient.
CASES: dict[str, tuple[Any, list[float], bool]] = {
    "gradient of `abs` at 0": (lambda ops, x: ops.abs(x), [0], True),
    "gradient of `clip(x, 0, 1)` at 1": (lambda ops, x: ops.clip(x, 0.0, 1.0), [1], True),
    "gradient of `maximum(x, 1)` at 1": (lambda ops, x: ops.maximum(x, 1.0), [1], True),
    "gradient of `norm` at 0": (lambda ops, x: ops.norm(x), [0], True),
    "`argmax([1, NaN, 3])`": (lambda ops, x: ops.argmax(x), [1, float("nan"), 3], False),
}


def gradient(backend: str, function: Any, x: Any) -> Any:
    if backend == "jax":
        return sys.modules["jax"].grad(lambda x: function(x).sum())(x)
    if backend == "torch":
        return sys.modules["torch"].autograd.grad(function(x.requires_grad_()), x)[0]
    with sys.modules["tensorflow"].GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return tape.gradient(y, x)


def print_column(backend: str) -> None:
    from keras import ops

    for function, values, differentiates in CASES.values():
        x, own = ops.convert_to_tensor(values, "float32"), functools.partial(function, ops)
        y = gradient(backend, own, x) if differentiates else own(x)
        print(f"{ops.convert_to_numpy(y).item():g}")


def column(backend: str) -> list[str]:
    command, environment = (
        [sys.executable, "-m", "benchmarks.keras_ops", backend],
        {**os.environ, "KERAS_BACKEND": backend},
    )
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout.split()


if __name__ == "__main__":
    if sys.argv[1:]:
        print_column(sys.argv[1])
    else:
        table = Table("", *BACKENDS, box=box.MARKDOWN)
        for row in zip(CASES, *map(column, BACKENDS), strict=True):
            table.add_row(*row)
        Console(markup=False).print(table)
