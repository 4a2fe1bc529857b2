"""Finite differences of the reference, with stopped values and discrete choices held fixed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.cases import Case
from isolayer.conformance.subject import Subject
from isolayer.conformance.tape import Backward, Source, Tape, is_float
from isolayer.spec import Layer, Tensor
from isolayer.spec.ops.record import ASTYPE, Op
from isolayer.spec.shapes import TensorType

STEP = 1e-6


class Slope(NamedTuple):
    direction: NDArray[Any]
    value: float
    doubt: float  # how far the two one-sided differences are apart


class _Moved(Tape):
    """A run near another. A held op keeps its result, and counts with its declared gradient."""

    def __init__(
        self, subject: Subject, case: Case, base: Tape, backward: Backward, held: set[int]
    ) -> None:
        self._base, self._shares, self._held = base, backward.shares, held
        self.linear_part = 0.0
        self.flipped: set[int] = set()
        super().__init__(subject, case)

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        tensor, index = super().apply(op, operands, attributes, result), len(self.steps) - 1
        step, before = self.steps[index], self._base.steps[index]
        has_no_slope = not (is_float(tensor) and any(op.pullbacks)) or op is ASTYPE
        if has_no_slope or before.is_declared or index in self._held:
            tensor.value = before.result.value
            for position, (new, old) in enumerate(zip(step.values, before.values, strict=True)):
                if (share := self._shares.get((index, position))) is not None:
                    self.linear_part += np.sum(share * (new - old), where=share != 0)
        elif op.choices and not np.array_equal(step.choices(), before.choices()):
            self.flipped.add(index)
        return tensor

    def store(self, layer: Layer, name: str, value: Tensor) -> None:
        super().store(layer, name, self._base.stored[len(self.stored)])


def slope_along(
    subject: Subject,
    case: Case,
    base: Tape,
    backward: Backward,
    upstream: Sequence[NDArray[Any] | None],
    source: Source,
) -> Slope | None:
    """The loss's slope in one drawn direction of an array; None if it is not finite."""
    group, arrays = (
        ("fields", subject.arrays(case)) if source.is_field else ("arguments", case.arguments)
    )
    x = np.asarray(arrays[source.name], np.float64)
    scale = (x.std() or np.abs(x).max() or 1) if x.size else 1
    direction = scale * np.random.default_rng([case.seed, 1]).normal(size=x.shape)

    def moved(sign: int, held: set[int]) -> _Moved:
        changes: Any = {group: {**arrays, source.name: np.asarray(x + sign * STEP * direction)}}
        return _Moved(subject, dataclasses.replace(case, **changes), base, backward, held)

    held: set[int] = set()
    while True:
        ends = [moved(sign, held) for sign in (1, -1)]
        if not (flipped := ends[0].flipped | ends[1].flipped):
            break
        held |= flipped

    def rise(end: _Moved) -> float:
        outputs = zip(end.outputs, base.outputs, upstream, strict=True)
        changes = (np.sum((a.value - b.value) * g) for a, b, g in outputs if g is not None)
        return float(sum(changes) + end.linear_part)

    with np.errstate(all="ignore"):
        ahead, behind = rise(ends[0]) / STEP, -rise(ends[1]) / STEP
    slope = Slope(direction, (ahead + behind) / 2, abs(ahead - behind))
    return slope if np.isfinite(slope.doubt) else None
