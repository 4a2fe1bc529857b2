"""Tells a tie that a backend's rounding broke from one that it decided by the wrong rule.

After a function such as `tanh`, a library may give equal entries unequal results. Whether it did
shows in the arrays that it computed.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from isolayer.conformance.cases.tape import Step, Tape, is_float
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.noise import STRONG_NOISE, Rounding, noises
from isolayer.conformance.oracle.replay import Replay
from isolayer.conformance.oracle.targets import Target, target_of
from isolayer.conformance.oracle.undecided import flipped
from isolayer.spec.ir.values import Array


def kept_every_tie(traced: TracedSpec, expected: Expectation, computed: Sequence[Array]) -> bool:
    """Whether each choice that rounding could flip got, among `computed`, the reference's ties."""
    case, precision = expected.case, expected.precision
    tape = Tape(traced, case)
    runs = [Replay(tape, noise) for noise in (None, *noises(precision, case.seed, STRONG_NOISE))]
    steps = {step for step, _ in flipped(runs)}
    return all(_has_ties(step, runs, Rounding(precision, STRONG_NOISE), computed) for step in steps)


def _has_ties(
    step: Step, runs: Sequence[Replay], rounding: Rounding, computed: Sequence[Array]
) -> bool:
    if step.op.mixed_axes:  # its own rounding breaks ties
        return False
    pairs = [np.array([[x, x]], float) for x in step.operands if isinstance(x, int | float)]
    for x in filter(is_float, step.operands):
        target = target_of([run.value(x) for run in runs], x.dtype, rounding)
        exact = np.sort(target.values, None)
        is_rounded = any(not np.array_equal(run.value(x), x.value, True) for run in runs)
        if not (copies := list(_copies(target, computed)) if is_rounded else [exact]):
            return False  # it stayed inside a fused call
        # An op may also compare with a round number of its own, as relu does with 0.
        short = exact[rounding.is_short(exact, x.dtype)]
        pairs += [np.stack([short, short], 1), *(np.stack([exact, own], 1) for own in copies)]
    distinct = np.unique(np.concatenate([np.empty((0, 2)), *pairs]), axis=0)
    return len(distinct) == len(np.unique(distinct[:, 0]))


def _copies(target: Target, computed: Sequence[Array]) -> Iterator[Array]:
    """The arrays that hold these values in any layout, each sorted."""
    exact = np.sort(target.values, None)
    for array in computed:
        if array.size == exact.size and array.dtype == target.dtype:
            own = np.sort(array.astype(np.float64), None)
            limit = target.tolerance.max(initial=0, where=np.isfinite(target.tolerance))
            if np.allclose(own, exact, 0, limit):
                yield own
