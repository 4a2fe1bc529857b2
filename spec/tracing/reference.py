"""The reference: a spec's own code, run directly on float64 NumPy and not through the graph."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isolayer.spec import ops
from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes, streams
from isolayer.spec.ir.context import entered
from isolayer.spec.ir.nests import flatten
from isolayer.spec.ir.prefixes import Joins, prefixes
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ir.sizes import Condition, Extent
from isolayer.spec.ir.values import join
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.record import ASTYPE, Op, as_tensor
from isolayer.spec.passes.mixed_precision import WITH_BIAS, is_product
from isolayer.spec.structure import evaluating_layers, first_paths, path_to, statics_of
from isolayer.spec.tensor import Tensor
from isolayer.spec.tracing.calls import checked_call, flat_results
from isolayer.spec.tracing.run import Flat, Run, blamed


def in_reference_dtype(array: Any, dtype: str) -> NDArray[Any]:
    return np.asarray(array, np.float64 if dtypes.is_float(dtype) else dtypes.as_numpy_dtype(dtype))


@functools.cache
def _decision(unused: int) -> Op:
    """Hands a result on while the flag is as it was. Further operands get a gradient of 0."""

    def handed_on(y: Any, flag: Any, *others: Any, taken: bool) -> Any:
        return y if flag == taken or y.dtype.kind != "f" else y + np.nan

    def zeros(at: int, g: Any, y: Any, *primals: Any, taken: bool) -> Any:
        return np.zeros(primals[at].shape)

    return Op(
        "branch",
        dict.fromkeys(map(str, range(unused + 2)), "as_given"),
        lambda y, *others, taken: y,
        handed_on,
        (lambda g, *_, taken: g, None, *(functools.partial(zeros, 2 + i) for i in range(unused))),
        rounding="exact",
        is_listed=False,
    )


def _alternate(a: Tensor, b: Tensor, axis: int) -> Tensor:
    at = axis % len(a.shape)
    return ops.stack([a, b], at + 1).reshape(*a.shape[:at], 2 * a.shape[at], *a.shape[at + 1 :])


def _in_model_float(product: Tensor) -> Tensor:
    """It is held in float64, so only a cast to its own dtype rounds it."""
    return ASTYPE(ASTYPE(product, dtype=product.type.dtype), dtype=dtypes.FLOAT)


class Reference(Run):
    """Reads fields and streams from `arrays`, by path, and writes their new values back to it."""

    most_turns: int | None = None  # of a loop that has no bound of its own

    def __init__(
        self,
        root: Layer,
        arrays: MutableMapping[str, NDArray[Any]],
        *,
        training: bool,
        compute: str | None = None,
    ) -> None:
        super().__init__()
        self.owner = root
        self.paths = first_paths(root)
        self.evaluating = evaluating_layers(root)
        self.arrays = arrays
        self._root = root
        self._training, self._compute = training, compute
        self._has_streams = any(path.endswith(streams.STREAM) for path in arrays)
        self._is_rehearsing = False

    def run(self, method: str, arguments: Mapping[str, Any]) -> Any:
        """Runs a method of the root on nests of arrays, numbers and Nones; returns Tensors."""
        with entered(self), np.errstate(all="ignore"):
            inputs = {name: self._argument(name, given) for name, given in arguments.items()}
            return self.call(self._root, getattr(type(self._root), method), inputs)

    def _argument(self, name: str, given: Any) -> Any:
        if isinstance(given, float):
            return as_tensor(given)
        leaves, nest = flatten(given)
        return nest.filled(
            self.input(join(name, path), x).handle() if isinstance(x, np.ndarray) else x
            for path, x in zip(nest.paths(), leaves, strict=True)
        )

    def input(self, name: str, array: NDArray[Any]) -> Tensor:
        return self.constant(array, TensorType(array.shape, str(dtypes.kind_of(array.dtype))))

    @property
    def training(self) -> bool:
        return self._training

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        if rounded := self._in_compute_dtype(op, operands):
            return _in_model_float(op(*rounded, **attributes))
        return self.evaluate(op, operands, attributes, result)

    def evaluate(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        values = [x.value if isinstance(x, Tensor) else x for x in operands]
        return self.constant(op.numpy(*values, **attributes), result)

    def _in_compute_dtype(self, op: Op | FusedOp, operands: Sequence[Any]) -> list[Any] | None:
        types = (x.type for x in operands if isinstance(x, Tensor))
        if not (self._compute and is_product(op, types)):
            return None
        return [
            ASTYPE(x, dtype=self._compute)
            if isinstance(x, Tensor) and x.dtype == dtypes.FLOAT
            else x
            for x in operands
        ]

    def draw_for_owner(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        assert self.owner
        path = join(self.paths[self.owner], streams.STREAM)
        position = self.arrays[path]
        self.arrays[path] = streams.Words().wrap(position + streams.ONE_DRAW)
        uniform = functools.partial(streams.uniform, position)
        return self.apply(op, operands, {**attributes, "uniform": uniform}, result)

    def distance(self, start: Tensor | Extent, stop: Tensor | Extent) -> Extent:
        first, last = (as_tensor(x).value for x in (start, stop))
        return int(np.subtract(last, first))

    def fuse(self, op: FusedOp, arguments: Mapping[str, Any]) -> Any:
        if rounded := self._in_compute_dtype(op, [*arguments.values()]):
            given = dict(zip(arguments, rounded, strict=True))
            return _in_model_float(self.fuse(op, given))
        compute, self._compute = self._compute, self._compute if op.name in WITH_BIAS else None
        try:
            return op.composed(**arguments)
        finally:
            self._compute = compute

    def scan(
        self, step: Flat, carries: Sequence[Tensor], sequences: Sequence[Tensor], reverse: bool
    ) -> list[Tensor]:
        count, order = len(carries), -1 if reverse else 1
        if not len(sequences[0]):  # one turn on zeros shows the shapes of the rows
            blanks = [ops.zeros(x.shape[1:], x.dtype) for x in sequences]
            rows = self._rehearsed(step, *carries, *blanks)[count:]
            return [*carries, *(ops.zeros((0, *y.shape), y.dtype) for y in rows)]
        turns = []
        for index in range(len(sequences[0]))[::order]:
            results = step(*carries, *(x[index].handle() for x in sequences))
            carries = results[:count]
            turns.append(results[count:])
        return [*carries, *(ops.stack(rows[::order]) for rows in zip(*turns, strict=True))]

    def cond(
        self, flag: Tensor, if_true: Flat, if_false: Flat, operands: Sequence[Tensor]
    ) -> list[Tensor]:
        taken, other = (if_true, if_false) if flag.value else (if_false, if_true)
        results = taken()
        if self._has_streams:
            self._rehearsed(other)
        return self._decided(results, flag, operands)

    def while_loop(
        self, condition: Flat, step: Flat, state: Sequence[Tensor], max_steps: Extent | None
    ) -> list[Tensor]:
        if self._has_streams:
            self._rehearsed(step, *state)
        for done in itertools.count():
            if done == max_steps or self._is_rehearsing:
                break
            if max_steps is None and done == self.most_turns:
                raise SpecError(
                    f"ops.while_loop has not ended after {done:,} steps, and might never end on "
                    "such inputs. Give it max_steps."
                )
            [flag] = condition(*state)
            state = self._decided(state, flag)
            if not flag.value:
                break
            state = step(*state)
        return [*state]

    def _rehearsed(self, function: Flat, *tensors: Tensor) -> Sequence[Tensor]:
        """Runs code that the model would not, to learn its shapes and whether it needs a key."""
        was_rehearsing, self._is_rehearsing = self._is_rehearsing, True
        try:
            return function(*tensors)
        finally:
            self._is_rehearsing = was_rehearsing

    def _decided(
        self, results: Sequence[Tensor], flag: Tensor, unused: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """The same values, which a replay with other numbers can see to depend on the flag."""
        decision, taken = _decision(len(unused)), {"taken": bool(flag.value)}
        return [self.apply(decision, [y, flag, *unused], taken, y.type) for y in results]

    def associative_scan(
        self, combine: Flat, sequences: Sequence[Tensor], axis: int
    ) -> list[Tensor]:
        return [*prefixes(combine, sequences, axis, Joins(ops.concat, _alternate))]

    def with_gradient(
        self, name: str, forward: Flat, backward: Flat, operands: Sequence[Tensor]
    ) -> Tensor:
        [result] = forward(*(x.handle() for x in operands))
        types, compute = [result.type, result.type, *(x.type for x in operands)], self._compute

        def pullback(position: int, upstream: Any, y: Any, _: Any, *arrays: Any) -> Any:
            run = Reference(self._root, self.arrays, training=self._training, compute=compute)
            with entered(run):
                return backward(*map(run.constant, (upstream, y, *arrays), types))[position].value

        # An op that hands the result on, and sends its gradient to the operands by the rule.
        rule = Op(
            name,
            dict.fromkeys(map(str, range(len(operands) + 1)), "any"),
            lambda result, *operands: result,
            lambda result, *arrays: result,
            (None, *(functools.partial(pullback, i) for i in range(len(operands)))),
            rounding="exact",
            is_listed=False,
        )
        return self.apply(rule, [result, *operands], {}, result.type)

    def constant(self, array: NDArray[Any], type: TensorType) -> Tensor:
        value = in_reference_dtype(array, type.dtype)
        assert value.shape == type.shape, f"a shape rule gave {type}, but NumPy {value.shape}"
        return Tensor(self, type, value)

    def require(self, condition: Condition, message: str) -> None:
        raise AssertionError(f"the reference has only real sizes, but was asked about {condition}")

    def knows(self, layer: Layer) -> bool:
        return layer in self.paths

    def call(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any:
        with self.as_owner(layer), blamed(layer, self.paths[layer], method.name):
            if method.shapes is not None:
                arguments = checked_call(method.parameters(layer, statics_of(layer)), arguments)
            result = method.invoke(layer, arguments)
            if method.shapes is not None or layer is self._root:
                results, nest = flat_results(result)
                result = nest.filled(results)
        return result

    def load(self, layer: Layer, name: str, type: TensorType) -> Tensor:
        return self.constant(self.arrays[path_to(layer, self.paths[layer], name)], type)

    def store(self, layer: Layer, name: str, value: Tensor) -> None:
        self.arrays[path_to(layer, self.paths[layer], name)] = np.array(value.value)
