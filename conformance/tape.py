"""Runs a case on the reference, and keeps each op for the gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.cases import Case
from isolayer.conformance.noise import Rounding
from isolayer.conformance.subject import Subject
from isolayer.spec import Layer, Tensor, dtypes
from isolayer.spec.ops.logic import WHERE
from isolayer.spec.ops.record import Op
from isolayer.spec.reference import Reference
from isolayer.spec.run import Flat
from isolayer.spec.shapes import TensorType
from isolayer.spec.structure import join


class Source(NamedTuple):
    """What can have a gradient."""

    name: str
    is_field: bool


@dataclass
class Step:
    op: Op
    operands: Sequence[Any]
    values: Sequence[Any]
    attributes: Mapping[str, Any]
    result: Tensor
    is_declared: bool = False  # its gradient is a user's rule, and not its slope

    def choices(self) -> Any:
        """What rounding could flip, if anything."""
        if self.op.choices:
            return self.op.choices(*self.values, **self.attributes)
        return None if is_float(self.result) else self.result.value


class Backward(NamedTuple):
    totals: dict[object, NDArray[Any]]  # the gradient of each tensor that one reaches, by its key
    shares: dict[tuple[int, int], NDArray[Any]]  # what each step sends to each of its operands


class Tape(Reference):
    def __init__(self, subject: Subject, case: Case, noise: Rounding | None = None) -> None:
        arrays = {**subject.arrays(case), **subject.streams}
        super().__init__(subject.spec, arrays, training=case.training)
        self._noise = noise
        self.steps: list[Step] = []
        self.sources: list[tuple[Source, Tensor]] = []
        self.stored: list[Tensor] = []
        result = self.run(case.method, case.arguments)
        self.outputs: tuple[Tensor, ...] = result if isinstance(result, tuple) else (result,)

    def input(self, name: str, array: NDArray[Any]) -> Tensor:
        tensor = super().input(name, array)
        self.sources.append((Source(name, is_field=False), tensor))
        return tensor

    def load(self, layer: Layer, name: str, type: TensorType) -> Tensor:
        tensor = super().load(layer, name, type)
        self.sources.append((Source(join(self.paths[layer], name), is_field=True), tensor.handle()))
        return tensor

    def store(self, layer: Layer, name: str, value: Tensor) -> None:
        self.stored.append(value.handle())
        super().store(layer, name, value)

    def with_gradient(
        self, name: str, forward: Flat, backward: Flat, operands: Sequence[Tensor]
    ) -> Tensor:
        tensor = super().with_gradient(name, forward, backward, operands)
        self.steps[-1].is_declared = True
        return tensor

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        values = [x.value if isinstance(x, Tensor) else x for x in operands]
        floats = [x.dtype for x in operands if is_float(x)]
        if (noise := self._noise) is None or not (floats or dtypes.is_float(result.dtype)):
            tensor = super().apply(op, operands, attributes, result)
        else:
            dtype = result.dtype if dtypes.is_float(result.dtype) else floats[0]
            tensor = self._suffer(noise, dtype, op, operands, values, attributes, result)
        held = [x.handle() if isinstance(x, Tensor) else x for x in operands]
        self.steps.append(Step(op, held, values, attributes, tensor.handle()))
        return tensor

    def _suffer(
        self,
        noise: Rounding,
        dtype: str,
        op: Op,
        operands: Sequence[Any],
        values: list[Any],
        attributes: Mapping[str, Any],
        result: TensorType,
    ) -> Tensor:
        """Applies an op with errors, and leaves in `values` the operands that it used."""
        gives_float = dtypes.is_float(result.dtype)
        if noise.spares_exact_ops and (
            op.rounding in ("exact", "exact_if_short") or not gives_float
        ):
            tensor = super().apply(op, operands, attributes, result)
            shorts = (noise.is_short(x, dtype) for x in [*values, tensor.value])
            if op.rounding == "exact" or not gives_float or all(shorts):
                return tensor
        # Errors in the operands show what cancellation makes of the rounding inside the op.
        for at, x in enumerate(operands):
            if is_float(x):
                values[at] = noise(values[at], x.dtype)
            elif isinstance(x, float) and not noise.spares_exact_ops and abs(x) < 65504:
                values[at] = float(noise(x, dtype))
        y = op.numpy(*values, **attributes)
        floor = op.rounding == "absolute"
        return self.constant(noise(y, dtype, floor) if gives_float else y, result)

    def live_steps(self) -> list[int]:
        """Those that an output or a buffer depends on."""
        needed, live = {x.key for x in (*self.outputs, *self.stored)}, []
        for index, step in reversed(list(enumerate(self.steps))):
            if step.result.key in needed:
                live.append(index)
                needed.update(x.key for x in step.operands if isinstance(x, Tensor))
        return live[::-1]

    def backward(self, upstream: Sequence[NDArray[Any] | None]) -> Backward:
        found = Backward({}, {})
        # False where only untaken branches of `where` lead to an entry.
        taken: dict[object, NDArray[Any]] = {}

        def add(tensor: Tensor, gradient: Any, is_taken: Any) -> NDArray[Any]:
            gradient, key = np.asarray(gradient, np.float64), tensor.key
            if self._noise:
                gradient = self._noise(gradient, tensor.dtype)
            is_taken = np.broadcast_to(is_taken, np.broadcast_shapes(gradient.shape, tensor.shape))
            share = _summed_to(gradient, tensor.shape)
            found.totals[key] = found.totals.get(key, 0) + share
            taken[key] = taken.get(key, False) | (_summed_to(is_taken, tensor.shape) > 0)
            return share

        with np.errstate(all="ignore"):
            for output, gradient in zip(self.outputs, upstream, strict=True):
                if gradient is not None:
                    add(output, gradient, True)
            for index, step in reversed(list(enumerate(self.steps))):
                key = step.result.key
                for position, operand in enumerate(step.operands if key in found.totals else ()):
                    if (pullback := step.op.pullbacks[position]) and is_float(operand):
                        arguments = found.totals[key], step.result.value, *step.values
                        is_taken = _taken_by(step, position, taken[key])
                        sent = np.where(is_taken, pullback(*arguments, **step.attributes), 0)
                        found.shares[index, position] = add(operand, sent, is_taken)
        return found

    def gradient(self, source: Source, backward: Backward) -> NDArray[Any] | None:
        """None if no path leads to it."""
        keys = [x.key for own, x in self.sources if own == source and x.key in backward.totals]
        return np.asarray(sum(backward.totals[key] for key in keys)) if keys else None


def is_float(operand: Any) -> bool:
    return isinstance(operand, Tensor) and dtypes.is_float(operand.type.dtype)


def _taken_by(step: Step, position: int, result_taken: NDArray[Any]) -> Any:
    if step.op is WHERE:
        return result_taken & (step.values[0] == (position == 1))
    return result_taken if step.op.elementwise else True


def _summed_to(x: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Undoes broadcasting."""
    if x.shape == shape:
        return x
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return np.asarray(x).sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)
