"""Keeps an adapted weight in its three parts, wherever it feeds a product or a lookup.

`x @ (W + A @ B)` is recorded as `x @ W + (x @ A) @ B`, so neither the sum nor its gradient is ever
formed. The sum is recorded too, and is dropped if no other op reads it. This happens as a method is
traced, and so also inside branches and loops. The reference always takes the sum.
"""

import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from isolayer.spec import ops
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.graph import Value
from isolayer.spec.ir.shapes import TensorType
from isolayer.spec.ops.contractions import EINSUM
from isolayer.spec.ops.fused_ops import FUSED_OPS, FusedOp
from isolayer.spec.ops.indexing import GATHER, guarded
from isolayer.spec.ops.linalg import MATMUL
from isolayer.spec.ops.manipulation import MOVEAXIS, PERMUTE
from isolayer.spec.ops.record import ASTYPE, Op
from isolayer.spec.ops.slices import SLICE, axes_of
from isolayer.spec.tensor import Tensor
from isolayer.spec.tracing.recorder import Recorder

_GROUPED_MATMUL = FUSED_OPS["kernel grouped_matmul"]  # a user's kernel may have its name


class _Parts(NamedTuple):
    """`weight + a @ b * scale`. `b` is a matrix, and `a` has as many axes as the weight."""

    weight: Tensor
    a: Tensor
    b: Tensor
    scale: float

    def scaled(self, narrow: Tensor) -> Tensor:
        return narrow if self.scale == 1 else narrow * self.scale

    def widened(self, narrow: Tensor) -> Tensor:
        """The adapter's share of a result, from what `a` gives in place of the weight."""
        return self.scaled(narrow) @ self.b

    def is_last(self, axis: int) -> bool:
        return (axis + 1) % len(self.weight.shape) == 0


class FactoringRecorder(Recorder):
    def __init__(self, *, training: bool = False) -> None:
        super().__init__(training=training)
        self._sums: dict[Value, _Parts] = {}

    def adapted(self, weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        total = super().adapted(weight, a, b, scale)
        self._sums[total.value] = _Parts(weight, a, b, scale)
        return total

    def _parts(self, x: object) -> _Parts | None:
        return self._sums.get(x.value) if isinstance(x, Tensor) else None

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        if not (self._sums and any(map(self._parts, operands))):
            return super().apply(op, operands, attributes, result)
        if (factored := self._factored(op, operands, attributes)) is not None:
            return factored
        total, parts = super().apply(op, operands, attributes, result), self._parts(operands[0])
        if parts and (view := _view(parts, op, attributes)):
            self._sums[total.value] = view
        return total

    def _factored(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]
    ) -> Tensor | None:
        first, last = self._parts(operands[0]), self._parts(operands[-1])
        if op is MATMUL and last:
            return operands[0] @ last.weight + last.widened(operands[0] @ last.a)
        if op is MATMUL and first:
            return first.weight @ operands[1] + first.a @ first.scaled(first.b @ operands[1])
        if op is GATHER and first and not first.is_last(attributes["axis"]):
            rows, narrow = (op(x, operands[1], **attributes) for x in (first.weight, first.a))
            return rows + first.widened(narrow)
        if op is SLICE and first and (cut := _slice(first, attributes["index"])):
            if len(cut.weight.shape) == 1:
                return cut.weight + cut.widened(cut.a)
            return self.adapted(*cut)
        if op is EINSUM and (parts := last or first):
            terms, _, output = attributes["equation"].partition("->")
            other, own = terms.split(",")[:: 1 if last else -1]
            return _einsum(other, own, output, operands[0 if last else 1], parts)
        return None

    def fuse(self, op: FusedOp, arguments: Mapping[str, Any]) -> Any:
        if self._sums and (factored := self._factored_fused(op, arguments)) is not None:
            return factored
        sums, self._sums = self._sums, {}  # its body may use only its own arguments
        try:
            return super().fuse(op, arguments)
        finally:
            self._sums = sums

    def _factored_fused(self, op: FusedOp, arguments: Mapping[str, Any]) -> Tensor | None:
        def but(**changed: object) -> Tensor:
            return self.fuse(op, {**arguments, **changed})

        if op.name == "linear" and (parts := self._parts(arguments["weight"])):
            return but(weight=parts.weight) + parts.widened(arguments["x"] @ parts.a)
        # What is out of range must add 0 and not NaN, which would reach the gradient of `b`.
        if op.name == "take_or_fill" and (parts := self._parts(arguments["x"])):
            if parts.is_last(arguments["axis"]):
                return None
            return but(x=parts.weight) + parts.widened(but(x=parts.a, fill=0.0))
        if op is _GROUPED_MATMUL and (parts := self._parts(arguments["weights"])):
            _, is_valid = guarded(arguments["ids"], parts.a.shape[0])
            narrow = ops.where(is_valid[..., None], but(weights=parts.a), 0)
            return but(weights=parts.weight) + parts.widened(narrow)
        return None


def _view(parts: _Parts, op: Op, attributes: Mapping[str, Any]) -> _Parts | None:
    """The parts of the result of a cast or a transposition."""
    weight, a, b, scale = parts
    is_matrix = len(weight.shape) == 2
    if op is ASTYPE and dtypes.is_float(attributes["dtype"]):
        return _Parts(op(weight, **attributes), op(a, **attributes), op(b, **attributes), scale)
    if is_matrix and (
        (op is MOVEAXIS and (attributes["source"] - attributes["destination"]) % 2)
        or (op is PERMUTE and attributes["axes"][0] % 2)
    ):
        return _Parts(weight.T, b.T, a.T, scale)
    return None


def _slice(parts: _Parts, index: Sequence[Any]) -> _Parts | None:
    weight, a, b, scale = parts
    key: list[Any] = [slice(None)] * len(weight.shape)
    for entry, axis in zip(index, axes_of(index), strict=True):
        if entry is None:
            return None
        if axis is not None:
            key[axis] = entry
    *rows, columns = key
    if not isinstance(columns, slice):
        return None
    return _Parts(weight[(*key,)], a[(*rows,)], b[:, columns], scale)


def _einsum(other: str, own: str, output: str, x: Tensor, parts: _Parts) -> Tensor | None:
    """`own` names the weight's axes, and `other` those of `x`."""
    free = [letter for letter in string.ascii_letters if letter not in other + own]
    if own.endswith("...") or not free:
        return None
    column, rank = own[-1], free[0]
    if (column in other) == (column in output):  # it is neither summed with x, nor handed on
        return None
    inner = own.replace(column, rank)
    if column in output:
        shared = output.replace(column, rank)
        narrow = parts.scaled(ops.einsum(f"{other},{inner}->{shared}", x, parts.a))
        change = ops.einsum(f"{shared},{rank}{column}->{output}", narrow, parts.b)
    else:
        shared = other.replace(column, rank)
        narrow = parts.scaled(ops.einsum(f"{other},{rank}{column}->{shared}", x, parts.b))
        change = ops.einsum(f"{shared},{inner}->{output}", narrow, parts.a)
    return ops.einsum(f"{other},{own}->{output}", x, parts.weight) + change
