"""Runs a script in a process that can import only one framework and what that needs."""

import subprocess
import sys

from installed import needs

_OURS = ("isolayer", "safetensors", "numba", "triton", "rich")


def run_without_isolayer(script, backend, folder):
    needs(backend)
    absent = {*_OURS, "torch", "jax", "tensorflow"} - {backend}
    absent |= {"ml_dtypes"} if backend == "torch" else set()
    absent -= {"rich"} if backend == "tensorflow" else set()  # Keras needs it
    preamble = f"import sys; sys.modules.update(dict.fromkeys({sorted(absent)}))\n"
    command = [sys.executable, "-c", preamble + script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
