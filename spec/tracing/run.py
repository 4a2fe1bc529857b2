"""What the tracer and the reference share: the rules of fields, calls and errors in a method."""

from __future__ import annotations

import difflib
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import Any, TypeAlias

from numpy.typing import NDArray

from isolayer.spec import ops
from isolayer.spec.errors import FRAMEWORKS, Line, SpecError, failing_line, located, package_of
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.shapes import TensorType, same_shape, show
from isolayer.spec.ir.sizes import Axes, Condition, Extent, Size
from isolayer.spec.ir.values import factors_of
from isolayer.spec.layer import Layer
from isolayer.spec.methods import Method
from isolayer.spec.ops import subscripts
from isolayer.spec.ops.fused_ops import FusedOp
from isolayer.spec.ops.loop_streams import LoopStream
from isolayer.spec.ops.record import Op, as_tensor
from isolayer.spec.structure import has_trainables, label, structure_of
from isolayer.spec.tensor import USE_OPS, Tensor
from isolayer.spec.writes import WriteLog

_NUMPY_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
Flat: TypeAlias = Callable[..., Sequence[Tensor]]  # from tensors to tensors


class Run(ABC):
    """One execution of a spec's code."""

    owner: Layer | None  # the layer whose method is running
    # The ops import tensors and sizes, so the operators of those reach the ops through their run.
    ops, subscripts = ops, subscripts
    evaluating: Set[Layer] = frozenset()  # the layers that are frozen in evaluation mode
    is_in_frozen = False  # whether a method of one of those is under way

    def __init__(self) -> None:
        self.writes = WriteLog()
        self.loop_stream: LoopStream | None = None

    @property
    @abstractmethod
    def training(self) -> bool: ...

    @abstractmethod
    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor: ...

    def draw(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        draw = self.loop_stream.draw if self.loop_stream else self.draw_for_owner
        return draw(op, operands, attributes, result)

    @contextmanager
    def drawing_from(self, stream: LoopStream) -> Iterator[None]:
        outer, self.loop_stream = self.loop_stream, stream
        try:
            yield
        finally:
            self.loop_stream = outer

    @abstractmethod
    def draw_for_owner(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], result: TensorType
    ) -> Tensor:
        """Applies a random op, at the position of the owner's stream."""

    @abstractmethod
    def fuse(self, op: FusedOp, arguments: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def scan(
        self, step: Flat, carries: Sequence[Tensor], sequences: Sequence[Tensor], reverse: bool
    ) -> list[Tensor]:
        """`step` takes the carries and a row of each sequence, and gives carries and rows."""

    @abstractmethod
    def cond(
        self, flag: Tensor, if_true: Flat, if_false: Flat, operands: Sequence[Tensor]
    ) -> list[Tensor]:
        """The branches take no arguments, but may use the operands."""

    @abstractmethod
    def while_loop(
        self, condition: Flat, step: Flat, state: Sequence[Tensor], max_steps: Extent | None
    ) -> list[Tensor]: ...

    @abstractmethod
    def associative_scan(
        self, combine: Flat, sequences: Sequence[Tensor], axis: int
    ) -> list[Tensor]:
        """`combine` is as in `graph.AssociativeScan`."""

    @abstractmethod
    def with_gradient(
        self, name: str, forward: Flat, backward: Flat, operands: Sequence[Tensor]
    ) -> Tensor:
        """The functions are as in `graph.CustomGradient`."""

    @abstractmethod
    def constant(self, array: NDArray[Any], type: TensorType) -> Tensor: ...

    @abstractmethod
    def require(self, condition: Condition, message: str) -> None: ...

    @abstractmethod
    def knows(self, layer: Layer) -> bool:
        """Whether this is the owner or one of its descendants."""

    @abstractmethod
    def call(self, layer: Layer, method: Method, arguments: dict[str, Any]) -> Any: ...

    @abstractmethod
    def load(self, layer: Layer, name: str, type: TensorType) -> Tensor: ...

    @abstractmethod
    def store(self, layer: Layer, name: str, value: Tensor) -> None: ...

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Around what the backward pass should compute again, which changes no value."""
        yield

    def suggest_name(self, tensor: Tensor, name: str) -> None:  # noqa: B027
        """For its variable in generated code."""

    def note_update(  # noqa: B027
        self, result: Tensor, base: Tensor, corner: Mapping[int, Any], values: Tensor
    ) -> None:
        """Says that `result` is a `graph.Update`, which a buffer could take in place."""

    @abstractmethod
    def distance(self, start: Tensor | Extent, stop: Tensor | Extent) -> Extent | None:
        """The length of a slice between int scalars. None if their values decide it."""

    @contextmanager
    def as_owner(self, layer: Layer) -> Iterator[None]:
        before = self.owner, self.is_in_frozen
        self.owner, self.is_in_frozen = layer, self.is_in_frozen or layer in self.evaluating
        try:
            yield
        finally:
            self.owner, self.is_in_frozen = before

    def evaluates(self, layer: Layer) -> bool:
        """A dropout that a frozen part shares with another is off only when the former calls it."""
        return layer in self.evaluating or (self.is_in_frozen and not has_trainables(layer))

    def mode_of(self, layer: Layer) -> bool:
        return not self.evaluates(layer) and self.training

    def field(self, layer: Layer, name: str) -> Tensor:
        if not self.knows(layer):
            raise SpecError(
                f"{type(layer).__name__}.{name} belongs to a layer that is not part of this one, "
                "so it would be neither saved nor trained. Hold that layer in a field, or "
                "derive it with @child."
            )
        field = structure_of(layer).arrays[name]
        tensor = self.load(layer, name, TensorType(field.shape, field.dtype))
        if (scale := structure_of(layer).tuning.scales.get(name)) is not None:
            a, b = (self.field(layer, factor) for factor in factors_of(name))
            tensor = self.adapted(tensor, a, b, scale)
            self.suggest_name(tensor, name)
        if field.mask:
            tensor = self.masked(name, tensor, self.field(layer, field.mask))
        tensor.field = layer, name
        return tensor

    def adapted(self, weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
        return weight + a @ (b if scale == 1 else b * scale)

    def masked(self, name: str, weight: Tensor, mask: Tensor) -> Tensor:
        return ops.where(mask, weight, 0)

    def assign(self, layer: Layer, name: str, value: Any) -> None:
        field = structure_of(layer).arrays[name]
        subject = f"{type(layer).__name__}.{name}"
        if field.role == "trainable":
            raise SpecError(
                f"{subject} cannot be assigned: it is trainable, so only the optimiser changes "
                "it. Tag it buffer to assign to it."
            )
        if layer is not self.owner:
            raise SpecError(f"{subject} can be assigned only by its own layer. Give that a method.")
        tensor = as_tensor(value)
        is_lossless = dtypes.is_float(field.dtype) or tensor.dtype in (dtypes.BOOL, field.dtype)
        if not same_shape(tensor.type.shape, field.shape) or not is_lossless:
            raise SpecError(
                f"{subject} is {field.dtype}{show(field.shape)}, but is assigned {tensor.type}. "
                "Reduce, reshape or convert the value first."
            )
        self.store(layer, name, ops.astype(tensor, field.dtype))

    def unpacked(self, axes: Axes, line: Line) -> tuple[Any, ...]:
        """The entries that a spec's code gets for `...` as it unpacks a shape."""
        return (axes,)

    def size_as_tensor(self, size: Size) -> Tensor:
        return as_tensor(size)


@contextmanager
def blamed(layer: Layer, path: str, method: str) -> Iterator[None]:
    """Turns whatever goes wrong in a method into an error that names the layer and the line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, SpecError) and error.located:
            raise
        places = ("at", failing_line(error)), ("made at", structure_of(layer).origin)
        found = located(f"{label(layer, path)}, in {method}", _explain(error), *places)
        raise found from None if isinstance(error, SpecError) else error


def _explain(error: Exception) -> str:
    if isinstance(error, SpecError):
        return str(error)
    if isinstance(error.__cause__, SpecError):  # NumPy puts its own error around ours
        return str(error.__cause__)
    if isinstance(error, RecursionError):
        return "its calls go too deep for Python. Give the recursion an end, or write a loop."
    text = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    packages = {package_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)}
    if (packages.intersection(FRAMEWORKS) and "Tensor" in str(error)) or Tensor.__module__ in text:
        return f"a framework's function was applied to a traced tensor. {USE_OPS} ({text})"
    if isinstance(error, AttributeError) and isinstance(error.obj, Tensor):
        fix = f"Write ops.{error.name}(x, ...)." if error.name in ops.__all__ else USE_OPS
        return f"a tensor has no attribute {error.name!r}. {fix}"
    if isinstance(error, AttributeError) and error.name == "assign":
        return "only a buffer can be assigned, and this is a static value. Tag the field buffer."
    for prefix, module in ("", ops), ("linalg.", ops.linalg), ("fft.", ops.fft):
        if isinstance(error, AttributeError) and error.obj is module:
            known = {n: n for n in ops.__all__} | {n: prefix + n for n in module.__all__}
            near = " ".join(known[n] for n in difflib.get_close_matches(str(error.name), known))
            return (
                f"there is no ops.{prefix}{error.name}{f' (near: {near})' * bool(near)}. "
                "Compose it from other ops, or add it with ops.primitive."
            )
    if isinstance(error, TypeError) and (keyword := re.search(r"argument '(dim|keepdim)'", text)):
        return f"{text}. ops follows NumPy: write {_NUMPY_KEYWORDS[keyword[1]]}=."
    return text
