"""What a backend should give for a case, and how near it must come."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.cases.tape import Source, Tape
from isolayer.conformance.cases.traced_spec import Subject, stored_as
from isolayer.conformance.oracle import memory, undecided
from isolayer.conformance.oracle.finite_differences import Slope, slope_along
from isolayer.conformance.oracle.noise import USUAL, Look, Rounding, noises
from isolayer.conformance.oracle.replay import Replay
from isolayer.conformance.oracle.targets import Spread, Target
from isolayer.spec import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.tracing.retraces import NOT_REPEATABLE

UNDECIDED, UNDEFINED = "undecided", "undefined"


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
    if not case.loss_scale:
        return {}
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
    if (work := subject.cost(case).work) > 8 * BULKY:
        memory.release()
    tape, look = Tape(subject, case), look.for_work(work)
    if not (look.trusts_libraries or _is_repeatable(subject, case, tape)):
        raise SpecError(f"{type(subject.spec).__name__}, in {case.method}: {NOT_REPEATABLE}")
    upstream = _upstream(tape, case, precision)
    exact = _Exact(subject, case, tape, upstream, probed)
    found = _with_noise(exact, Rounding(precision, look))
    # In 16 bits a bulky case is full of near ties, so holding the exact ones would settle nothing.
    may_hold = look.trusts_libraries and (work <= BULKY or precision == "float32")
    if (found.bends or found.jumps) and may_hold and not look.holds_ties:
        # A backend is held to an exact tie. Only if it breaks one does a closer look excuse that.
        del found  # before the next takes as much memory
        found = _with_noise(exact, Rounding(precision, look._replace(holds_ties=True)))
    value_doubt, gradient_doubt = _doubts(exact, found, look)
    return Expectation(
        case,
        precision,
        upstream,
        found.outputs,
        found.buffers,
        found.gradients,
        dict.fromkeys(exact.slopes) if gradient_doubt else exact.slopes,
        any(step.op.draws for step in tape.steps),
        value_doubt,
        gradient_doubt,
    )


def _is_repeatable(subject: Subject, case: Case, tape: Tape) -> bool:
    again = zip(tape.outputs, Tape(subject, case).outputs, strict=True)
    return all(np.array_equal(a.value, b.value, equal_nan=True) for a, b in again)


class _Exact:
    """The run with no noise. Of its backward pass it keeps only what the others are held to."""

    def __init__(
        self,
        subject: Subject,
        case: Case,
        tape: Tape,
        upstream: Sequence[NDArray[Any] | None],
        probed: Collection[Source],
    ) -> None:
        self.subject, self.case, self.tape, self.run = subject, case, tape, Replay(tape)
        self.sources = gradient_sources(subject, case)
        self.upstream = upstream if self.sources else [None] * len(upstream)
        backward = self.run.backward(self.upstream)
        self.gradients, self.reached = backward.gradients, set(backward.totals)
        self.is_huge = undecided.is_huge(backward)
        self.slopes = {
            source: slope_along(self.run, backward, upstream, source, case.seed)
            for source in probed
            if source in self.sources
        }


class _Noisy(NamedTuple):
    outputs: Sequence[Target]
    buffers: Mapping[str, Target]
    gradients: Mapping[Source, Target]
    bends: bool  # a flipped choice shows in a gradient
    jumps: bool  # or in a value
    normalizes_noise: bool
    is_stable: bool  # no run left the dtype's range


def _with_noise(exact: _Exact, rounding: Rounding) -> _Noisy:
    """One run at a time, so that memory does not grow with their number."""
    tape, case, look = exact.tape, exact.case, rounding.look
    outputs = [Spread(y.value, y.dtype) for y in tape.outputs]
    buffers = {
        path: Spread(tape.stored[path].value if path in tape.stored else tape.arrays[path], f.dtype)
        for path, f in exact.subject.fields.items()
        if f.role == "buffer"
    }
    gradients = {
        source: Spread(exact.gradients.get(source, np.zeros(shape)), dtype, case.loss_scale)
        for source, (shape, dtype) in exact.sources.items()
    }
    bends = jumps = normalizes_noise = by_entry = False
    for noise in noises(rounding.precision, case.seed, look):
        run = Replay(tape, noise)
        for y, spread in zip(tape.outputs, outputs, strict=True):
            spread.add(run.value(y))
        for path, y in tape.stored.items():
            buffers[path].add(run.value(y))
        for source, gradient in run.backward(exact.upstream, keeps=False).gradients.items():
            if source in gradients:
                gradients[source].add(gradient)
        with np.errstate(all="ignore"):
            if tape.has_special_input or undecided.flips_by_chance(exact.run, run):
                by_entry = True
            elif not jumps:
                bend, jumps = undecided.flips([exact.run, run], exact.reached)
                bends |= bend
            normalizes_noise |= not look.trusts_libraries and undecided.normalizes_noise(
                [exact.run, run]
            )
        del run
    results = [spread.target(rounding, by_entry) for spread in outputs]
    stored = {path: spread.target(rounding, by_entry) for path, spread in buffers.items()}
    slopes = {source: gradients.pop(source).target(rounding) for source in exact.sources}
    values = [*results, *stored.values()]
    if tape.has_special_input:  # which leaves only some entries open
        is_stable = not all(t.values.size and np.isinf(t.tolerance).all() for t in results)
    else:
        is_stable = all(
            np.isfinite(t.tolerance).all() for t in values if t.values.dtype.kind == "f"
        )
    # A flip that shows in no result, such as one among saturated entries, leaves nothing open.
    jumps = jumps and not all(target.is_steady for target in values)
    bends = bends and not all(target.is_steady for target in slopes.values())
    return _Noisy(results, stored, slopes, bends, jumps, normalizes_noise, is_stable)


def _doubts(exact: _Exact, found: _Noisy, look: Look) -> tuple[str | None, str | None]:
    """Of the values, and of the gradients."""
    tape, bends, jumps, gradients = exact.tape, found.bends, found.jumps, found.gradients.values()
    if not look.trusts_libraries:
        bends |= tape.fuses_infinity
        jumps |= tape.fuses_nan or found.normalizes_noise
    value_doubt = UNDECIDED if jumps or not found.is_stable else None
    if not exact.case.loss_scale:
        return value_doubt, value_doubt
    is_plain = all(np.isfinite(y.values).all() for y in found.outputs)
    is_plain = is_plain or undecided.only_chooses_infinities(tape)
    if not (is_plain and all(np.isfinite(g.values).all() for g in gradients)):
        return value_doubt, UNDEFINED
    is_open = bends or exact.is_huge or not all(target.is_finite for target in gradients)
    return value_doubt, UNDECIDED if is_open else value_doubt


def _upstream(tape: Tape, case: Case, precision: str) -> list[NDArray[Any] | None]:
    rng, drawn = np.random.default_rng(case.seed), []
    for y in tape.outputs:
        g = np.asarray(case.loss_scale * rng.normal(size=y.value.shape))
        if case.layout == "broadcast" and g.ndim:  # as the gradient of a sum is
            g = np.repeat(g[:1], len(g), 0)
        drawn.append(g.astype(stored_as(y.dtype, precision)) if y.is_float else None)
    return drawn
