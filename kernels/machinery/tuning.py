"""Chooses among the configurations of `triton.autotune`, and remembers each choice on disk."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

from isolayer.kernels.machinery.bound import LaunchError
from isolayer.kernels.machinery.examples import drawn
from isolayer.kernels.machinery.schedule import Schedule
from isolayer.spec.ir.values import Array

# From a schedule and its inputs to a function that runs it on the card, and waits for the end.
Preparer: TypeAlias = Callable[[Schedule, list[Array]], Callable[[], object]]

_FILE = "isolayer-tuning-1.txt"
_ROUNDS = 10
_CHOSEN: dict[str, int] = {}


def tuned(schedule: Schedule, card: str, prepare: Preparer | None) -> Schedule:
    """With one configuration for each launch. With no `prepare` it times and remembers nothing."""
    for launch in (at for at, each in enumerate(schedule.choices) if len(each) > 1):
        key = _key(schedule, launch, card)
        if key not in _CHOSEN:
            _recall(key, len(schedule.choices[launch]))
        if key not in _CHOSEN and prepare:
            # A new thread is outside whatever traces or transforms the caller's code.
            with ThreadPoolExecutor(1) as pool:
                _CHOSEN[key] = pool.submit(_fastest, schedule, launch, prepare).result()
            with contextlib.suppress(OSError):
                _cache(key).put(str(_CHOSEN[key]), _FILE, binary=False)
        schedule = schedule.choosing(launch, _CHOSEN.get(key, 0))
    return schedule


def _key(schedule: Schedule, launch: int, card: str) -> str:
    """As in Triton, only the arguments that the autotuner's `key` names count as the shape."""
    import triton

    first, *_ = steps = schedule.choices[launch]
    differing = [k for k in first.constants if len({repr(s.constants[k]) for s in steps}) > 1]
    configurations = [([s.constants[name] for name in differing], s.settings) for s in steps]
    dtypes = [schedule.buffers[at].dtype for at in first.pointers.values()]
    parts = triton.__version__, card, first.function.cache_key, first.tuning_key, dtypes
    return hashlib.sha256(repr((parts, configurations)).encode()).hexdigest()


def _cache(key: str) -> Any:
    from triton.runtime.cache import get_cache_manager

    return get_cache_manager(key)


def _recall(key: str, count: int) -> None:
    """A file that is missing or damaged leaves the choice open."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        choice = int(Path(_cache(key).get_file(_FILE)).read_text("ascii"))
        if 0 <= choice < count:
            _CHOSEN[key] = choice


def _fastest(schedule: Schedule, launch: int, prepare: Preparer) -> int:
    inputs = drawn(schedule.buffers[: schedule.inputs])
    seconds, errors = [], []
    for choice in range(len(schedule.choices[launch])):
        try:
            run = prepare(schedule.choosing(launch, choice), inputs)
            run()  # which compiles it
        except Exception as error:  # it may need more of the card than there is
            errors.append(error)
            seconds.append(math.inf)
        else:
            seconds.append(min(_seconds(run) for _ in range(_ROUNDS)))
    if len(errors) == len(seconds):
        raise LaunchError(f"none of its configurations runs: {errors[0]}") from errors[0]
    return seconds.index(min(seconds))


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
