"""Top-k through a generated model, beside each framework's own top-k and scatter.

Each contender runs eagerly and compiled, and the faster counts.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.timing import milliseconds, with_spread
from isolayer.backends import lower
from isolayer.layers import TopK

ROUNDS = 15
CASES = [((32, 64, 56, 28), 10_035), ((2048, 4096), 32), ((100_352, 64), 8)]
Runs = dict[tuple[str, str], Callable[[], Any]]  # by contender and mode


def torch_runs(model: Any, array: np.ndarray, k: int) -> Runs:
    import torch

    def own(x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(1)
        values, indices = rows.topk(k, sorted=False)
        return torch.zeros_like(rows).scatter_(1, indices, values).view_as(x)

    def compiled(function: Any) -> Any:
        return torch.compile(function, fullgraph=True, dynamic=False)

    return both_modes(model, own, compiled, torch.from_numpy(array), lambda y: y.numpy())


def jax_runs(model: Any, array: np.ndarray, k: int) -> Runs:
    import jax
    import jax.numpy as jnp

    def own(x: jax.Array) -> jax.Array:
        rows = x.reshape(len(x), -1)
        values, indices = jax.lax.top_k(rows, k)
        targets = jnp.zeros_like(rows).at[jnp.arange(len(x))[:, None], indices]
        return targets.set(values, unique_indices=True, mode="promise_in_bounds").reshape(x.shape)

    return both_modes(lambda x: model(x), own, jax.jit, jnp.asarray(array), np.asarray)


def tensorflow_runs(model: Any, array: np.ndarray, k: int) -> Runs:
    import tensorflow as tf

    def own(x: tf.Tensor) -> tf.Tensor:
        values, indices = tf.math.top_k(tf.reshape(x, (len(array), -1)), k, sorted=False)
        flat = indices + tf.range(len(array))[:, None] * math.prod(array.shape[1:])
        return tf.reshape(tf.scatter_nd(flat[..., None], values, (array.size,)), x.shape)

    x = tf.constant(array)
    with_xla = tf.function(own, jit_compile=True)
    runs = both_modes(model, own, tf.function, x, lambda y: y)
    return {**runs, ("own", "XLA"): lambda: with_xla(x)}


def both_modes(model: Any, own: Any, compiled: Any, x: Any, finish: Any) -> Runs:
    def run(function: Any) -> Callable[[], Any]:
        return lambda: finish(function(x))

    return {
        (contender, mode): run(compiled(function) if mode == "compiled" else function)
        for contender, function in (("isolayer", model), ("own", own))
        for mode in ("eager", "compiled")
    }


def fastest(times: Mapping[Any, list[float]], contender: str) -> tuple[float, str]:
    medians = {key: statistics.median(times[key]) for key in times if key[0] == contender}
    key = min(medians, key=medians.__getitem__)
    return medians[key], f"{with_spread(times[key], 1)} {key[1]}"


def main() -> None:
    headings = "input", "k", "backend", "isolayer", "own top-k", "copy", "faster by"
    table = Table(
        *headings, box=box.SIMPLE_HEAD, caption="median ms ± half the interquartile range"
    )
    makers = {"torch": torch_runs, "jax": jax_runs, "tensorflow": tensorflow_runs}
    for shape, k in CASES:
        array = np.random.default_rng(0).standard_normal(shape, np.float32)
        spec = TopK(fraction=0.1) if len(shape) > 2 else TopK(k=k)
        for backend, make_runs in makers.items():
            runs = make_runs(lower(spec, backend, kernels="require"), array, k)
            # Sorted, because the frameworks break ties in their own ways.
            results = [np.sort(np.reshape(run(), (shape[0], -1))) for run in runs.values()]
            assert all(np.array_equal(result, results[0]) for result in results)
            times = milliseconds({**runs, ("copy", ""): array.copy}, ROUNDS)
            (ours, ours_text), (own, own_text), (_, copy_text) = (
                fastest(times, contender) for contender in ("isolayer", "own", "copy")
            )
            size = " x ".join(map(str, shape))
            table.add_row(
                size, str(k), backend, ours_text, own_text, copy_text, f"{own / ours:.1f}x"
            )
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
