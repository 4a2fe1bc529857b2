"""What a backend should give for a case, and how near it must come."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.cases import Case
from isolayer.conformance.tape import AMPLIFICATION, Noise, Tape, epsilon, to_float32
from isolayer.spec import Layer, SpecError, dtypes
from isolayer.spec.structure import array_fields
from isolayer.spec.tracer import NOT_REPEATABLE

_NOISE_PAIRS = 3
_MARGIN = 4  # on the largest change that the noise made
_ENTRY_MARGIN = 256  # on one entry's change, which a few runs estimate only roughly


@dataclass(frozen=True)
class Target:
    values: NDArray[Any]
    dtype: str
    tolerance: NDArray[Any]  # for each entry
    zeros: NDArray[Any]  # entries that are 0 by structure: no noise moves them

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.isfinite(self.tolerance).all())


@dataclass(frozen=True)
class Expectation:
    case: Case
    upstream: Sequence[NDArray[Any] | None]
    outputs: Sequence[Target]
    buffers: Mapping[str, Target]  # after the call
    input_gradients: Mapping[str, Target]
    field_gradients: Mapping[str, Target]
    # False when rounding may flip a choice or leave float32's range, so that no answer is wrong.
    is_decided: bool

    @property
    def has_gradients(self) -> bool:
        """Gradients are not defined where the reference meets a NaN or an infinity."""
        targets = [*self.outputs, *self.input_gradients.values(), *self.field_gradients.values()]
        return self.is_decided and all(target.is_finite for target in targets)


def expect(spec: Layer, case: Case) -> Expectation:
    noises = [Noise([case.seed, pair], sign) for pair in range(_NOISE_PAIRS) for sign in (1, -1)]
    tapes = [Tape(spec, case, noise) for noise in (None, to_float32)]
    tapes += [Tape(spec, case, noise) for noise in noises]
    again = zip(tapes[0].outputs, Tape(spec, case, None).outputs, strict=True)
    if not all(np.array_equal(a.value, b.value, equal_nan=True) for a, b in again):
        raise SpecError(f"{type(spec).__name__}, in {case.method}: {NOT_REPEATABLE}")
    exact, rng = tapes[0], np.random.default_rng(case.seed)
    upstream = [
        np.asarray(rng.normal(size=y.shape), _model_dtype(y.dtype))
        if dtypes.is_float(y.dtype)
        else None
        for y in exact.outputs
    ]
    runs = [(tape, tape.gradients(upstream)) for tape in tapes]
    fields = array_fields(spec)

    outputs = [
        _target([tape.outputs[index].value for tape in tapes], output.dtype)
        for index, output in enumerate(exact.outputs)
    ]
    buffers = {
        path: _target([tape.arrays[path] for tape in tapes], field.dtype)
        for path, field in fields.items()
        if field.role == "buffer"
    }
    input_gradients = {
        name: _target(
            [found.get(tape.inputs[name].key, np.zeros(x.shape)) for tape, found in runs], x.dtype
        )
        for name, x in exact.inputs.items()
        if dtypes.is_float(x.dtype)
    }
    field_gradients = {
        path: _target([_field_gradient(path, field.shape, *run) for run in runs], field.dtype)
        for path, field in fields.items()
        if field.role == "trainable"
    }
    is_stable = all(np.isfinite(target.tolerance).all() for target in [*outputs, *buffers.values()])
    agrees = all(all(map(np.array_equal, exact.choices, tape.choices)) for tape in tapes)
    return Expectation(
        case, upstream, outputs, buffers, input_gradients, field_gradients, is_stable and agrees
    )


def _model_dtype(dtype: str) -> np.dtype[Any]:
    return dtypes.as_numpy_dtype("float32" if dtype in (dtypes.FLOAT, dtypes.WIDE) else dtype)


def _field_gradient(path: str, shape: tuple[int, ...], tape: Tape, found: Mapping[Any, Any]) -> Any:
    return sum(
        (found.get(read.key, 0) for name, read in tape.reads if name == path), np.zeros(shape)
    )


def _target(runs: Sequence[Any], dtype: str) -> Target:
    """From the exact run, followed by the noisy ones."""
    exact, stacked = np.asarray(runs[0]), np.stack(runs)
    if not dtypes.is_float(dtype):
        return Target(exact, dtype, np.zeros(exact.shape), np.zeros(exact.shape, bool))
    exact, stacked = exact.astype(np.float64), stacked.astype(np.float64)
    with np.errstate(invalid="ignore"):
        is_same = (stacked == exact) | (np.isnan(stacked) & np.isnan(exact))
        spread = np.where(is_same, 0, np.abs(stacked - exact)).max(0)
    sizes, rounding = np.where(np.isfinite(exact), np.abs(exact), 0), AMPLIFICATION * epsilon(dtype)
    largest = sizes.max(initial=0)
    whole = _MARGIN * spread.max(initial=0) + rounding * largest
    # One huge entry, such as a masked logit, must not excuse all the others.
    own = _ENTRY_MARGIN * (spread + rounding * np.maximum(sizes, min(largest, 1)))
    return Target(exact, dtype, np.asarray(np.minimum(whole, own)), (stacked == 0).all(0))
