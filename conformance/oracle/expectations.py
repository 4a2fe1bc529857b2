"""What a backend should give for a case, and how near it must come."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isolayer.conformance.cases.arrays import stored_as
from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.costs import BULKY
from isolayer.conformance.cases.tape import Source, Tape
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.oracle import memory, undecided
from isolayer.conformance.oracle.finite_differences import Slope, slope_along
from isolayer.conformance.oracle.noise import USUAL_NOISE, NoiseLevel, Rounding, noises
from isolayer.conformance.oracle.replay import Replay
from isolayer.conformance.oracle.targets import Spread, Target
from isolayer.spec import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.values import Array
from isolayer.spec.tracing.retraces import NOT_REPEATABLE

UNDECIDED, UNDEFINED = "undecided", "undefined"


@dataclass(frozen=True)
class Expectation:
    """The reference's outputs, buffers and gradients for one case, with their tolerances."""

    case: Case
    precision: str
    upstream: Sequence[Array | None]
    outputs: Sequence[Target]
    buffers: Mapping[str, Target]  # after the call
    gradients: Mapping[Source, Target]
    slopes: Mapping[Source, Slope | None]
    draws: bool
    # Why these are not judged, if they are not. UNDECIDED where rounding may flip a choice or
    # overflow. Gradients are UNDEFINED where the reference meets a NaN or an infinity.
    values_skipped: str | None
    gradients_skipped: str | None


def gradient_sources(traced: TracedSpec, case: Case) -> dict[Source, tuple[tuple[int, ...], str]]:
    """The shape and dtype of each array that has a gradient."""
    if not case.loss_scale:
        return {}
    trainables = {p: f for p, f in traced.fields.items() if f.role == "trainable"}
    return {
        Source(path, True): (field.shape, field.dtype) for path, field in trainables.items()
    } | {
        Source(name, False): (x.shape, dtypes.FLOAT)
        for name, x in case.arguments.items()
        if isinstance(x, np.ndarray) and dtypes.kind_of(x.dtype) == dtypes.FLOAT
    }


def expect(
    traced: TracedSpec,
    case: Case,
    precision: str = "float32",
    probed: Collection[Source] = (),
    level: NoiseLevel = USUAL_NOISE,
) -> Expectation:
    """Runs a case on the reference, exactly and with noise. `probed` get finite differences."""
    if (work := traced.cost(case).work) > 8 * BULKY:
        memory.release()
    tape, level = Tape(traced, case), level.for_work(work)
    if not (level.trusts_libraries or _is_repeatable(traced, case, tape)):
        raise SpecError(f"{type(traced.spec).__name__}, in {case.method}: {NOT_REPEATABLE}")
    upstream = _upstream(tape, case, precision)
    exact = _ExactRun(traced, case, tape, upstream, probed)
    found = _with_noise(exact, Rounding(precision, level))
    # In 16 bits a bulky case is full of near ties, so holding the exact ones would settle nothing.
    may_hold = level.trusts_libraries and (work <= BULKY or precision == "float32")
    if (found.bends or found.jumps) and may_hold and not level.holds_ties:
        # A backend is held to an exact tie. Only if it breaks one does a recheck excuse that.
        del found  # before the next takes as much memory
        found = _with_noise(exact, Rounding(precision, level._replace(holds_ties=True)))
    values_skipped, gradients_skipped = _reasons_to_skip(exact, found, level)
    return Expectation(
        case,
        precision,
        upstream,
        found.outputs,
        found.buffers,
        found.gradients,
        dict.fromkeys(exact.slopes) if gradients_skipped else exact.slopes,
        any(step.op.draws for step in tape.steps),
        values_skipped,
        gradients_skipped,
    )


def _is_repeatable(traced: TracedSpec, case: Case, tape: Tape) -> bool:
    again = zip(tape.outputs, Tape(traced, case).outputs, strict=True)
    return all(np.array_equal(a.value, b.value, equal_nan=True) for a, b in again)


class _ExactRun:
    """The run with no noise. Of its backward pass it keeps only what the others are held to."""

    def __init__(
        self,
        traced: TracedSpec,
        case: Case,
        tape: Tape,
        upstream: Sequence[Array | None],
        probed: Collection[Source],
    ) -> None:
        self.traced, self.case, self.tape, self.run = traced, case, tape, Replay(tape)
        self.sources = gradient_sources(traced, case)
        self.upstream = upstream if self.sources else [None] * len(upstream)
        backward = self.run.backward(self.upstream)
        self.gradients, self.reached = backward.gradients, set(backward.totals)
        self.is_huge = undecided.is_huge(backward)
        self.slopes = {
            source: slope_along(self.run, backward, upstream, source, case.seed)
            for source in probed
            if source in self.sources
        }


class _NoisyRuns(NamedTuple):
    outputs: Sequence[Target]
    buffers: Mapping[str, Target]
    gradients: Mapping[Source, Target]
    bends: bool  # a flipped choice shows in a gradient
    jumps: bool  # or in a value
    normalizes_noise: bool
    is_stable: bool  # no run left the dtype's range


def _with_noise(exact: _ExactRun, rounding: Rounding) -> _NoisyRuns:
    """Makes the noisy runs one at a time, so that memory does not grow with their number."""
    tape, case, level = exact.tape, exact.case, rounding.level
    outputs = [Spread(y.value, y.dtype) for y in tape.outputs]
    buffers = {
        path: Spread(tape.stored[path].value if path in tape.stored else tape.arrays[path], f.dtype)
        for path, f in exact.traced.fields.items()
        if f.role == "buffer"
    }
    gradients = {
        source: Spread(exact.gradients.get(source, np.zeros(shape)), dtype, case.loss_scale)
        for source, (shape, dtype) in exact.sources.items()
    }
    bends = jumps = normalizes_noise = by_entry = False
    for noise in noises(rounding.precision, case.seed, level):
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
            if not level.trusts_libraries:
                normalizes_noise |= undecided.normalizes_noise([exact.run, run])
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
    return _NoisyRuns(results, stored, slopes, bends, jumps, normalizes_noise, is_stable)


def _reasons_to_skip(
    exact: _ExactRun, found: _NoisyRuns, level: NoiseLevel
) -> tuple[str | None, str | None]:
    """Why the values cannot be judged, and why the gradients cannot."""
    tape, bends, jumps, gradients = exact.tape, found.bends, found.jumps, found.gradients.values()
    if not level.trusts_libraries:
        bends |= tape.fuses_infinity
        jumps |= tape.fuses_nan or found.normalizes_noise
    values_skipped = UNDECIDED if jumps or not found.is_stable else None
    if not exact.case.loss_scale:
        return values_skipped, values_skipped
    is_plain = all(np.isfinite(y.values).all() for y in found.outputs)
    is_plain = is_plain or undecided.only_chooses_infinities(tape)
    if not (is_plain and all(np.isfinite(g.values).all() for g in gradients)):
        return values_skipped, UNDEFINED
    is_open = bends or exact.is_huge or not all(target.is_finite for target in gradients)
    return values_skipped, UNDECIDED if is_open else values_skipped


def _upstream(tape: Tape, case: Case, precision: str) -> list[Array | None]:
    rng, drawn = np.random.default_rng(case.seed), []
    for y in tape.outputs:
        g = np.asarray(case.loss_scale * rng.normal(size=y.value.shape))
        if case.layout == "broadcast" and g.ndim:  # as the gradient of a sum is
            g = np.repeat(g[:1], len(g), 0)
        drawn.append(g.astype(stored_as(y.dtype, precision)) if y.is_float else None)
    return drawn
