"""Finite differences of the reference, with stopped values and discrete choices held fixed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from isolayer.conformance.cases.tape import Slot, Source, is_float
from isolayer.conformance.oracle.replay import Backward, Replay
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.record import ASTYPE

STEP = 1e-6
# Unequal, or a cubic term would be the same on both sides, and would not show in the uncertainty.
_STEPS = STEP, -2 * STEP


class Slope(NamedTuple):
    direction: Array
    value: float
    uncertainty: float  # how far the two one-sided differences are apart


def slope_along(
    exact: Replay,
    backward: Backward,
    upstream: Sequence[Array | None],
    source: Source,
    seed: int,
) -> Slope | None:
    """The loss's slope in one drawn direction of an array; None if it has no finite one."""
    slots = [slot for slot, own in exact.tape.sources.items() if own == source]
    if not slots or not (x := slots[0].value).size:
        return None
    scale = x.std() or np.abs(x).max() or 1
    direction = scale * np.random.default_rng([seed, 1]).normal(size=x.shape)
    with np.errstate(all="ignore"):
        ends = {slot: [np.asarray(x + h * direction) for h in _STEPS] for slot in slots}
        rises = _carried(exact, backward, ends)
        for y, g in zip(exact.tape.outputs, upstream, strict=True):
            if g is not None and y in ends:
                rises += [np.sum((end - y.value) * g) for end in ends[y]]
        ahead, behind = rises / _STEPS
    slope = Slope(direction, (2 * ahead + behind) / 3, abs(ahead - behind))
    return slope if np.isfinite(slope.uncertainty) else None


def _carried(exact: Replay, backward: Backward, ends: dict[Slot, list[Array]]) -> Array:
    """Adds each step's results to `ends`, and gives what held steps add to the loss at each end.

    A step is held at a kink, a tie, a cast or a user's own gradient, and counts with the gradient
    that is defined for it there.
    """
    rises = np.zeros(2)
    for step in exact.tape.steps:
        moved = [at for at, x in enumerate(step.operands) if is_float(x) and x in ends]
        if not (moved and step.result.is_float and any(step.op.pullbacks)):
            continue
        usual = exact.operands[step]
        sides = [
            [ends[x][side] if at in moved else usual[at] for at, x in enumerate(step.operands)]
            for side in (0, 1)
        ]
        choices = [step.choices(values, step.result.value) for values in (usual, *sides)]
        is_flipped = step.op.choices and not all(np.array_equal(choices[0], c) for c in choices[1:])
        if not (is_flipped or step.is_declared or step.op is ASTYPE):
            ends[step.result] = [np.asarray(step.op.numpy(*v, **step.attributes)) for v in sides]
            continue
        for at in moved:
            if (share := backward.shares.get((step, at))) is not None:
                rises += [np.sum(share * (v[at] - usual[at]), where=share != 0) for v in sides]
    return rises
