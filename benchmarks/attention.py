"""`ops.attention` over long inputs, and over a cache, beside each framework's own call.

A long input gets one pass forward and backward, in a fresh process for each backend. Memory is the
rise of that process during the pass, and needs Linux. JAX's call holds every score, as does
TensorFlow's formula written out, so these are compared at a length that fits.
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.allocator import use_fresh_pages
from isolayer import Layer, Tensor, lower, ops, shaped, static
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds

LONG, COMPARED, HEADS, DEPTH = 8192, 2048, 8, 64
MODES = {
    "torch": ["eager", "compiled"],
    "jax": ["eager", "compiled"],
    "tensorflow": ["eager", "graph", "compiled"],
}
CASES = "causal", "full", "mixed"  # the last has padding, two key heads and an offset
Function = Callable[..., Any]


class Attend(Layer):
    causal: bool = static()
    dropout: float = static(default=0.0)

    @shaped("b h t 64", "b g s 64", "b g s 64", "int[]", "bool[b 1 1 s]")
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, at: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        offset = at if self.causal and at is not None else 0
        return ops.attention(q, k, v, mask, causal=self.causal, offset=offset, dropout=self.dropout)


def normal(heads: int, length: int) -> np.ndarray:
    return np.random.default_rng(length).standard_normal((1, heads, length, DEPTH), "float32")


def long_inputs(case: str, length: int) -> list[np.ndarray]:
    if case != "mixed":
        return [normal(HEADS, length)] * 3
    mask = np.arange(length).reshape(1, 1, 1, -1) >= 100
    return [normal(HEADS, length), *[normal(2, length)] * 2, np.array(3), mask]


def own_call(backend: str, causal: bool) -> Function:
    if backend == "torch":
        from torch.nn.functional import scaled_dot_product_attention

        return lambda *xs: scaled_dot_product_attention(*xs, is_causal=causal, enable_gqa=True)
    if backend == "jax":
        from jax.nn import dot_product_attention

        return lambda *xs: dot_product_attention(*(x.swapaxes(1, 2) for x in xs), is_causal=causal)
    import tensorflow as tf

    def written_out(q: Any, k: Any, v: Any) -> Any:
        k, v = (x if x.shape[1] == q.shape[1] else tf.repeat(x, 3, 1) for x in (k, v))
        scores = tf.matmul(q * DEPTH**-0.5, k, transpose_b=True)
        if causal:
            scores = tf.where(tf.range(k.shape[2]) <= tf.range(q.shape[2])[:, None], scores, -1e9)
        return tf.nn.softmax(scores) @ v

    return written_out


def prepared(
    backend: str, mode: str, attend: Function, arrays: list[np.ndarray], backward: bool
) -> Callable[[], object]:
    if backend == "torch":
        import torch

        torch.compiler.reset()
        xs = [torch.tensor(x, requires_grad=backward and x.dtype.kind == "f") for x in arrays]
        run = torch.compile(attend, fullgraph=True) if mode == "compiled" else attend
        return lambda: (
            torch.autograd.grad(run(*xs).square().sum(), xs[:3]) if backward else run(*xs)
        )
    if backend == "jax":
        import jax

        on_device = [*map(jax.numpy.asarray, arrays)]
        call = jax.grad(lambda *xs: (attend(*xs) ** 2).sum(), (0, 1, 2)) if backward else attend
        call = jax.jit(call) if mode == "compiled" else call
        return lambda: jax.block_until_ready(call(*on_device))
    import tensorflow as tf

    def gradients(*xs: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(xs[:3])
            loss = tf.reduce_sum(tf.square(attend(*xs)))
        return tape.gradient(loss, xs[:3])

    tensors, step = [*map(tf.constant, arrays)], gradients if backward else attend
    step = step if mode == "eager" else tf.function(step, jit_compile=mode == "compiled")
    return lambda: step(*tensors)


def ours(backend: str, causal: bool, dropout: float = 0.0) -> Function:
    model = lower(Attend(causal, dropout), backend)
    if backend == "jax" and dropout:
        return lambda *xs: model.apply(*xs)[0]
    return lambda *xs: model(*xs)


def cost(backend: str, mode: str, attend: Function, case: str, length: int) -> str:
    """Of the second pass. An eager one needs only a shorter first pass, to load its code."""
    run = prepared(backend, mode, attend, long_inputs(case, length), backward=True)
    if mode == "eager" and backend != "jax":
        prepared(backend, mode, attend, long_inputs(case, 1100), backward=True)()
    else:
        run()
    started = time.perf_counter()
    grown = memory.growth(run) or 0
    return f"{time.perf_counter() - started:.2f} s, {grown / 1e6:.0f} MB"


def long_rows(backend: str, modes: list[str]) -> Iterator[list[str]]:
    use_fresh_pages()
    for mode in modes:
        costs = [cost(backend, mode, ours(backend, case != "full"), case, LONG) for case in CASES]
        yield [backend, mode, *costs]


def compared_rows(backend: str, modes: list[str]) -> Iterator[list[str]]:
    use_fresh_pages()
    for mode in modes:
        calls = ours(backend, True), own_call(backend, True), ours(backend, True, dropout=0.1)
        yield [backend, mode, *(cost(backend, mode, call, "causal", COMPARED) for call in calls)]


def cache_rows(backend: str, modes: list[str]) -> Iterator[list[str]]:
    """One position of 9 heads, after 160 of 3 key heads. The peer is given only those."""
    for mode in modes:
        query, filled = normal(9, 1), normal(3, 161)
        runs = {}
        for slots in (2048, 32768):
            arrays = [query, *[normal(3, slots)] * 2, np.array(160)]
            runs[slots] = prepared(backend, mode, ours(backend, True), arrays, backward=False)
        runs[0] = prepared(backend, mode, own_call(backend, False), [query, filled, filled], False)
        times = milliseconds(runs, rounds=9, calls=10).values()
        yield [backend, mode, *(f"{1000 * statistics.median(each):.0f}" for each in times)]


TABLES = {
    "long": (long_rows, [f"{case}, {LONG}" for case in CASES]),
    "compared": (compared_rows, [f"causal, {COMPARED}", "own call", "ours with dropout"]),
    "cache": (cache_rows, ["2,048 slots, us", "32,768 slots, us", "own call, us"]),
}


def print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    for table, (_, headings) in TABLES.items():
        print()
        print_row(["backend", "mode", *headings])
        print_row(["---"] * 5)
        for backend, modes in MODES.items():
            command = [sys.executable, "-m", "benchmarks.attention", table, backend, *modes]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        for row in TABLES[sys.argv[1]][0](sys.argv[2], sys.argv[3:]):
            print_row(row)
    else:
        main()
