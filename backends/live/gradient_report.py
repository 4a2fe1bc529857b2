"""`explain_gradients`: why a training loop's gradients are missing, zero or not finite."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from isolayer.backends.registry import find_native_backend
from isolayer.backends.runtime.models import Place, manifest_of, places, read, runtime_of
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import show

_CUT = (
    "the method that was called may not use it, or the spec cuts its path, of which `lower` warns"
)
_IDLE = (
    "a later weight that is 0, as in a new flow, or a dead or saturated activation, passes nothing "
    f"back; or {_CUT}"
)
_OVERFLOW = (
    "an input is not finite, a value overflows, or log, sqrt or a division meets 0. A `where` in "
    "your own loss does not hide that from the gradient: make its argument safe first"
)


class GradientProblem(NamedTuple):
    path: str
    kind: Literal["missing", "zero", "not finite"]
    cause: str  # the likely one

    def __str__(self) -> str:
        return f"{self.path}: its gradient is {self.kind}. Likely cause: {self.cause}."


def explain_gradients(model: object, grads: object = None) -> list[GradientProblem]:
    """Lists the trainables whose gradients are missing, all zero or not finite.

    `grads` is a dict by path; or a list in the order of `parameters()` or `trainable_variables`.
    On PyTorch it may be left out, to read each `.grad`.

    >>> from isolayer.backends import explain_gradients
    >>> model = lower(layers.Dense(3, 2), "torch")
    >>> model(np.zeros(3)).sum().backward()
    >>> [(problem.path, problem.kind) for problem in explain_gradients(model)]
    [('weight', 'zero')]
    """
    advisor = find_native_backend(manifest_of(model).backend).gradients
    trainables = {p: place for p, place in places(model).items() if place.slot.role == "trainable"}
    given = advisor.by_path(model, trainables, grads)
    if given is None or (given and not given.keys() & trainables.keys()):
        raise SpecError(f"explain_gradients cannot match these gradients. Give {advisor.WANTED}.")
    kinds = {path: _kind(path, place, given.get(path)) for path, place in trainables.items()}
    is_total = all(kind in ("missing", "zero") for kind in kinds.values())
    problems = []
    for path, kind in kinds.items():
        place = trainables[path]
        if kind == "not finite":
            is_sound = np.isfinite(read(place).astype(float)).all()
            cause = _OVERFLOW if is_sound else "an earlier step has made the weight itself so"
        elif kind == "zero" and _is_wholly_masked(place):
            cause = f"its mask {place.slot.mask!r} is false everywhere"
        elif kind:
            usual = _IDLE if kind == "zero" else _CUT
            cause = advisor.cause(place.array, kind, is_total, usual)
        else:
            continue
        problems.append(GradientProblem(path, kind, cause))
    return problems


def _kind(path: str, place: Place, gradient: Any) -> Any:
    if gradient is None:
        return "missing"
    try:
        to_numpy = runtime_of(place.module).to_numpy
        values = np.asarray(gradient if type(gradient) is np.ndarray else to_numpy(gradient), float)
    except (TypeError, ValueError, AttributeError, NotImplementedError):
        raise SpecError(
            f"the gradient of {path} is a {type(gradient).__name__} that holds no values. "
            "Call explain_gradients outside any compiled function, on gradients that it returned."
        ) from None
    if values.shape != tuple(place.array.shape):
        raise SpecError(
            f"the gradient of {path} has shape {show(values.shape)}, and the trainable "
            f"{show(place.array.shape)}. Check the order of the gradients."
        )
    if not np.isfinite(values).all():
        return "not finite"
    return "zero" if values.size and not values.any() else None


def _is_wholly_masked(place: Place) -> bool:
    to_numpy = runtime_of(place.module).to_numpy
    return bool(place.slot.mask) and not to_numpy(getattr(place.module, str(place.slot.mask))).any()


def in_order(
    trainables: Mapping[str, Place], arrays: Sequence[object], grads: object
) -> dict[str, Any] | None:
    """By path, from a dict or a list that follows the framework's own list of arrays."""
    if isinstance(grads, Mapping):
        return dict(grads)
    if not isinstance(grads, list | tuple) or len(grads) != len(arrays):
        return None
    by_identity = dict(zip(map(id, arrays), grads, strict=True))
    return {path: by_identity.get(id(place.array)) for path, place in trainables.items()}
