"""Records one execution of one method as a graph."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from numpy.typing import NDArray

from isolayer.spec.capacity import check_size
from isolayer.spec.errors import Line, SpecError, current_line, is_users
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import entered
from isolayer.spec.ir.entries import is_group
from isolayer.spec.ir.graph import (
    Apply,
    AssociativeScan,
    Boundary,
    Call,
    Cond,
    Constant,
    CustomGradient,
    Draw,
    Fused,
    Graph,
    Load,
    Node,
    Requirement,
    Scan,
    Store,
    Update,
    Value,
    While,
)
from isolayer.spec.ir.shapes import TensorType, around, with_padding
from isolayer.spec.ir.sizes import Axes, Condition, Dim, Extent, IntArgument, Rank, Size, same
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method, Parameter
from isolayer.spec.ops.complex_tensor import Complex
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.loop_streams import NO_STREAM
from isolayer.spec.ops.record import Op, as_tensor
from isolayer.spec.passes.simplification import drop_dead_nodes, simplify
from isolayer.spec.tensor import Tensor
from isolayer.spec.tracing.calls import flat_results
from isolayer.spec.tracing.distances import distance, is_linear
from isolayer.spec.tracing.run import Flat, Run


class Recorder(Run):
    """Records ops. It knows no layers, so by itself it serves plain functions only."""

    owner: Layer | None = None

    def __init__(self, *, training: bool = False) -> None:
        super().__init__()
        self.graph = Graph()
        self._training, self._own_ops, self._combines = training, 0, 0
        self._code: CodeType | None = None
        self._fields: dict[tuple[Layer, str], Tensor] = {}
        self._least_ranks: dict[str, int] = {}
        self._linear: dict[Value, Apply] = {}  # the arithmetic that may give a slice's bounds
        self._target = self.graph  # where nodes go: this, or a body inside it
        self._out_of_scope: set[Value] = set()
        self._fused_files: set[str] = set()  # their variables lend their names too
        self.unpacked_at: dict[Axes, Line] = {}
        self.padded: Axes | None = None  # the `...` that unpacks to more entries in this trace

    def record(
        self,
        function: Callable[..., Any],
        invoke: Callable[[dict[str, Any]], Any],
        parameters: Sequence[Parameter],
        absent: frozenset[str] = frozenset(),
    ) -> Graph:
        """Calls `invoke` on symbolic arguments. Names come from the variables of `function`."""
        self._code = getattr(function, "__code__", None)
        if self._code and self.owner is None:  # a plain form, which may have helpers
            self._fused_files.add(self._code.co_filename)
        names: dict[str, Any] = {}
        arguments = {
            parameter.name: None if parameter.name in absent else self._input(parameter, names)
            for parameter in parameters
        }
        for name, size in names.items():
            if isinstance(size, Size) and size.atom:
                self.graph.size_names[size.atom] = name
        with entered(self):
            results, self.graph.nest = flat_results(invoke(arguments))
            self.graph.returns_tuple = not self.graph.nest.is_leaf
            self.graph.results = self._values(results)
            simplify(self.graph)
        return self.graph

    def unpacked(self, axes: Axes, line: Line) -> tuple[Any, ...]:
        self.unpacked_at.setdefault(axes, line)
        return with_padding(axes) if axes == self.padded else (axes,)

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
        node = kind(self._values(operands), tuple(map(Value, types)), current_line(), *details)
        if node.has_effect:
            if self._target is not self.graph:
                raise SpecError(
                    "a branch, the step of a loop, a kernel, and a function with its own "
                    "gradient, cannot assign a buffer. Return the new value, and assign it outside."
                )
            self.graph.has_effect = True
        if node.may_have_effect:
            self._fields.clear()
        self._target.nodes.append(node)
        self._own_ops += 1
        self.graph.ops_run += 1 + (node.graph.ops_run if isinstance(node, Call) else 0)
        check_size(self._own_ops, self.graph.ops_run)
        return [Tensor(self, value.type, value) for value in node.outputs]

    def _values(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        values = tuple(x.value if isinstance(x, Tensor) else x for x in operands)
        if any(isinstance(x, Value) and x in self._out_of_scope for x in values):
            raise SpecError(
                "a tensor was kept from inside a branch, the step of a loop, or a function with "
                "its own gradient. Return it from there instead."
            )
        return values

    @contextmanager
    def _recording_into(self, graph: Graph) -> Iterator[None]:
        outer, self._target = self._target, graph
        try:
            yield
        finally:
            self._target = outer

    def _body(self, function: Flat, types: Sequence[TensorType]) -> Graph:
        body = Graph({str(index): Value(type) for index, type in enumerate(types)})
        with self._recording_into(body):
            results = function(*(Tensor(self, x.type, x) for x in body.inputs.values()))
            body.results, body.returns_tuple = self._values(results), True
        self._out_of_scope |= body.own_values()
        simplify(body)
        return body

    def fuse(self, op: FusedOp, arguments: Mapping[str, Any]) -> Any:
        self._learn_names()
        if code := getattr(inspect.unwrap(op.composed), "__code__", None):
            self._fused_files.add(code.co_filename)
        body = Graph()
        with self._recording_into(body), self.drawing_from(NO_STREAM):
            result = op.composed(**arguments)
        body.returns_tuple = isinstance(result, tuple)
        body.results = self._values(checked_results(result))
        (drop_dead_nodes if op.is_finite else simplify)(body)
        given = dict(zip(arguments, self._values(list(arguments.values())), strict=True))
        inputs = tuple(x for x in given.values() if isinstance(x, Value))
        if op.kernel and not op.patterns:
            inputs += self._constants_of_kernel(op.name, body, inputs)
        self._target.nodes.append(Fused(inputs, body.results, current_line(), op, given, body))
        return result

    def _constants_of_kernel(
        self, name: str, body: Graph, arguments: tuple[Value, ...]
    ) -> tuple[Value, ...]:
        """They are all that its function may use beside its arguments."""
        constants = {node.outputs[0] for node in self.graph.nodes if isinstance(node, Constant)}
        if {*body.results} - body.own_values() or len({*body.results}) < len(body.results):
            raise SpecError(
                f"the {name} returns an argument, a constant or one tensor twice. Return only what "
                "it computes."
            )
        outer = [x for x in body.outer_values() if x not in arguments]
        if not {*outer} <= constants or any(isinstance(node, Call) for node in body.all_nodes()):
            raise SpecError(
                f"the {name} uses a tensor, a field or a layer from outside, which its parts would "
                "not get. Pass each tensor as an argument."
            )
        return tuple(outer)

    def scan(
        self, step: Flat, carries: Sequence[Tensor], sequences: Sequence[Tensor], reverse: bool
    ) -> list[Tensor]:
        rows = [TensorType(around(x.type.shape, 0)[2], x.type.dtype) for x in sequences]
        types = [carry.type for carry in carries]
        body, length = self._body(step, [*types, *rows]), sequences[0].shape[0]
        for row in body.results[len(carries) :]:
            types.append(TensorType((length, *row.type.shape), row.type.dtype))
        inputs = [*carries, *sequences, *body.outer_values()]
        return self.add(Scan, inputs, types, body, len(carries), reverse)

    def cond(
        self, flag: Tensor, if_true: Flat, if_false: Flat, operands: Sequence[Tensor]
    ) -> list[Tensor]:
        branches = self._body(if_true, []), self._body(if_false, [])
        types = [y.type for y in branches[0].results]
        return self.add(Cond, [flag, *_used_by(*branches)], types, *branches)

    def while_loop(
        self, condition: Flat, step: Flat, state: Sequence[Tensor], max_steps: Extent | None
    ) -> list[Tensor]:
        types = [x.type for x in state]
        test, body = self._body(condition, types), self._body(step, types)
        test.returns_tuple = False
        inputs = [*state, *_used_by(test, body)]
        return self.add(While, inputs, types, body, len(state), test, max_steps)

    def associative_scan(
        self, combine: Flat, sequences: Sequence[Tensor], axis: int
    ) -> list[Tensor]:
        self._combines += 1
        argument = f"<pairs {self._combines}>"  # which no parameter can be called
        length, types = Size.of(Dim(argument, axis)), []
        for x in sequences:
            before, _, after = around(x.type.shape, axis)
            types.append(TensorType((*before, length, *after), x.type.dtype))
        body = self._body(combine, types * 2)
        for each in [r for r in self.graph.requirements if argument in repr(r.condition)]:
            self.graph.requirements.remove(each)
            if repr(each.condition) not in (repr(length >= 1), repr(length >= 0)):
                raise SpecError(
                    f"ops.associative_scan: `combine` must take any number of pairs along axis "
                    f"{axis}, and treat each by itself. Scan what it reads along that axis too. "
                    f"({each.message})"
                )
        results = [x.type for x in sequences]
        return self.add(
            AssociativeScan, [*sequences, *_used_by(body)], results, body, axis, argument
        )

    def with_gradient(
        self, name: str, forward: Flat, backward: Flat, operands: Sequence[Tensor]
    ) -> Tensor:
        types = [x.type for x in operands]
        with self.drawing_from(NO_STREAM):
            ahead = self._body(forward, types)
            result, ahead.returns_tuple = ahead.results[0].type, False
            back = self._body(backward, [result, result, *types])
        used = _used_by(ahead, back)
        constants = {node.outputs[0] for node in self.graph.nodes if isinstance(node, Constant)}
        if any(dtypes.is_float(x.type.dtype) and x not in constants for x in used):
            raise SpecError(
                f"{name} has its own gradient, but uses a tensor or field from outside, which "
                "would get none. Pass that as an argument."
            )
        return self.add(CustomGradient, [*operands, *used], [result], name, ahead, back)[0]

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        # What may not draw, such as a kernel, has its own way with gradients too.
        nodes = [] if self.owner is None or self.loop_stream is NO_STREAM else self._target.nodes
        nodes.append(Boundary((), (), current_line(), opens=True))
        try:
            yield
        finally:
            nodes.append(Boundary((), (), current_line(), opens=False))

    def suggest_name(self, tensor: Tensor, name: str) -> None:
        tensor.value.name = tensor.value.name or name

    def _learn_names(self) -> None:
        """Gives values the names of the variables that hold them, the method's own first."""
        frames: list[tuple[FrameType, tuple[str, ...]]] = []
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is self._code or is_users(frame):
                frames.append((frame, ()))
            elif frame.f_code.co_filename in self._fused_files:
                frames.append((frame, _parameters(frame)))
            if frame.f_code is self._code:
                break
        for frame, unwanted in reversed(frames):
            for name, held in frame.f_locals.items():
                if isinstance(held, Complex):
                    if held.run is self and name not in unwanted:
                        held.lend_name(name)
                elif isinstance(held, Tensor) and held.run is self and name not in unwanted:
                    held.value.name = held.value.name or name
                elif isinstance(held, Size) and held.atom:
                    self.graph.size_names.setdefault(held.atom, name)

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        [tensor] = self.add(Apply, operands, [result], op, attributes)
        if isinstance(node := self._target.nodes[-1], Apply) and is_linear(node):
            self._linear[tensor.value] = node
        return tensor

    def distance(self, start: Tensor | Extent, stop: Tensor | Extent) -> Extent | None:
        first, last = self._values([start, stop])
        return distance(first, last, self._linear)

    def note_update(
        self, result: Tensor, base: Tensor, corner: Mapping[int, Any], values: Tensor
    ) -> None:
        if isinstance(result, Complex):  # which no buffer is
            return
        is_new = result.value is not base.value and result.value is not values.value
        if corner and is_new and all(isinstance(size, int) for size in base.type.shape):
            starts = zip(corner, self._values([*corner.values()]), strict=True)
            by_axis = {axis % base.ndim: start for axis, start in starts}
            result.value.update = Update(base.value, by_axis, values.value)

    def draw_for_owner(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        return self.add(Draw, operands, [result], op, attributes, self.owner)[0]

    def constant(self, array: NDArray[Any], type: TensorType) -> Tensor:
        with self._recording_into(self.graph):
            return self.add(Constant, [], [type], array)[0]

    def require(self, condition: Condition, message: str) -> None:
        self._learn_names()
        left, right = condition.left, condition.right
        atom = left.atom if isinstance(left, Size) else None
        if isinstance(atom, Rank) and condition.relation == ">=" and isinstance(right, int):
            if self._least_ranks.get(atom.argument, 0) >= right:
                return
            self._least_ranks[atom.argument] = right
            self.graph.requirements = [
                weaker
                for weaker in self.graph.requirements
                if not (same(weaker.condition.left, left) and weaker.condition.relation == ">=")
                or not isinstance(weaker.condition.right, int)
            ]
        for known, _ in self.graph.requirements:
            is_symmetric = known.relation in ("==", "!=")
            gaps = [left - right, right - left] if is_symmetric else [left - right]
            is_alike = known.relation == condition.relation
            if is_alike and any(same(known.left - known.right, gap) for gap in gaps):
                return
        self.graph.requirements.append(Requirement(condition, message))

    def field(self, layer: Layer, name: str) -> Tensor:
        if (layer, name) not in self._fields:
            with self._recording_into(self.graph):  # once, and not in each turn of a loop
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
        with self.as_owner(layer):
            return method.invoke(layer, arguments)


def _used_by(*bodies: Graph) -> list[Value]:
    return [*dict.fromkeys(x for body in bodies for x in body.outer_values())]


def _parameters(frame: FrameType) -> tuple[str, ...]:
    return frame.f_code.co_varnames[: frame.f_code.co_argcount]


def checked_results(result: Any) -> list[Tensor]:
    results = result if isinstance(result, tuple) else (result,)
    if not results or any(r is None or isinstance(r, tuple | list | dict) for r in results):
        raise SpecError(f"it returns {result!r}. Return a tensor, or a flat tuple of tensors.")
    return [as_tensor(result) for result in results]


def fused_again(node: Fused, arguments: dict[str, Any]) -> Fused:
    """The same fused op, recorded for arguments of other types."""
    recorder = Recorder()
    given = {
        k: Tensor(recorder, x.type, x) if isinstance(x, Value) else x for k, x in arguments.items()
    }
    with entered(recorder):
        recorder.fuse(node.op, given)
    fused = recorder.graph.nodes[-1]
    assert isinstance(fused, Fused)
    for each in [fused, *fused.bodies[0].nodes]:
        each.line = node.line
    return fused
