"""Runs every kernel through every framework on a GPU, then conformance and the benchmarks.

It writes reports/gpu.md, and exits 1 if a step fails or outlasts its share of ten minutes.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.kernels.cases import BACKENDS
from isolayer.backends import lower
from isolayer.backends.registry import find_backend
from isolayer.cli.doctor import USES
from isolayer.spec.tracer import trace

# All three frameworks share the card.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_ENVIRONMENT = {**os.environ, **_SHARING, "TF_CPP_MIN_LOG_LEVEL": "3", "COLUMNS": "160"}


def launch_each_kernel(backend: str, is_rehearsal: bool) -> None:
    """With "require", first use compares both passes with the plain form, and raises if it must."""
    gpus = find_backend(backend).driver.prepare()
    if not (gpus or is_rehearsal):
        sys.exit(f"{backend} sees no GPU. Install its CUDA build.")
    print(f"On {', '.join(gpus) or 'the CPU'}")
    for name, spec in USES.items():
        parameters = trace(spec).methods[spec]["forward"].parameters
        shapes = ([3 if n == "..." else n for n in p.pattern.entries] for p in parameters)
        inputs = [np.random.default_rng(0).normal(size=shape) for shape in shapes]
        for dtype in ("float32", "float16", "bfloat16"):
            model = lower(spec, backend, dtype=dtype, kernels="require")
            (model.to("cuda") if gpus and backend == "torch" else model)(*inputs)
            print(f"{name} in {dtype}: ok")


def _step(title: str, arguments: list[str], seconds: int) -> tuple[bool, str]:
    started, command = time.perf_counter(), [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, env=_ENVIRONMENT, timeout=seconds)
        has_passed, output = not done.returncode, done.stdout + done.stderr * bool(done.returncode)
    except subprocess.TimeoutExpired as error:
        has_passed, output = False, (error.stdout or b"") + b"\nIt ran out of time."
    verdict = f"{'passed' if has_passed else 'FAILED'} in {time.perf_counter() - started:.0f} s"
    print(f"{title}: {verdict}")
    return has_passed, f"## {title}: {verdict}\n\n```text\n{output.decode().strip()}\n```\n"


def _card() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True) if shutil.which(query[0]) else None
    return done.stdout.partition("\n")[0] if done and not done.returncode else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="take the same steps with no GPU")
    parser.add_argument("--launch", choices=BACKENDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        launch_each_kernel(options.launch, options.rehearse)
        return
    if not (card := _card()) and not options.rehearse:
        sys.exit("nvidia-smi finds no GPU. To try the steps on the CPU, add --rehearse.")

    def launch(backend: str) -> tuple[bool, str]:
        arguments = ["benchmarks.gpu", "--launch", backend, *["--rehearse"] * options.rehearse]
        return _step(f"Kernels through {backend}", arguments, 200)

    with ThreadPoolExecutor() as pool:
        steps = list(pool.map(launch, filter(importlib.util.find_spec, BACKENDS)))
    check = ["isolayer.cli", "check", "examples/models.py", "--kernels", "require"]
    steps.append(_step("Conformance", check, 180))
    steps.append(_step("Benchmarks", ["benchmarks.kernels", "--quick", "--rounds", "3"], 210))
    report = Path("reports/gpu.md")
    report.parent.mkdir(exist_ok=True)
    report.write_text("\n".join([f"# {card or 'A rehearsal: no GPU'}\n", *(s for _, s in steps)]))
    print(f"Wrote {report}")
    sys.exit(not all(has_passed for has_passed, _ in steps))


if __name__ == "__main__":
    main()
