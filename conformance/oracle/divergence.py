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

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.tape import Slot, Source, Step, Tape
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.oracle.expectations import Expectation
from isolayer.conformance.oracle.noise import NoiseLevel, Rounding, noises
from isolayer.conformance.oracle.replay import Backward, Replay
from isolayer.conformance.oracle.targets import target_of
from isolayer.spec import Tensor, ops
from isolayer.spec.errors import current_line, is_users
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.record import Op
from isolayer.spec.structure import label

_LEVEL = NoiseLevel(pairs=3, strength=2)


class _LocatedTape(Tape):
    def __init__(self, traced: TracedSpec, case: Case) -> None:
        self.places: dict[Step, str] = {}
        super().__init__(traced, case)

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
        tensor = super().apply(op, operands, attributes, result)
        self.places[self.steps[-1]] = f"{name}, in {layer}" + (f", {line.quoted()}" if line else "")
        return tensor


def first_diverging_op(
    traced: TracedSpec, expected: Expectation, origin: int | Source, computed: Iterable[Array]
) -> str | None:
    case, level = expected.case, _LEVEL.for_work(traced.cost(expected.case).work)
    tape, rounding = _LocatedTape(traced, case), Rounding(expected.precision, level)
    runs = [Replay(tape, noise) for noise in (None, *noises(expected.precision, case.seed, level))]
    by_size = defaultdict(list)
    for array in computed:
        by_size[array.size].append(array)

    def is_computed(values: Sequence[Array], dtype: str) -> bool:
        target = target_of(
            values, dtype, rounding, case.loss_scale if isinstance(origin, Source) else 1
        )
        wanted = target.values.astype(np.float64)
        with np.errstate(invalid="ignore"):  # an array that is not filled yet may hold anything
            alike = (x.astype(np.float64) for x in by_size[wanted.size])
            return any(_matches(x, wanted, target.tolerance) for x in alike)

    if isinstance(origin, Source):
        step = _in_backward(
            tape, [run.backward(expected.upstream) for run in runs], origin, is_computed
        )
    else:
        step = _in_forward(runs, tape.outputs[origin], is_computed)
    return tape.places.get(step) if step else None


def _matches(x: Array, wanted: Array, tolerance: Array) -> bool:
    if x.shape != wanted.shape:  # a port may lay it out otherwise
        x, wanted, tolerance = np.sort(x, None), np.sort(wanted, None), tolerance.max(initial=0)
    is_near = (x == wanted) | (np.abs(x - wanted) <= tolerance)
    return bool(np.all(is_near | (np.isnan(x) & np.isnan(wanted))))


def _is_a_number(step: Step) -> bool:
    """A framework may never make a tensor of a Python number."""
    return not step.result.value.ndim and not any(isinstance(x, Slot) for x in step.operands)


def _in_forward(
    runs: Sequence[Replay], wrong: Slot, is_computed: Callable[..., bool]
) -> Step | None:
    suspects, first = {wrong}, None
    for step in reversed(runs[0].tape.steps):
        if (y := step.result) not in suspects or _is_a_number(step):
            continue
        if y is wrong or not is_computed([run.value(y) for run in runs], y.dtype):
            first = step
            suspects.update(x for x in step.operands if isinstance(x, Slot))
    return first


def _in_backward(
    tape: Tape, backwards: Sequence[Backward], source: Source, is_computed: Callable[..., bool]
) -> Step | None:
    suspects = {slot for slot, own in tape.sources.items() if own == source}
    last = nearest = None
    for step, at in reversed(backwards[0].shares):
        if (x := step.operands[at]) not in suspects:
            continue
        nearest, y = nearest or step, step.result
        if not is_computed([back.shares[step, at] for back in backwards], x.dtype):
            last = step
            if y not in tape.outputs and not is_computed([b.totals[y] for b in backwards], y.dtype):
                suspects.add(y)
    return last or nearest
