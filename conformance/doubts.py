"""Signs in the replays of a case that rounding, and not the definition, decides its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from isolayer.conformance.replaying import Backward, Replay
from isolayer.conformance.tape import Step, Tape
from isolayer.spec.ops.arithmetic import ADD
from isolayer.spec.ops.logic import WHERE
from isolayer.spec.ops.record import OPS, SCALAR
from isolayer.spec.ops.reductions import SUM

_STEEPEST = 8  # a kink's slopes, as opposed to a jump


def flips(runs: Sequence[Replay]) -> tuple[bool, bool]:
    """Whether the noise flipped a choice that bends the result, and one that makes it jump."""
    (exact, *others), bends = runs, False
    for step in exact.tape.steps:
        choices = exact.choices(step)
        for noisy in others if choices is not None else ():
            if not np.array_equal(choices, noisy.choices(step), equal_nan=True):
                if _jumps(step, exact, noisy):
                    return True, True
                bends = True
    return bends, False


def _jumps(step: Step, exact: Replay, noisy: Replay) -> bool:
    def distance(a: Any, b: Any) -> Any:
        return np.max(np.abs(np.subtract(a, b)), initial=0, where=np.not_equal(a, b))

    if not step.result.is_float:
        return True
    moved = sum(map(distance, exact.operands[step], noisy.operands[step]))
    return not distance(step.result.value, noisy.value(step.result)) <= _STEEPEST * moved


def normalizes_noise(runs: Sequence[Replay]) -> bool:
    """Whether a norm divides by a spread that is mostly rounding.

    The reference's result stays bounded then, and a fused kernel's `x / std - mean / std` does not.
    """
    scales = [step.result for step in runs[0].tape.steps if step.op is OPS["rsqrt"]]
    return any(np.any(run.value(y) < y.value / 2) for y in scales for run in runs[1:])


def only_chooses_infinities(tape: Tape) -> bool:
    """As a log-density does outside its support. No formula of a derivative reads them."""
    unbounded = [step for step in tape.steps if not np.isfinite(step.result.value).all()]
    return all(
        step.op in (SCALAR, WHERE, ADD, SUM) and not np.isnan(step.result.value).any()
        for step in unbounded
    )


def is_huge(backward: Backward) -> bool:
    """The formula of a derivative may square such a gradient on the way, and overflow."""
    return any(np.abs(g).max(initial=0) > 2.0**63 for g in backward.totals.values())
