"""Time and memory of `SparseAutoencoder`, beside the same layer with a dense product to decode.

That one still selects with the top-k kernel. Each backend runs in a process of its own.
"""

import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

from isolayer import Tensor, child, layers, lower, ops, shaped
from isolayer.backends.live.timed_call import MethodCall
from isolayer.backends.registry import find_backend
from isolayer.cli.bench import memory

BATCH, N, FEATURES, K = 1024, 512, 16_384, 32
ROUNDS = 3
# The method, whether it trains, and the weight of the revival term.
WORK = {
    "forward": ("forward", False, 0),
    "loss and gradients": ("loss", True, 0),
    "the same with revival": ("loss", True, 1 / 32),
}


class Opaque(layers.Dense):
    @shaped("... n_in")
    def forward(self, x: Tensor) -> Tensor:
        rows = ops.reshape(x, (-1, 1, self.n_in))[:, 0]  # a view, through which no pass looks
        return ops.reshape(ops.linear(rows, self.weight, self.bias), (*x.shape[:-1], self.n_out))


class Unfused(layers.SparseAutoencoder):
    @child
    def decoder(self) -> Opaque:
        return Opaque(self.n_features, self.n)


def call_of(kind: Any, backend: str, method: str, training: bool, revival: float) -> Any:
    x = np.random.default_rng(0).standard_normal((BATCH, N), np.float32)
    model, timed = lower(kind(N, FEATURES, K, revival=revival), backend), find_backend(backend)
    work = timed.timed_call.work_of(model, MethodCall(method, {"x": x}, {}, training), training)
    call = timed.timed_call(work, compiled=timed.timed_call.is_usually_compiled)
    call()
    return call


def seconds_of(call: Any) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(backend: str) -> None:
    for name, work in WORK.items():
        calls = [call_of(kind, backend, *work) for kind in (layers.SparseAutoencoder, Unfused)]
        rounds = [[*map(seconds_of, calls)] for _ in range(ROUNDS)]
        fused, dense = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
        held = " and ".join(f"{(memory.growth(call) or 0) / 1e6:.0f}" for call in calls)
        print(f"| {backend} | {name} | {fused:.0f} | {dense:.0f} | {dense / fused:.2f} | {held} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print("| backend | work | fused, ms | dense, ms | gain | MB of each |", flush=True)
        print("|---|---|---|---|---|---|", flush=True)
        for each in ("torch", "jax", "tensorflow"):
            subprocess.run([sys.executable, "-m", "benchmarks.autoencoder", each], check=True)
