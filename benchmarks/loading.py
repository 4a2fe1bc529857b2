"""How far a process's resident memory rises during `load`. It needs Linux, for /proc.

Each case runs in a fresh process, which starts its framework, resets the kernel's record of its
peak, and loads a checkpoint. Pages of a mapped file would count. Name backends to run only those.
"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from safetensors.numpy import save_file

from isolayer import Layer, Tensor, child, cli, shaped
from isolayer.backends import load, lower, save, state
from isolayer.cli.bench import memory
from isolayer.layers import Dense, Sequential

FRAMEWORKS = ["torch", "jax", "tensorflow"]
WRAPPERS = ["nnx", "keras"]
CASES = {
    "into": "into a model that exists (apart from that)",
    "drawn": "made, and then loaded",
    "saved": "made from shards that `save` wrote",
    "built": "the same, by a built class",
    "published": "made from bfloat16, transposed, tied",
    "transformed": "the same, by a transform of one's own",
}
WIDTH = 2048


class Network(Layer):
    """One matrix of 151 MB under two names, as a tied embedding is, and 252 MB in smaller ones."""

    @child
    def embed(self) -> Dense:
        return Dense(18_432, WIDTH)

    @child
    def body(self) -> Sequential:
        return Sequential([Dense(WIDTH, WIDTH) for _ in range(15)])

    @child
    def tied(self) -> Dense:
        return self.embed

    @shaped("batch 18432")
    def forward(self, x: Tensor) -> Tensor:
        return self.body(self.embed(x)) + self.tied(x)


network = Network()


def write_published(folder: Path, arrays: dict[str, Any]) -> None:
    """As PyTorch has them: [n_out, n_in], with the tied matrix under both of its names."""
    arrays = {name: a.astype(ml_dtypes.bfloat16).T.copy() for name, a in arrays.items()}
    arrays["tied.weight"] = arrays["embed.weight"]
    shard_of = {
        name: f"model-0000{n % 3 + 1}-of-00003.safetensors" for n, name in enumerate(arrays)
    }
    folder.mkdir()
    for shard in {*shard_of.values()}:
        save_file(
            {name: a for name, a in arrays.items() if shard_of[name] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


def loading(backend: str, case: str, folder: Path) -> Callable[[], Any]:
    def make() -> Any:
        return lower(network, backend)

    if case == "into":
        model = make()
        str(model(np.ones((1, 18_432))))  # waits for the framework to finish making the arrays
        return lambda: load(model, folder / "saved")
    if case == "drawn":
        return lambda: load(make(), folder / "saved")
    if case == "saved":
        return lambda: load(make, folder / "saved")
    if case == "built":
        sys.path.append(str(folder))
        built = importlib.import_module(f"loading_{backend}").Network
        return lambda: load(built, folder / "saved")
    transform = np.transpose if case == "published" else lambda array: array.T
    return lambda: load(make, folder / "published", rename=lambda name: (name, transform))


def measure(backend: str, case: str, folder: str) -> None:
    str(lower(Dense(2, 2), backend)(np.ones((1, 2), np.float32)))  # starts the framework
    loaded = loading(backend, case, Path(folder))

    def run() -> None:
        start, model = time.perf_counter(), loaded()
        if backend == "jax":
            model.body.layers[-1].bias.block_until_ready()
        print(time.perf_counter() - start)

    print(memory.growth(run))


def main(backends: list[str]) -> None:
    table = Table("backend", "load", "growth", "of the model", "time", box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as folder:
        model = lower(network, "torch")
        save(model, Path(folder, "saved"), max_shard_size=160e6)
        write_published(Path(folder, "published"), arrays := state(model))
        size = sum(array.nbytes for array in arrays.values())
        del model, arrays
        cli.main(["build", __file__, "-o", folder])
        for backend in backends:
            for case in ["saved", "published"] if backend in WRAPPERS else CASES:
                command = [sys.executable, "-m", "benchmarks.loading", "--", backend, case, folder]
                done = subprocess.run(command, check=True, capture_output=True, text=True)
                seconds, growth = map(float, done.stdout.split())
                cells = f"{growth / 1e6:.0f} MB", f"{growth / size:.2f}", f"{seconds:.2f} s"
                table.add_row(backend, CASES[case], *cells)
    Console(width=100).print(f"A float32 model of {size / 1e6:.0f} MB", table)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:
        measure(*sys.argv[2:])
    else:
        main(sys.argv[1:] or [*FRAMEWORKS, *WRAPPERS])
