"""A training step of 12 transformer blocks, with `ops.checkpoint` on each and without.

Memory is the rise of a fresh process during a step, less the gradients' own size, and needs Linux.
Both models start alike, draw the same dropout masks, and must give the same gradients.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.allocator import use_fresh_pages
from isolayer import Layer, Tensor, child, layers, lower, ops, shaped
from isolayer.cli.bench import memory

BLOCKS, WIDTH, HEADS, TOKENS, DROPOUT = 12, 64, 2, (64, 64), 0.1
WAYS = {
    "torch": ("eager", "torch.compile"),
    "jax": ("eager", "jit"),
    "tensorflow": ("eager", "tf.function", "jit_compile"),
}
Step = Callable[[], Sequence[np.ndarray]]


class Block(Layer):
    n: int

    @child
    def norms(self) -> list[Layer]:
        return [layers.LayerNorm(self.n), layers.LayerNorm(self.n)]

    @child
    def attention(self) -> Layer:
        return layers.MultiHeadAttention(self.n, HEADS, causal=True)

    @child
    def mlp(self) -> Layer:
        parts = [layers.MLP([self.n, 4 * self.n, self.n], "gelu"), layers.Dropout(DROPOUT)]
        return layers.Sequential(parts)

    @shaped("batch time n")
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class Stack(Layer):
    blocks: list[Layer]
    recomputes: bool

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = (ops.checkpoint(block) if self.recomputes else block)(x)
        return ops.mean(x * x)


def in_torch(model: Any, x: np.ndarray, way: str) -> Step:
    import torch

    call = model if way == "eager" else torch.compile(model, fullgraph=True)
    given, sources = torch.tensor(x), [*model.parameters()]
    return lambda: [each.numpy() for each in torch.autograd.grad(call(given), sources)]


def in_jax(model: Any, x: np.ndarray, way: str) -> Step:
    import jax

    slopes = jax.grad(lambda params, model, x: model.bind(params).apply(x, training=True)[0])
    slopes, given = (slopes if way == "eager" else jax.jit(slopes)), jax.numpy.asarray(x)
    return lambda: [*map(np.asarray, slopes(model.params(), model, given).values())]


def in_tensorflow(model: Any, x: np.ndarray, way: str) -> Step:
    import tensorflow as tf

    def slopes(x: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model(x, training=True)
        return tape.gradient(loss, model.trainable_variables)

    call = slopes if way == "eager" else tf.function(slopes, jit_compile=way == "jit_compile")
    given = tf.constant(x)
    return lambda: [*map(np.asarray, call(given))]


def measure(backend: str, way: str) -> list[float]:
    """The bytes without checkpoints and with them, and how far the gradients differ."""
    use_fresh_pages()
    step_of = {"torch": in_torch, "jax": in_jax, "tensorflow": in_tensorflow}[backend]
    x = np.random.default_rng(0).standard_normal((*TOKENS, WIDTH), "f")
    sizes, gradients = [], []
    for recomputes in (False, True):
        spec = Stack([Block(WIDTH) for _ in range(BLOCKS)], recomputes)
        step = step_of(lower(spec, backend, random="portable"), x, way)
        gradients.append(np.concatenate([each.ravel() for each in step()]))
        sizes.append((memory.growth(step) or 0) - gradients[-1].nbytes)
    difference = float(np.abs(gradients[1] - gradients[0]).max() / np.abs(gradients[0]).max())
    assert difference < 1e-5, difference
    return [*sizes, difference]


def main() -> None:
    headings = "backend", "run by", "without, MB", "with, MB", "with / without", "difference"
    table = Table(*headings, box=box.MARKDOWN)
    for backend, way in ((backend, way) for backend, ways in WAYS.items() for way in ways):
        command = [sys.executable, "-m", "benchmarks.recomputation", backend, way]
        environment = os.environ | memory.ENVIRONMENT
        done = subprocess.run(command, check=True, capture_output=True, text=True, env=environment)
        without, saving, difference = json.loads(done.stdout)
        sizes = f"{without / 1e6:.0f}", f"{saving / 1e6:.0f}", f"{saving / without:.2f}"
        table.add_row(backend, way, *sizes, f"{difference:.0e}")
    Console(width=110).print(table)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
