"""Runs a case on the reference with gradients, and optionally with float32's rounding as noise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from isolayer.conformance.cases import Case
from isolayer.spec import Layer, Tensor, dtypes
from isolayer.spec.ops.logic import WHERE
from isolayer.spec.ops.record import Op
from isolayer.spec.reference import Reference
from isolayer.spec.shapes import TensorType
from isolayer.spec.structure import join

# Noise is this many times a rounding error, so that a few runs are sure to outdo any backend.
AMPLIFICATION = 32


def epsilon(dtype: str) -> float:
    """The model under test is float32, and no result is asked to beat that."""
    return float(ml_dtypes.finfo(dtype if dtype in ("float16", "bfloat16") else "float32").eps)


class Noise:
    """Two noises with one seed and opposite signs push every near tie both ways."""

    def __init__(self, seed: Sequence[int], sign: int) -> None:
        self._rng, self._sign = np.random.default_rng(seed), sign

    def __call__(self, x: NDArray[Any], dtype: str, floor: float = 0) -> NDArray[Any]:
        size = self._sign * AMPLIFICATION * epsilon(dtype) * self._rng.uniform(-1, 1, x.shape)
        noisy = np.where(np.isfinite(x) & (x != 0), x + size * np.maximum(np.abs(x), floor), x)
        # float32 also has a narrower range, and some backends flush what is below it.
        limits = np.finfo(np.float32)
        noisy = np.where(np.abs(noisy) < limits.smallest_normal, 0, noisy)
        return np.where(np.abs(noisy) > limits.max, noisy * np.inf, noisy)


def to_float32(x: NDArray[Any], dtype: str, floor: float = 0) -> NDArray[Any]:
    """Real rounding, which shows what noise cannot: a large number swallowing a small one."""
    return x.astype(np.float32).astype(np.float64)


def _is_short(x: Any) -> bool:
    """Whether values have so few bits that float32 adds and multiplies them exactly."""
    scaled = np.asarray(x, np.float64) * 2**10
    return bool(np.all((scaled == np.round(scaled)) & (np.abs(scaled) < 2**20)))


@dataclass(frozen=True)
class Step:
    op: Op
    operands: Sequence[Any]
    values: Sequence[Any]
    attributes: Mapping[str, Any]
    result: Tensor


class Tape(Reference):
    def __init__(self, spec: Layer, case: Case, noise: Callable[..., NDArray[Any]] | None) -> None:
        super().__init__(spec, {**case.fields, **case.streams}, training=case.training)
        self._noise = noise
        self.steps: list[Step] = []
        self.choices: list[NDArray[Any]] = []
        self.inputs: dict[str, Tensor] = {}
        self.reads: list[tuple[str, Tensor]] = []
        result = self.run(case.method, case.arguments)
        self.outputs: tuple[Tensor, ...] = result if isinstance(result, tuple) else (result,)

    def input(self, name: str, array: NDArray[Any]) -> Tensor:
        self.inputs[name] = super().input(name, array)
        return self.inputs[name]

    def load(self, layer: Layer, name: str, type: TensorType) -> Tensor:
        tensor = super().load(layer, name, type)
        self.reads.append((join(self.paths[layer], name), tensor))
        return tensor

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        values = [x.value if isinstance(x, Tensor) else x for x in operands]
        tensor = super().apply(op, operands, attributes, result)
        is_float = dtypes.is_float(result.dtype)
        is_exact = op.rounding == "exact" or (
            op.rounding == "exact_if_short" and all(map(_is_short, [*values, tensor.value]))
        )
        if self._noise and is_float and not is_exact:
            # Noise in the operands shows what cancellation makes of the rounding inside the op.
            values = [
                self._noise(v, result.dtype) if _is_float(x) else v
                for x, v in zip(operands, values, strict=True)
            ]
            exact = np.asarray(op.numpy(*values, **attributes), np.float64)
            tensor.value = self._noise(exact, result.dtype, floor=op.rounding == "absolute")
        if op.choices or not is_float:
            self.choices.append(op.choices(*values, **attributes) if op.choices else tensor.value)
        if is_float:
            held = [x.handle() if isinstance(x, Tensor) else x for x in operands]
            self.steps.append(Step(op, held, values, attributes, tensor.handle()))
        return tensor

    def gradients(self, upstream: Sequence[NDArray[Any] | None]) -> dict[object, NDArray[Any]]:
        """The gradient of each tensor that one reaches, by its key."""
        totals: dict[object, NDArray[Any]] = {}
        # False where only untaken branches of `where` lead to an entry.
        taken: dict[object, NDArray[Any]] = {}

        def add(tensor: Tensor, gradient: Any, is_taken: Any) -> None:
            gradient = np.asarray(gradient, np.float64)
            if self._noise:
                gradient = self._noise(gradient, tensor.dtype)
            is_taken = np.broadcast_to(is_taken, np.broadcast_shapes(gradient.shape, tensor.shape))
            key = tensor.key
            totals[key] = totals.get(key, 0) + _summed_to(gradient, tensor.shape)
            taken[key] = taken.get(key, False) | (_summed_to(is_taken, tensor.shape) > 0)

        with np.errstate(all="ignore"):
            for output, gradient in zip(self.outputs, upstream, strict=True):
                if gradient is not None:
                    add(output, gradient, True)
            for step in reversed(self.steps):
                key = step.result.key
                for position, operand in enumerate(step.operands if key in totals else ()):
                    if (pullback := step.op.pullbacks[position]) and _is_float(operand):
                        arguments = totals[key], step.result.value, *step.values
                        is_taken = _taken_by(step, position, taken[key])
                        add(
                            operand,
                            np.where(is_taken, pullback(*arguments, **step.attributes), 0),
                            is_taken,
                        )
        return totals


def _is_float(operand: Any) -> bool:
    return isinstance(operand, Tensor) and dtypes.is_float(operand.dtype)


def _taken_by(step: Step, position: int, result_taken: NDArray[Any]) -> Any:
    if step.op is WHERE:
        return result_taken & (step.values[0] == (position == 1))
    return result_taken if step.op.elementwise else True


def _summed_to(x: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Undoes broadcasting."""
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return np.asarray(x).sum(tuple(i for i, size in enumerate(shape) if size == 1), keepdims=True)
