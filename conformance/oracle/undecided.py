"""Tests for an undecided case: one whose result rounding decides, and not the definition."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from isolayer.conformance.cases.tape import Slot, Step, Tape, is_float
from isolayer.conformance.oracle.replay import Backward, Replay
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.arithmetic import ADD
from isolayer.spec.ops.elementwise.logic import WHERE
from isolayer.spec.ops.record import OPS, SCALAR
from isolayer.spec.ops.statistical import SUM

_STEEPEST = 8  # a kink's slopes, as opposed to a jump
_CROWD, _RARE = 10_000, 1e-3  # choices in a case, and the share of them that flips


def flips(runs: Sequence[Replay], reached: Container[Slot]) -> tuple[bool, bool]:
    """Whether the noise flipped a choice that bends the result, and one that makes it jump.

    A bend counts only in an array that a gradient has `reached`.
    """
    bends = False
    for step, noisy in flipped(runs):
        for shaped in _shaped_by(step, runs[0].tape):
            if _jumps(shaped, step, runs[0], noisy):
                return True, True
            bends |= shaped.result in reached
    return bends, False


def flips_by_chance(exact: Replay, noisy: Replay) -> bool:
    """Whether the case makes so many choices that a few are bound to be near ties, and no more are.

    Every large case would be undecided otherwise. Such flips are far apart, so each shows in the
    tolerance of just the entries that it reaches.
    """
    steps = [step for step in exact.tape.steps if exact.choices(step) is not None]
    if (count := sum(np.size(exact.choices(step)) for step in steps)) < _CROWD:
        return False
    changes = (np.not_equal(exact.choices(step), noisy.choices(step)) for step in steps)
    return sum(map(np.count_nonzero, changes)) <= _RARE * count


def flipped(runs: Sequence[Replay]) -> Iterator[tuple[Step, Replay]]:
    """Each choice that a noisy run makes otherwise than the exact one, which comes first."""
    exact, *others = runs
    for step in exact.tape.steps:
        choices = exact.choices(step)
        for noisy in others if choices is not None else ():
            if not np.array_equal(choices, noisy.choices(step), equal_nan=True):
                yield step, noisy


def _shaped_by(choice: Step, tape: Tape) -> Sequence[Step]:
    """A comparison that only picks between branches is as continuous as they are, as in a clip."""
    if choice.result.is_float or choice.result in [*tape.outputs, *tape.stored.values()]:
        return [choice]
    users = tape.users[choice.result]
    return users if all(step.op is WHERE and step.result.is_float for step in users) else [choice]


def _jumps(step: Step, choice: Step, exact: Replay, noisy: Replay) -> bool:
    def distance(a: Array, b: Array) -> float:
        differences = np.abs(np.subtract(a, b, dtype=float))
        return np.max(differences, initial=0, where=np.not_equal(a, b))

    if not step.result.is_float:
        return True
    moved = sum(
        distance(before, after)
        for each in dict.fromkeys((step, choice))
        for x, before, after in zip(
            each.operands, exact.operands[each], noisy.operands[each], strict=True
        )
        if is_float(x)
    )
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
