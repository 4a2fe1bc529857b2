"""What a backend should give for a case, and how near it must come."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance import doubts
from isolayer.conformance.cases import Case
from isolayer.conformance.differences import Slope, slope_along
from isolayer.conformance.noise import USUAL, Look, Rounding, noises
from isolayer.conformance.replaying import Replay
from isolayer.conformance.subject import Subject, stored_as
from isolayer.conformance.tape import Source, Tape
from isolayer.spec import SpecError, dtypes
from isolayer.spec.retraces import NOT_REPEATABLE

UNDECIDED, UNDEFINED = "undecided", "undefined"
_MARGIN = 4  # on the largest change that the noise made
_ENTRY_MARGIN = 256  # on one entry's change, which a few runs estimate only roughly
_STEADY = 16  # times the noise, of an array's largest entry


@dataclass(frozen=True)
class Target:
    values: NDArray[Any]
    dtype: np.dtype[Any]
    tolerance: NDArray[Any]  # for each entry
    zeros: NDArray[Any]  # entries that are 0 by structure: no noise moves them
    is_steady: bool  # no noise moves any entry by more than rounding would

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.isfinite(self.tolerance).all())


@dataclass(frozen=True)
class Expectation:
    case: Case
    precision: str
    upstream: Sequence[NDArray[Any] | None]
    outputs: Sequence[Target]
    buffers: Mapping[str, Target]  # after the call
    gradients: Mapping[Source, Target]
    slopes: Mapping[Source, Slope | None]
    draws: bool
    # UNDECIDED where rounding may flip a choice or leave the dtype's range, so that no answer is
    # wrong. Gradients are UNDEFINED where the reference meets a NaN or an infinity.
    value_doubt: str | None
    gradient_doubt: str | None


def gradient_sources(subject: Subject, case: Case) -> dict[Source, tuple[Any, str]]:
    """The shape and dtype of each array that has a gradient."""
    trainables = {p: f for p, f in subject.fields.items() if f.role == "trainable"}
    return {
        Source(path, True): (field.shape, field.dtype) for path, field in trainables.items()
    } | {
        Source(name, False): (x.shape, dtypes.FLOAT)
        for name, x in case.arguments.items()
        if isinstance(x, np.ndarray) and dtypes.kind_of(x.dtype) == dtypes.FLOAT
    }


def expect(
    subject: Subject,
    case: Case,
    precision: str = "float32",
    probed: Collection[Source] = (),
    look: Look = USUAL,
) -> Expectation:
    """`probed` get a finite difference."""
    tape = Tape(subject, case)
    if not look.trusts_libraries:  # a backend is about to be blamed
        again = zip(tape.outputs, Tape(subject, case).outputs, strict=True)
        if not all(np.array_equal(a.value, b.value, equal_nan=True) for a, b in again):
            raise SpecError(f"{type(subject.spec).__name__}, in {case.method}: {NOT_REPEATABLE}")
    return _expected(subject, case, tape, Rounding(precision, look), probed)


def _expected(
    subject: Subject, case: Case, tape: Tape, rounding: Rounding, probed: Collection[Source]
) -> Expectation:
    precision, look = rounding.precision, rounding.look
    runs = [Replay(tape, noise) for noise in (None, *noises(precision, case.seed, look))]
    upstream = _upstream(tape, case, precision)
    backwards = [run.backward(upstream) for run in runs]
    outputs = [target_of([run.value(y) for run in runs], y.dtype, rounding) for y in tape.outputs]
    buffers = {
        path: target_of(
            [run.value(tape.stored[path]) for run in runs]
            if path in tape.stored
            else [tape.arrays[path]],
            field.dtype,
            rounding,
        )
        for path, field in subject.fields.items()
        if field.role == "buffer"
    }
    gradients = {
        source: target_of(
            [b.gradients.get(source, np.zeros(shape)) for b in backwards], dtype, rounding
        )
        for source, (shape, dtype) in gradient_sources(subject, case).items()
    }
    with np.errstate(all="ignore"):
        bends, jumps = doubts.flips(runs, backwards[0].totals)
    # A flip that shows in no result, such as one among saturated entries, leaves nothing open.
    jumps = jumps and not all(target.is_steady for target in [*outputs, *buffers.values()])
    bends = bends and not all(target.is_steady for target in gradients.values())
    if (bends or jumps) and look.trusts_libraries and not look.holds_ties:
        # A backend is held to an exact tie. Only if it breaks one does a closer look excuse that.
        held = Rounding(precision, look._replace(holds_ties=True))
        return _expected(subject, case, tape, held, probed)
    if not look.trusts_libraries:
        bends |= tape.fuses_infinity
        jumps |= tape.fuses_nan or doubts.normalizes_noise(runs)
    is_stable = all(np.isfinite(target.tolerance).all() for target in [*outputs, *buffers.values()])
    value_doubt = UNDECIDED if jumps or not is_stable else None
    gradient_doubt = value_doubt or (UNDECIDED if bends else None)
    is_plain = all(np.isfinite(y.values).all() for y in outputs) or doubts.only_chooses_infinities(
        tape
    )
    if not (is_plain and all(np.isfinite(g.values).all() for g in gradients.values())):
        gradient_doubt = UNDEFINED
    elif doubts.is_huge(backwards[0]) or not all(target.is_finite for target in gradients.values()):
        gradient_doubt = UNDECIDED
    slopes = {
        source: None
        if gradient_doubt
        else slope_along(runs[0], backwards[0], upstream, source, case.seed)
        for source in probed
        if source in gradients
    }
    draws = any(step.op.draws for step in tape.steps)
    return Expectation(
        case,
        precision,
        upstream,
        outputs,
        buffers,
        gradients,
        slopes,
        draws,
        value_doubt,
        gradient_doubt,
    )


def _upstream(tape: Tape, case: Case, precision: str) -> list[NDArray[Any] | None]:
    rng, drawn = np.random.default_rng(case.seed), []
    for y in tape.outputs:
        g = np.asarray(rng.normal(size=y.value.shape))
        if case.layout == "broadcast" and g.ndim:  # as the gradient of a sum is
            g = np.repeat(g[:1], len(g), 0)
        drawn.append(g.astype(stored_as(y.dtype, precision)) if y.is_float else None)
    return drawn


def target_of(runs: Sequence[Any], dtype: str, rounding: Rounding) -> Target:
    """From the exact run, followed by the noisy ones."""
    exact, stored = np.asarray(runs[0]), stored_as(dtype, rounding.precision)
    if not dtypes.is_float(dtype):
        is_steady = all(np.array_equal(run, exact) for run in runs)
        return Target(exact, stored, np.zeros(exact.shape), np.zeros(exact.shape, bool), is_steady)
    exact, spread = exact.astype(np.float64), np.zeros(exact.shape)
    for run in runs[1:]:
        with np.errstate(invalid="ignore"):
            is_same = (run == exact) | (np.isnan(run) & np.isnan(exact))
            spread = np.maximum(spread, np.where(is_same, 0, np.abs(run - exact)))
    sizes, error = np.where(np.isfinite(exact), np.abs(exact), 0), rounding.error(dtype)
    largest = sizes.max(initial=0)
    whole = _MARGIN * spread.max(initial=0) + error * largest
    # One huge entry, such as a masked logit, must not excuse all the others.
    own = _ENTRY_MARGIN * (spread + error * np.maximum(sizes, min(largest, 1)))
    zeros = np.asarray((exact == 0) & (spread == 0))
    tolerance = np.asarray(np.minimum(whole, own) + rounding.least(dtype))
    is_steady = bool(np.all(spread <= _STEADY * error * np.maximum(sizes, min(largest, 1))))
    return Target(exact, stored, tolerance, zeros, is_steady)


def centred_on(target: Target, values: NDArray[Any] | None) -> Target:
    """For comparing two results with each other, as closely as either with the reference."""
    if values is None or values.shape != target.values.shape:
        return target
    zeros = target.zeros & (values == 0)
    return dataclasses.replace(target, values=values, dtype=values.dtype, zeros=zeros)
