"""One backend's checks, in a process of their own: a second device must precede the framework."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from isolayer.backends.lowering import model_maker
from isolayer.backends.registry import find_backend
from isolayer.conformance.judging import Judge
from isolayer.conformance.oracle import Expectation
from isolayer.conformance.report import CHECKS, Tally
from isolayer.conformance.shipping import dumps
from isolayer.spec import Layer, SpecError

Tallies: TypeAlias = dict[str, Tally]


@dataclass(frozen=True)
class Job:
    spec: Layer
    expectations: Sequence[Expectation]
    seed: int
    kernels: str
    # (spec, backend) -> a function that takes the keywords of `lower`.
    maker: Callable[[Layer, str], Callable[..., Any]] = model_maker


def run_in_new_process(backend: str, jobs: Sequence[Job]) -> list[Tallies]:
    with tempfile.TemporaryDirectory(prefix="isolayer-") as folder:
        request, reply = Path(folder, "jobs"), Path(folder, "tallies")
        request.write_bytes(dumps(jobs, [job.spec for job in jobs]))
        search_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__, backend, request, reply],
            env={
                # Several backends share one GPU.
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
                "TF_FORCE_GPU_ALLOW_GROWTH": "true",
                **os.environ,
                "PYTHONPATH": search_path,
            },
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if reply.exists():
            return pickle.loads(reply.read_bytes())
    ending = process.stderr.decode(errors="replace").strip().splitlines()[-5:]
    reason = "\n".join([f"its process ended with code {process.returncode}", *ending])
    return [_not_run(reason) for _ in jobs]


def _not_run(reason: str) -> Tallies:
    return {check: Tally(obstacle=reason) for check in CHECKS}


def _run(backend: str, job: Job) -> Tallies:
    try:
        make = job.maker(job.spec, backend)

        def new_model(kernels: str | None) -> Any:
            return make(seed=job.seed, kernels=kernels or job.kernels, random="portable")

        judge = Judge(job.spec, find_backend(backend), new_model)
        judge.run(job.expectations)
    except SpecError as error:
        return _not_run(str(error))
    return judge.tallies


def _main(backend: str, request: str, reply: str) -> None:
    find_backend(backend).driver.prepare()
    jobs = pickle.loads(Path(request).read_bytes())
    Path(reply).write_bytes(pickle.dumps([_run(backend, job) for job in jobs]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
