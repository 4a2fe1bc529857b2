"""Finds the first op that diverges, in generated and hand-written models alike.

The framework shows every array that it computed. An op of the reference whose result is among
them is sound. From a wrong output, this follows unsound ops back to the first; from a wrong
gradient, it follows them forward to the last, which the backward pass meets first.
"""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.noise import Look, Rounding, noises
from isolayer.conformance.oracle import Expectation, target_of
from isolayer.conformance.subject import Subject
from isolayer.conformance.tape import Source, Step, Tape
from isolayer.spec import Tensor, ops
from isolayer.spec.errors import current_line, is_users
from isolayer.spec.ops.record import Op
from isolayer.spec.shapes import TensorType
from isolayer.spec.structure import label

_LOOK = Look(pairs=3, strength=2)


class _Located(Tape):
    def __init__(self, *arguments: Any) -> None:
        self.places: list[str] = []
        super().__init__(*arguments)

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        name = op.name  # or that of the public function that it is a part of
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if is_users(frame):
                break
            if getattr(getattr(ops, frame.f_code.co_name, None), "__code__", None) is frame.f_code:
                name = frame.f_code.co_name
        assert self.owner
        line, layer = current_line(), label(self.owner, self.paths[self.owner])
        self.places.append(f"{name}, in {layer}" + (f", {line.quoted()}" if line else ""))
        return super().apply(op, operands, attributes, result)


def first_diverging_op(
    subject: Subject, expected: Expectation, locus: int | Source, computed: Iterable[NDArray[Any]]
) -> str | None:
    case, rounding = expected.case, Rounding(expected.precision, _LOOK)
    exact = _Located(subject, case)
    tapes = [
        exact,
        *(Tape(subject, case, n) for n in noises(expected.precision, case.seed, _LOOK)),
    ]
    by_size = defaultdict(list)
    for array in computed:
        by_size[array.size].append(array.astype(np.float64))

    def is_computed(runs: Sequence[Any], dtype: str) -> bool:
        target = target_of(runs, dtype, rounding)
        wanted = target.values.astype(np.float64)
        return any(_matches(x, wanted, target.tolerance) for x in by_size[wanted.size])

    if isinstance(locus, Source):
        index = _in_backward(tapes, expected, locus, is_computed)
    else:
        index = _in_forward(tapes, locus, is_computed)
    return None if index is None else exact.places[index]


def _matches(x: NDArray[Any], wanted: NDArray[Any], tolerance: NDArray[Any]) -> bool:
    if x.shape != wanted.shape:  # a port may lay it out otherwise
        x, wanted, tolerance = np.sort(x, None), np.sort(wanted, None), tolerance.max(initial=0)
    with np.errstate(invalid="ignore"):
        is_near = (x == wanted) | (np.abs(x - wanted) <= tolerance)
    return bool(np.all(is_near | (np.isnan(x) & np.isnan(wanted))))


def _is_a_number(step: Step) -> bool:
    """A framework may never make a tensor of a Python number."""
    return not step.result.value.ndim and not any(isinstance(x, Tensor) for x in step.operands)


def _in_forward(tapes: Sequence[Tape], output: int, is_computed: Callable[..., bool]) -> int | None:
    exact, first = tapes[0], None
    wrong = exact.outputs[output].key
    doubted = {wrong}
    for index, step in reversed(list(enumerate(exact.steps))):
        if step.result.key in doubted and not _is_a_number(step):
            runs = [tape.steps[index].result.value for tape in tapes]
            if step.result.key is wrong or not is_computed(runs, step.result.dtype):
                first = index
                doubted.update(x.key for x in step.operands if isinstance(x, Tensor))
    return first


def _in_backward(
    tapes: Sequence[Tape], expected: Expectation, source: Source, is_computed: Callable[..., bool]
) -> int | None:
    exact, backwards = tapes[0], [tape.backward(expected.upstream) for tape in tapes]
    pairs = list(zip(tapes, backwards, strict=True))
    doubted = {x.key for own, x in exact.sources if own == source}
    given, last, nearest = {y.key for y in exact.outputs}, None, None
    for index, position in sorted(backwards[0].shares):
        step = exact.steps[index]
        if (operand := step.operands[position]).key not in doubted:
            continue
        nearest = index if nearest is None else nearest
        if is_computed([back.shares[index, position] for back in backwards], operand.dtype):
            continue
        last = index
        totals = [back.totals[tape.steps[index].result.key] for tape, back in pairs]
        if step.result.key not in given and not is_computed(totals, step.result.dtype):
            doubted.add(step.result.key)
    return nearest if last is None else last
