"""The process in which one backend's rows are timed.

A process, so that no other framework shares its memory, and so that a crash costs one row. It runs
the user's file itself, since a spec may hold what cannot be pickled.
"""

import contextlib
import gc
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence

from isolayer.backends import lower
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime.dispatch import KernelWarning, has_part, missing_package
from isolayer.cli.bench import memory
from isolayer.cli.bench.rows import PLAIN, Framework, Measurement, Row, Settings
from isolayer.cli.bench.timing import milliseconds_for
from isolayer.cli.spec_files import load_specs
from isolayer.conformance.workers.drivers import find_driver
from isolayer.conformance.workers.executor import describe_error
from isolayer.conformance.workers.process import crash_message, search_path
from isolayer.kernels.machinery.forms import definition_for
from isolayer.spec import Layer
from isolayer.spec.tracing.kernel_forms import kernel_forms
from isolayer.spec.tracing.tracer import trace

_WANTS_SUCCESSOR = 75  # an exit code


def timed(rows: Sequence[Row], settings: Settings) -> Iterator[Framework | Row]:
    """Gives back every row of one backend, from as many processes as that takes."""
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | memory.ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(search_path())}
    while rows:
        with tempfile.TemporaryFile() as job, tempfile.TemporaryFile() as log:
            pickle.dump((rows, settings), job)
            job.seek(0)
            process = subprocess.Popen(
                command, stdin=job, stdout=subprocess.PIPE, stderr=log, env=environment
            )
            reply = None
            with process, contextlib.ExitStack() as stack:
                stack.callback(process.kill)  # or an interrupt would wait for every row
                with contextlib.suppress(EOFError, pickle.UnpicklingError):
                    while process.stdout:
                        reply = pickle.load(process.stdout)
                        rows = rows[1:] if isinstance(reply, Row) else rows
                        yield reply
                code = process.wait()
            log.seek(0)
            error = crash_message(code, log.read().decode(errors="replace"))
        if not (code == _WANTS_SUCCESSOR and isinstance(reply, Row)):
            lost = 1 if reply else len(rows)  # a framework that cannot start is not tried again
            yield from (row._replace(error=error) for row in rows[:lost])
            rows = rows[lost:]


def measured(row: Row, spec: Layer, settings: Settings) -> Row:
    workload, make = row.workload, find_backend(row.backend).timed_call
    compiled = make.is_usually_compiled if row.execution == "usual" else row.execution != "eager"
    row = row._replace(execution=make.compiler if compiled else "eager")
    try:
        call, runs = workload.call(settings.dtype, training=row.backward), {}
        with find_driver(row.backend).allowing(settings.dtype):
            for mode in dict.fromkeys([PLAIN, settings.kernels if workload.kernels else PLAIN]):
                model = lower(
                    spec, row.backend, dtype=settings.dtype, compute=settings.compute, kernels=mode
                )
                runs[mode] = make(make.work_of(model, call, row.backward), compiled)
            times, found = milliseconds_for(runs, settings.seconds), {}
            for mode, run in runs.items():
                peak = run.peak_on_gpu() if make.gpu() else memory.growth(run)
                found[mode] = Measurement(times[mode], peak)
    except Exception as error:
        return row._replace(error=describe_error(error))
    notes = _idle_kernels(spec, settings.kernels, "gpu" if make.gpu() else "cpu")
    return row._replace(measurements=found, notes=[*notes])


def _idle_kernels(spec: Layer, mode: str, device: str) -> Iterator[str]:
    """Where the plain form runs with no warning, and so on both sides."""
    forms = kernel_forms(trace(spec, twins_once=True)) if mode in ("auto", "require") else ()
    for kernel in dict.fromkeys(map(definition_for, forms)):
        if not has_part(kernel, "cpu" if device == "cpu" else "triton"):
            yield f"{kernel.name} has no {device.upper()} kernel, so its plain form ran."
        elif missing := missing_package(kernel, device):
            yield f"The plain form ran, since {missing}."


def _serve() -> int:
    rows, settings = pickle.load(sys.stdin.buffer)
    # Whatever a model prints goes to the log, and not among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(reply: Framework | Row) -> None:
        pickle.dump(reply, replies)
        replies.flush()

    backend = find_backend(rows[0].backend)
    device = backend.timed_call.gpu() or f"the CPU ({platform.machine()})"
    specs = load_specs(settings.file)
    gc.freeze()  # or each full collection would walk the framework's objects, inside a timing
    send(Framework(str(sys.modules[backend.package].__version__), device))
    for row in rows:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", KernelWarning)
            row = measured(row, specs[row.workload.spec], settings)
        own = [x for x in caught if x.category.__module__.startswith("isolayer")]
        notes = [*(f"{x.category.__name__}: {x.message}" for x in own), *row.notes]
        send(row._replace(notes=[*dict.fromkeys(notes)]))
        # A process warns of a kernel only once, and an error may leave a GPU unusable.
        has_warned = any(issubclass(x.category, KernelWarning) for x in own)
        if has_warned or (row.error and backend.timed_call.gpu()):
            return _WANTS_SUCCESSOR
    return 0


if __name__ == "__main__":
    sys.exit(_serve())
