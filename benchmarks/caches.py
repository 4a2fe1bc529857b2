"""The write of one position into a cache of 32,768 slots, against one of 16."""

import statistics
import sys
from collections.abc import Callable

import jax
import numpy as np
import tensorflow as tf
import torch

from isolayer import Buffer, Layer, Tensor, buffer, init, lower, ops, shaped, static
from isolayer.cli.bench.timing import milliseconds, with_spread

SLOTS, ROUNDS, CALLS, LIMIT = (16, 32768), 15, 50, 1.25
ROW, AT = np.ones((1, 8, 1, 64), np.float32), np.array(5)


class Cache(Layer):
    slots: int = static()
    rows: Buffer = buffer("1 8 slots 64", default=init.zeros, saved=False)

    @shaped("1 8 1 64", "int[]")
    def forward(self, row: Tensor, at: Tensor) -> Tensor:
        self.rows.assign(ops.dynamic_update_slice(self.rows, row, at, axis=2))
        return self.rows[:, :, at : at + 1]


def in_torch(spec: Layer, compiled: bool) -> Callable[[], object]:
    model, row, at = lower(spec, "torch"), torch.tensor(ROW), torch.tensor(AT)
    call = torch.compile(model, fullgraph=True, dynamic=False) if compiled else model
    return torch.no_grad()(lambda: call(row, at))


def in_jax(spec: Layer) -> Callable[[], object]:
    model, row, at = lower(spec, "jax"), *jax.device_put((ROW, AT))
    apply = jax.jit(type(model).apply, donate_argnums=0)

    def write() -> object:
        nonlocal model
        written, model = apply(model, row, at)
        return written.block_until_ready()

    return write


def in_tensorflow(spec: Layer, jit_compile: bool | None) -> Callable[[], object]:
    model, row, at = lower(spec, "tensorflow"), tf.constant(ROW), tf.constant(AT)
    call = model if jit_compile is None else tf.function(model, jit_compile=jit_compile)
    return lambda: call(row, at)


WAYS: dict[str, Callable[[Layer], Callable[[], object]]] = {
    "PyTorch": lambda spec: in_torch(spec, False),
    "torch.compile": lambda spec: in_torch(spec, True),
    "jax.jit, donated": in_jax,
    "TensorFlow": lambda spec: in_tensorflow(spec, None),
    "tf.function": lambda spec: in_tensorflow(spec, False),
    "TensorFlow's XLA": lambda spec: in_tensorflow(spec, True),
}


def main() -> bool:
    is_met = True
    for name, writer in WAYS.items():
        few, many = milliseconds({n: writer(Cache(n)) for n in SLOTS}, ROUNDS, CALLS).values()
        ratios = np.divide(many, few)
        print(
            f"{name}: {1000 * statistics.median(many):.0f} µs, which is "
            f"{with_spread([*ratios], 2)} of the time in {SLOTS[0]} slots"
        )
        is_met &= statistics.median(ratios) <= LIMIT
    return is_met


if __name__ == "__main__":
    sys.exit(not main())
