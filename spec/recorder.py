"""Records one execution of one method as a graph."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from numpy.typing import NDArray

from isolayer.spec.context import entered
from isolayer.spec.errors import SpecError, current_line, is_users
from isolayer.spec.graph import Apply, Constant, Graph, Load, Node, Requirement, Store, Value
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method, Parameter
from isolayer.spec.ops.record import Op, as_tensor
from isolayer.spec.passes import simplify
from isolayer.spec.patterns import is_group
from isolayer.spec.run import Run
from isolayer.spec.shapes import TensorType
from isolayer.spec.sizes import Condition, IntArgument, Rank, Size, same
from isolayer.spec.tensor import Tensor


class Recorder(Run):
    """Records ops. It knows no layers, so by itself it serves plain functions only."""

    owner: Layer | None = None

    def __init__(self, *, training: bool = False) -> None:
        self.graph = Graph()
        self._training = training
        self._code: CodeType | None = None
        self._fields: dict[tuple[Layer, str], Tensor] = {}
        self._least_ranks: dict[str, int] = {}

    def record(
        self,
        function: Callable[..., Any],
        invoke: Callable[[dict[str, Any]], Any],
        parameters: Sequence[Parameter],
        absent: frozenset[str] = frozenset(),
    ) -> Graph:
        """Calls `invoke` on symbolic arguments. Names come from the variables of `function`."""
        self._code = getattr(function, "__code__", None)
        names: dict[str, Any] = {}
        arguments = {
            parameter.name: None if parameter.name in absent else self._input(parameter, names)
            for parameter in parameters
        }
        for name, size in names.items():
            if isinstance(size, Size) and size.atom:
                self.graph.size_names[size.atom] = name
        with entered(self):
            result = invoke(arguments)
            self.graph.returns_tuple = isinstance(result, tuple)
            results = checked_results(result)
            self.graph.results = tuple(tensor.value for tensor in results)
            simplify(self.graph)
        return self.graph

    def _input(self, parameter: Parameter, names: dict[str, Any]) -> Tensor | Size:
        name, pattern = parameter.name, parameter.pattern
        if pattern is None:
            return Size.of(IntArgument(name))
        self._least_ranks[name] = sum(not is_group(entry) for entry in pattern.entries)
        value = Value(TensorType(pattern.shape(name, names), pattern.dtype), name)
        self.graph.inputs[name] = value
        return Tensor(self, value.type, value)

    @property
    def training(self) -> bool:
        self.graph.reads_training = True
        return self._training

    def add(
        self, kind: type[Node], operands: Sequence[Any], types: Sequence[TensorType], *details: Any
    ) -> list[Tensor]:
        self._learn_names()
        inputs = tuple(x.value if isinstance(x, Tensor) else x for x in operands)
        node = kind(inputs, tuple(map(Value, types)), current_line(), *details)
        self.graph.nodes.append(node)
        if node.has_effect:
            self.graph.has_effect = True
            self._fields.clear()
        return [Tensor(self, value.type, value) for value in node.outputs]

    def _learn_names(self) -> None:
        """Gives values the names of the variables that hold them, the method's own first."""
        frames = []
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is self._code or is_users(frame):
                frames.append(frame)
            if frame.f_code is self._code:
                break
        for frame in reversed(frames):
            for name, held in frame.f_locals.items():
                if isinstance(held, Tensor) and held.run is self:
                    held.value.name = held.value.name or name
                elif isinstance(held, Size) and held.atom:
                    self.graph.size_names.setdefault(held.atom, name)

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        return self.add(Apply, operands, [result], op, attributes)[0]

    def constant(self, array: NDArray[Any], type: TensorType) -> Tensor:
        return self.add(Constant, [], [type], array)[0]

    def require(self, condition: Condition, message: str) -> None:
        self._learn_names()
        left, right = condition.left, condition.right
        atom = left.atom if isinstance(left, Size) else None
        if isinstance(atom, Rank) and condition.relation == ">=" and isinstance(right, int):
            if self._least_ranks[atom.argument] >= right:
                return
            self._least_ranks[atom.argument] = right
        for known, _ in self.graph.requirements:
            is_alike = known.relation == condition.relation
            if is_alike and same(known.left - known.right, left - right):
                return
        self.graph.requirements.append(Requirement(condition, message))

    def field(self, layer: Layer, name: str) -> Tensor:
        if (layer, name) not in self._fields:
            self._fields[layer, name] = super().field(layer, name)
        return self._fields[layer, name]

    def masked(self, name: str, weight: Tensor, mask: Tensor) -> Tensor:
        tensor = super().masked(name, weight, mask)
        tensor.value.name = name
        return tensor

    def load(self, layer: Layer, name: str, type: TensorType) -> Tensor:
        return self.add(Load, [], [type], layer, name)[0]

    def store(self, layer: Layer, name: str, value: Tensor) -> None:
        self.add(Store, [value], [], layer, name)

    def knows(self, layer: Layer) -> bool:
        return False

    def call(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any:
        """Inlines the method."""
        caller, self.owner = self.owner, layer
        try:
            return method.invoke(layer, arguments)
        finally:
            self.owner = caller


def checked_results(result: Any) -> list[Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    if not results or any(r is None or isinstance(r, tuple | list | dict) for r in results):
        raise SpecError(f"it returns {result!r}. Return a tensor, or a flat tuple of tensors.")
    return [as_tensor(result) for result in results]
