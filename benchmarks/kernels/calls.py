"""The contenders' calls, in each mode that their framework is used in."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from isolayer.backends import lower
from isolayer.backends.live.timed_call import MethodCall, TimedCall, Work
from isolayer.backends.registry import find_backend
from isolayer.spec import Layer


class EagerWork(Work):
    """Work that torch.compile cannot take."""


def own_work(
    spec: Layer, inputs: Sequence[np.ndarray], backward: bool, backend: str, kernels: str = "auto"
) -> Work:
    model = lower(spec, backend, kernels=kernels)
    arrays = dict(zip(inspect.signature(model.forward).parameters, inputs, strict=False))
    call = MethodCall("forward", arrays, {}, training=False)
    return find_backend(backend).timed_call.work_of(model, call, backward)


def calls_of(backend: str, work: Work, is_quick: bool = False) -> dict[str, TimedCall]:
    """By mode. `is_quick` leaves torch.compile out."""
    make = find_backend(backend).timed_call
    calls = {} if backend == "jax" else {"eager": make(work, compiled=False)}
    if make.is_usually_compiled or not (is_quick or isinstance(work, EagerWork)):
        calls["compiled"] = make(work, compiled=True)
    return calls


def copies(arrays: Sequence[np.ndarray], backend: str | None) -> Callable[[], Any]:
    """On that backend's device, or with NumPy."""
    if backend is None:
        return lambda: [x.copy() for x in arrays]
    # XLA would leave out a plain copy, and this moves the same bytes.
    negated = Work(lambda *given: tuple(-x for x in given), arrays, backward=False)
    return next(iter(calls_of(backend, negated, is_quick=True).values()))
