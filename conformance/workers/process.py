"""`Worker`: the process in which one backend's models run.

A process, because a second device must be set up before the framework starts, and because a crash
or a hang must not take the other results with it.
"""

import contextlib
import faulthandler
import gc
import itertools
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Self

from isolayer.backends.registry import find_backend
from isolayer.conformance.checks.experiments import (
    Experiment,
    FrameworkInfo,
    Observation,
    UnavailableError,
)
from isolayer.conformance.oracle import memory
from isolayer.conformance.workers.drivers import find_driver
from isolayer.conformance.workers.executor import Executor, Job, describe_error
from isolayer.spec import SpecError

_MOST_CRASHES = 3  # in one job; each costs the start of a framework
_MOST_MAPPINGS, _EXPERIMENTS_PER_POLL = 40_000, 16  # Linux allows 65,530 by default
_LAST_LINES = 5
_OBJECTS_PER_COLLECTION = 100_000


class _DiedError(Exception):
    pass


class Worker:
    """A thread-safe handle to a process, which restarts after a crash and before it wears out."""

    def __init__(self, backend: str) -> None:
        self._backend, self._lock = backend, threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] | None = None
        self._job, self._is_open, self._crashes, self._is_closed = b"", False, 0, False
        self._experiments = itertools.count(1)
        self._start()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._backend],
            env={
                # Several backends share one GPU.
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
                "TF_FORCE_GPU_ALLOW_GROWTH": "true",
                # Several backends share the cores too, and idle threads would spin.
                "OMP_WAIT_POLICY": "passive",
                **os.environ,
                "KERAS_BACKEND": "tensorflow",  # which the drivers of Keras layers are written for
                "PYTHONPATH": os.pathsep.join(search_path()),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
        )

    def assign(self, job: bytes) -> None:
        """`job` is a pickled `Job`, which the next call sends."""
        self._job, self._is_open, self._crashes = job, False, 0

    def open(self) -> FrameworkInfo:
        """Sends the job, unless the process has it already."""
        with self._lock:
            if self._crashes >= _MOST_CRASHES or self._is_closed:
                raise UnavailableError(f"its process has crashed or hung {self._crashes} times")
            if not self._is_open:
                if self._process is None:
                    self._start()
                try:
                    reply = self._ask((search_path(), self._job))
                except _DiedError as error:
                    self._crashes += 1
                    raise UnavailableError(str(error)) from None
                if isinstance(reply, str):
                    raise UnavailableError(reply)
                self._framework: FrameworkInfo = reply
                self._is_open = True
            return self._framework

    def observe(self, experiment: Experiment) -> Observation:
        with self._lock:
            if not next(self._experiments) % _EXPERIMENTS_PER_POLL and self._is_worn():
                self._stop()
            self.open()
            try:
                return self._ask(experiment)
            except _DiedError as error:
                self._crashes += 1
                return Observation(error=str(error), has_crashed=True)

    def _is_worn(self) -> bool:
        """XLA maps memory for each kernel that it compiles, and crashes at the system's limit."""
        try:
            mappings = Path(f"/proc/{self._process and self._process.pid}/maps").read_bytes()
        except OSError:  # only Linux has both the file and the limit
            return False
        return mappings.count(b"\n") > _MOST_MAPPINGS

    def _ask(self, request: object) -> Any:
        process, log = self._process, self._log
        assert process and process.stdin and process.stdout and log
        start = os.fstat(log.fileno()).st_size  # what it printed before has no bearing on a crash
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            code = process.wait()
        log.seek(start if self._is_open else 0)
        printed = log.read().decode(errors="replace")
        self._release()
        raise _DiedError(crash_message(code, printed))

    def _release(self) -> None:
        if self._process and self._log:
            with contextlib.suppress(OSError), self._log, self._process:
                pass  # leaving closes the pipes, and waits
        self._process, self._is_open = None, False

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _stop(self) -> None:
        if process := self._process:
            process.kill()  # which frees any thread that waits for it
        with self._lock:
            self._release()


class Workers(dict[str, Worker]):
    """Starts each backend's process when it is first asked for, and keeps it for more jobs."""

    def __missing__(self, backend: str) -> Worker:
        return self.setdefault(backend, Worker(backend))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        while self:
            self.popitem()[1].close()


def crash_message(code: int, printed: str) -> str:
    if hang := re.search(r"^Timeout \((.+)\)!$", printed, re.MULTILINE):
        # The main thread comes last, with its innermost frame first.
        frames = printed.rpartition("(most recent call first):")[2].strip("\n").splitlines()
        own = itertools.takewhile(lambda frame: __file__ not in frame, frames)
        cause = f"it was stopped after {hang[1]}; timeout= or --timeout gives it longer. It was in:"
        return "\n".join([cause, *itertools.islice(own, _LAST_LINES)])
    cause = f"was killed: {signal.strsignal(-code)}" if code < 0 else f"ended with code {code}"
    return "\n".join([f"its process {cause}", *printed.strip().splitlines()[-_LAST_LINES:]])


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Ends the process, even from a loop in C that holds the interpreter's lock."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def search_path() -> list[str]:
    return [str(Path(entry).absolute()) for entry in sys.path]


def _serve(backend: str) -> None:
    # Whatever a model prints goes to the log, and not among the replies.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    driver = find_driver(backend)
    version = str(sys.modules[find_backend(backend).package].__version__)
    compilers = driver.compilers, driver.deep_compilers
    framework = FrameworkInfo(version, driver.prepare(), driver.baseline, *compilers)
    # Tracing makes millions of objects, and each full collection would walk the framework's too.
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    reply: object
    while requests.peek(1):
        request = pickle.load(requests)
        if isinstance(request, tuple):
            sys.path[:], shipped = request
            try:
                job: Job = pickle.loads(shipped)
                with _time_limit(job.timeout):
                    executor = Executor(backend, job)
                reply = framework._replace(domains=executor.domains)
            except Exception as error:
                reply = f"making the model raised {describe_error(error)}"
                if isinstance(error, SpecError):
                    reply = str(error)
        else:
            with _time_limit(job.timeout):
                reply = executor.observe(request)
        pickle.dump(reply, replies)
        replies.flush()
        if isinstance(reply, Observation) and executor.is_bulky:
            request = reply = None
            memory.release()


if __name__ == "__main__":
    _serve(sys.argv[1])
