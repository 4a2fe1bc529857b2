"""The three tags of a field, and what a tagged array field accepts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from isolayer.spec.errors import SpecError
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import running
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.values import as_numpy

if TYPE_CHECKING:
    from isolayer.spec.tensor import Tensor

Role: TypeAlias = Literal["trainable", "buffer"]
_Child = TypeVar("_Child")
_TAG = "isolayer"


@dataclass(frozen=True)
class Tag:
    role: Role
    shape: str
    dtype: Any
    mask: str | None = None


@dataclass(frozen=True, eq=False)
class ArrayField:
    """An array field of one layer, with its shape worked out and its value checked."""

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: str
    initial: Initializer | NDArray[Any]
    mask: str | None


class ArrayAttribute:
    """Reads as a tensor inside a method, and elsewhere as the value that was declared."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type | None = None) -> Tensor:
        if layer is None:
            return self  # type: ignore[return-value]
        run, declared = running(), vars(layer)[self._name]
        return declared if run is None or declared is None else run.field(layer, self._name)

    def __set__(self, layer: Any, value: Any) -> None:
        vars(layer)[self._name] = value


class Trainable(ArrayAttribute):
    """The annotation of a `trainable` field."""


class Buffer(ArrayAttribute):
    """The annotation of a `buffer` field."""


def trainable(
    shape: str, *, default: Any = MISSING, mask: str | None = None, dtype: Any = float
) -> Any:
    """An array that moves with the model, is saved, and is changed by the optimiser.

    `mask` names a bool buffer: where that is false, this reads as 0 and gets gradient 0.
    """
    return _field(default, Tag("trainable", shape, dtype, mask))


def buffer(shape: str, *, default: Any = MISSING, dtype: Any = float) -> Any:
    """An array that moves with the model and is saved, but that no optimiser changes."""
    return _field(default, Tag("buffer", shape, dtype))


def static(*, default: Any = MISSING) -> Any:
    """A plain value that is part of the code."""
    return _field(default, None)


class child(Generic[_Child]):
    """Marks a method that derives a layer, or a list or dict of layers, from other fields."""

    def __init__(self, derive: Callable[[Any], _Child]) -> None:
        self._derive = derive
        self.__doc__ = derive.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Any, owner: type | None = None) -> _Child:
        if layer is None:
            return self  # type: ignore[return-value]
        # From now on the instance's own entry hides this descriptor.
        return vars(layer).setdefault(self._name, self._derive(layer))


def _field(default: Any, tag: Tag | None) -> Any:
    if type(default).__hash__ is None:
        return dataclasses.field(default_factory=lambda: default, metadata={_TAG: tag})
    return dataclasses.field(default=default, metadata={_TAG: tag})


def tag_of(field: dataclasses.Field[Any]) -> Tag | None:
    return field.metadata.get(_TAG)


def checked_initial(value: Any, shape: tuple[int, ...], dtype: str) -> Initializer | NDArray[Any]:
    """An initialiser as it is, or a private copy of an array."""
    if isinstance(value, Initializer):
        if not _holds(dtype, value.kind):
            raise SpecError(
                f"it has dtype {dtype}, but {value} gives {value.kind} values. "
                "Use init.zeros, init.ones or init.bernoulli(p), or change the dtype."
            )
        return value
    if callable(value):
        raise SpecError(
            "it was given a function. Give an array, or an initialiser such as "
            "init.glorot or init.normal(0.02)."
        )
    try:
        array = as_numpy(value)
    except (ValueError, TypeError) as error:
        raise SpecError(
            f"its value is no array of numbers ({error}). Give an initialiser, an array or None."
        ) from None
    if array.ndim == 0 and shape:
        raise SpecError(
            f"it should have shape {show(shape)}, but was given {value!r}, of shape []. Fill it "
            "with init.constant(value), or leave an optional field out with None."
        )
    if array.shape != shape:
        raise SpecError(
            f"it should have shape {show(shape)}, but was given shape {show(array.shape)}. "
            "Reshape or transpose the array, or change the sizes."
        )
    kind = dtypes.kind_of(array.dtype)
    is_zeros_and_ones = kind == dtypes.INT and np.isin(array, (0, 1)).all()
    if not _holds(dtype, str(kind)) and not is_zeros_and_ones:
        raise SpecError(
            f"it has dtype {dtype}, but was given {array.dtype} values. "
            f"Convert them first, for example with .astype({dtype})."
        )
    floats = np.float32 if kind == dtypes.FLOAT and array.itemsize <= 4 else np.float64
    copy = array.astype(floats if dtypes.is_float(dtype) else dtypes.as_numpy_dtype(dtype), "C")
    copy.flags.writeable = False
    return copy


def _holds(dtype: str, kind: str) -> bool:
    return dtypes.is_float(dtype) or kind in (dtypes.BOOL, dtype)
