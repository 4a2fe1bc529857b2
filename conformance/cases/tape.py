"""`Tape`: every op of one run of a case on the reference, for gradients and cheap replays."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from isolayer.conformance.cases.case import Case
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.spec import Layer, Tensor
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.nests import flatten
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.signatures import nested
from isolayer.spec.ir.streams import FIXED_NORMAL, FIXED_UNIFORM
from isolayer.spec.ir.values import Array
from isolayer.spec.ops.elementwise.logic import STOP_GRADIENT
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.random import DROPOUT, NORMAL
from isolayer.spec.ops.record import Op
from isolayer.spec.structure import path_to
from isolayer.spec.tracing.reference import Reference
from isolayer.spec.tracing.run import Flat

_NORMS = ("layer_norm", "rms_norm", "group_norm", "batch_norm", "standardize", "attention")


class Source(NamedTuple):
    """An argument or a field: what can have a gradient."""

    name: str
    is_field: bool


@dataclass(frozen=True, eq=False)
class Slot:
    """One array of a run, with its exact value."""

    value: Array
    dtype: str
    is_float: bool


@dataclass(eq=False)
class Step:
    """One op of a run."""

    op: Op
    operands: Sequence[Any]  # Slots and Python numbers
    attributes: Mapping[str, Any]
    result: Slot
    is_declared: bool = False  # its gradient is a user's rule, and not its slope

    def choices(self, operands: Sequence[Any], result: Array) -> Any:
        """What rounding could flip, if anything."""
        if self.op.choices:
            return self.op.choices(*operands, **self.attributes)
        return None if self.result.is_float else result


def is_float(operand: object) -> TypeGuard[Slot]:
    return isinstance(operand, Slot) and operand.is_float


def _fixed_draw(op: Op, shape: Sequence[int]) -> Array:
    """The uniform numbers from which an op makes its one outcome."""
    if op is NORMAL:  # a radius, and an angle
        radius = -np.expm1(-(FIXED_NORMAL**2) / 2)
        return np.stack([np.full(shape[1:], radius), np.zeros(shape[1:])])
    return np.full(shape, 1.0 if op is DROPOUT else FIXED_UNIFORM)


class Tape(Reference):
    most_turns = 10_000

    def __init__(self, traced: TracedSpec, case: Case) -> None:
        arrays = {**traced.arrays(case), **traced.streams}
        super().__init__(
            traced.spec, arrays, training=case.training, compute=traced.program.compute
        )
        self._has_chance = traced.has_chance
        self._slots: dict[object, Slot] = {}
        self.steps: list[Step] = []
        self.sources: dict[Slot, Source] = {}
        self.stored: dict[str, Slot] = {}
        # Whether a fused op met an infinity, and made NaN of it. Each has its own way with those.
        self.fuses_infinity = self.fuses_nan = False
        self.undefined: dict[Slot, Array] = {}  # entries of the results of fused ops
        arrays_given = (x for x in case.arguments.values() if isinstance(x, np.ndarray))
        self.has_special_input = not all(np.isfinite(x).all() for x in arrays_given)
        arguments = nested(traced.methods[case.method].parameters, case.arguments)
        self.outputs = [*map(self._slot, flatten(self.run(case.method, arguments))[0])]
        needed, live = {*self.outputs, *self.stored.values()}, []
        for step in reversed(self.steps):
            if step.result in needed:
                live.append(step)
                needed.update(x for x in step.operands if isinstance(x, Slot))
        self.steps = live[::-1]

    @functools.cached_property
    def users(self) -> Mapping[Slot, list[Step]]:
        found = defaultdict(list)
        for step in self.steps:
            for x in step.operands:
                if isinstance(x, Slot):
                    found[x].append(step)
        return found

    def is_chosen_from(self, slot: Slot) -> bool:
        return any(step.op.choices or not step.result.is_float for step in self.users[slot])

    def _slot(self, tensor: Tensor) -> Slot:
        if tensor.key not in self._slots:
            dtype = str(tensor.type.dtype)
            self._slots[tensor.key] = Slot(tensor.value, dtype, dtypes.is_float(dtype))
        return self._slots[tensor.key]

    def input(self, name: str, array: Array) -> Tensor:
        tensor = super().input(name, array)
        self.sources[self._slot(tensor)] = Source(name, is_field=False)
        return tensor

    def load(self, layer: Layer, name: str, type: TensorType) -> Tensor:
        tensor, path = super().load(layer, name, type), path_to(layer, self.paths[layer], name)
        if path in self.stored:
            self.steps.append(Step(STOP_GRADIENT, [self.stored[path]], {}, self._slot(tensor)))
        else:
            self.sources[self._slot(tensor)] = Source(path, is_field=True)
        return tensor

    def store(self, layer: Layer, name: str, value: Tensor) -> None:
        self.stored[path_to(layer, self.paths[layer], name)] = self._slot(value)
        super().store(layer, name, value)

    def fuse(self, op: FusedOp, arguments: Mapping[str, Any]) -> Any:
        found = super().fuse(op, arguments)
        arrays = {name: x.value for name, x in arguments.items() if isinstance(x, Tensor)}
        if op.name == "attention" and ("mask" in arrays or arguments["causal"]):
            # A fused kernel masks a score by adding -inf to it, which does not hide a NaN.
            has_nan = np.isnan(arrays["key"]).any((-2, -1), keepdims=True)
            if arguments["grouped"]:
                heads = arrays["query"].shape[-3]
                has_nan = has_nan.repeat(heads // max(has_nan.shape[-3], 1), -3)
            has_nan = has_nan | np.isnan(arrays["query"]).any(-1, keepdims=True)
            self.undefined[self._slot(found)] = has_nan & ~np.isnan(found.value)
        if not (infinite := {name for name, x in arrays.items() if np.isinf(x).any()}):
            return found
        self.fuses_infinity = True
        if self.has_special_input:  # whose NaN is no sign of trouble. A mask may hold -inf.
            self.fuses_nan |= op.name in _NORMS and infinite != {"mask"}
        else:
            results = found if isinstance(found, tuple) else (found,)
            self.fuses_nan |= any(np.isnan(y.value).any() for y in results)
        return found

    def with_gradient(
        self, name: str, forward: Flat, backward: Flat, operands: Sequence[Tensor]
    ) -> Tensor:
        tensor = super().with_gradient(name, forward, backward, operands)
        self.steps[-1].is_declared = True
        return tensor

    def evaluate(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        if op.draws and not self._has_chance:
            attributes = {**attributes, "uniform": functools.partial(_fixed_draw, op)}
        tensor = super().evaluate(op, operands, attributes, result)
        slots = [self._slot(x) if isinstance(x, Tensor) else x for x in operands]
        self.steps.append(Step(op, slots, attributes, self._slot(tensor)))
        return tensor
