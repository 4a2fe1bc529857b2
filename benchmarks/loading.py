"""How far a process's resident memory rises during `load`. It needs Linux, for /proc.

Each case runs in a fresh process, which makes the model, resets the kernel's record of its peak,
and loads a checkpoint. Pages of a mapped file would count.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from safetensors.numpy import save_file

from isolayer.backends import load, lower, save, state
from isolayer.cli.bench import memory
from isolayer.layers import Dense, Sequential

BACKENDS = ["torch", "jax", "tensorflow"]
CASES = ["as saved", "transposed"]
# One matrix of 151 MB, and 151 MB in smaller ones.
SPEC = Sequential([Dense(18_432, 2048), *(Dense(2048, 2048) for _ in range(9))])


def measure(backend: str, case: str, file: str) -> None:
    rename = (lambda name: (name, np.transpose)) if case == "transposed" else None
    model = lower(SPEC, backend, seed=1)
    str(model(np.ones((1, 18_432))))  # waits for the framework to finish making the arrays

    def run() -> None:
        start, loaded = time.perf_counter(), load(model, file, rename=rename)
        if backend == "jax":
            loaded.layers[-1].bias.block_until_ready()
        print(time.perf_counter() - start)

    print(memory.growth(run))


def main() -> None:
    table = Table("backend", "weights", "growth", "of the model", "time", box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as folder:
        files = {case: Path(folder, f"{case}.safetensors") for case in CASES}
        model = lower(SPEC, "torch")
        save(model, files["as saved"])
        save_file({path: a.T.copy() for path, a in state(model).items()}, files["transposed"])
        size = files["as saved"].stat().st_size
        for case, file in files.items():
            for backend in BACKENDS:
                command = [sys.executable, "-m", "benchmarks.loading", backend, case, str(file)]
                done = subprocess.run(command, check=True, capture_output=True, text=True)
                seconds, growth = map(float, done.stdout.split())
                cells = f"{growth / 1e6:.0f} MB", f"{growth / size:.2f}", f"{seconds:.2f} s"
                table.add_row(backend, case, *cells)
    Console().print(f"A float32 model of {size / 1e6:.0f} MB", table)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        main()
