"""The three tags of a field, and what a tagged array field accepts."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from isolayer.spec.errors import SpecError
from isolayer.spec.initializer import Initializer
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import running
from isolayer.spec.ir.shapes import show
from isolayer.spec.ir.values import Array, as_numpy

if TYPE_CHECKING:
    from isolayer.spec.layer import Layer
    from isolayer.spec.tensor import Tensor

Role: TypeAlias = Literal["trainable", "buffer"]
_Child = TypeVar("_Child")
_TAG = "isolayer"
EDITS = "_isolayer_edits"  # where an edited layer keeps its `Edits`


@dataclass(frozen=True)
class Tag:
    role: Role
    shape: str
    dtype: DTypeLike
    mask: str | None = None
    saved: bool = True


@dataclass(frozen=True, eq=False)
class ArrayField:
    """An array field of one layer, with its shape worked out and its value checked."""

    name: str
    role: Role
    shape: tuple[int, ...]
    dtype: str
    initial: Initializer | Array
    mask: str | None
    saved: bool = True


class ArrayAttribute:
    """Reads as a tensor inside a method, and elsewhere as the value that was declared."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Tensor:
        if layer is None:
            return self  # type: ignore[return-value]
        run, declared = running(), vars(layer)[self._name]
        return declared if run is None or declared is None else run.field(layer, self._name)

    def __set__(self, layer: Layer, value: Any) -> None:
        vars(layer)[self._name] = value


class Trainable(ArrayAttribute):
    """The type annotation of a `trainable` field, which reads as a `Tensor` inside a method.

    >>> class Gain(Layer):
    ...     gain: Trainable = trainable("", default=3.0)
    ...
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> lower(Gain(), "numpy")([1, 2])
    array([3., 6.])
    """


class Buffer(ArrayAttribute):
    """The type annotation of a `buffer` field, which reads as a `Tensor` inside a method.

    >>> class Centre(Layer):
    ...     mean: Buffer = buffer("2")
    ...
    ...     def forward(self, x):
    ...         return x - self.mean
    >>> lower(Centre(mean=[1, 1]), "numpy")([3, 4])
    array([2., 3.])
    """


def trainable(
    shape: str, *, default: object = MISSING, mask: str | None = None, dtype: DTypeLike = float
) -> Any:
    """Declares an array that the optimiser changes, like an `nn.Parameter`.

    It moves with the model, and is saved. `shape` names static fields, and `default` is an
    initialiser or an array. `mask` names a bool buffer: where that is false, this array reads as 0
    and gets gradient 0.

    >>> class Project(Layer):
    ...     n: int = static()
    ...     weight: Trainable = trainable("n 2*n", default=init.glorot)
    ...
    ...     def forward(self, x):
    ...         return x @ self.weight
    >>> lower(Project(3), "numpy").weight.shape
    (3, 6)
    """
    return _field(default, Tag("trainable", shape, dtype, mask))


def buffer(
    shape: str, *, default: object = MISSING, dtype: DTypeLike = float, saved: bool = True
) -> Any:
    """Declares an array that no optimiser changes, like `register_buffer`.

    It moves with the model, and is saved. A method changes it with `assign`. With `saved=False`, as
    for a cache, checkpoints leave it out, and loading one leaves it as it is.

    >>> class Count(Layer):
    ...     rows: Buffer = buffer("", dtype=int, default=0)
    ...
    ...     @shaped("batch")
    ...     def forward(self, x):
    ...         self.rows.assign(self.rows + x.shape[0])
    ...         return x
    >>> model = lower(Count(), "numpy")
    >>> model([5, 6, 7]), model.rows
    (array([5., 6., 7.]), array(3))
    """
    if not isinstance(saved, bool):
        raise SpecError(f"buffer got saved={saved!r}. Give True or False.")
    return _field(default, Tag("buffer", shape, dtype, saved=saved))


def static(*, default: object = MISSING) -> Any:
    """Declares a plain value, such as a size or a flag, that is fixed when the model is built.

    >>> class Power(Layer):
    ...     exponent: int = static(default=2)
    ...
    ...     def forward(self, x):
    ...         return x**self.exponent
    >>> lower(Power(exponent=3), "numpy")([1, 2])
    array([1., 8.])
    """
    return _field(default, None)


class child(Generic[_Child]):
    """Makes a sub-layer from other fields, as you would in an `nn.Module`'s `__init__`.

    The method runs once, and returns a layer, or a list or dict of layers.

    >>> class Head(Layer):
    ...     n: int = static()
    ...
    ...     @child
    ...     def dense(self):
    ...         return layers.Dense(self.n, 10)
    >>> Head(4).dense
    Dense(n_in=4, n_out=10, activation=None)
    """

    def __init__(self, derive: Callable[[Any], _Child]) -> None:
        self._derive = derive
        self.__doc__ = derive.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, layer: Layer | None, owner: type | None = None) -> _Child:
        if layer is None:
            return self  # type: ignore[return-value]
        derived = self._derive(layer)
        if EDITS in vars(layer):
            derived = vars(layer)[EDITS].applied(self._name, derived)
        # From now on the instance's own entry hides this descriptor.
        return vars(layer).setdefault(self._name, derived)


def _field(default: object, tag: Tag | None) -> Any:
    if type(default).__hash__ is None:
        return dataclasses.field(default_factory=lambda: default, metadata={_TAG: tag})
    return dataclasses.field(default=default, metadata={_TAG: tag})


def tag_of(field: dataclasses.Field[Any]) -> Tag | None:
    return field.metadata.get(_TAG)


def checked_initial(value: object, shape: tuple[int, ...], dtype: str) -> Initializer | Array:
    """An initialiser as it is, or a private copy of an array."""
    if isinstance(value, Initializer):
        if not _holds(dtype, _kind_drawn(value.name, *value.arguments)):
            raise SpecError(
                f"it has dtype {dtype}, but {value} gives {value.kind} values. "
                "Use init.zeros, init.ones or init.bernoulli(p), or change the dtype."
            )
        return value
    if callable(value):
        value = _computed(value, shape)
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


def _computed(function: Callable[..., Any], shape: tuple[int, ...]) -> Array:
    fix = "Give an array, or an initialiser such as init.glorot or init.normal(0.02)."
    try:
        first, second = as_numpy(function(shape)), as_numpy(function(shape))
    except Exception as error:
        raise SpecError(
            f"it was given a function, which does not turn a shape into an array ({error}). {fix}"
        ) from error
    if first.tobytes() != second.tobytes():
        raise SpecError(f"its function gives random values, which no seed would repeat. {fix}")
    return first


@functools.lru_cache(256, typed=True)  # init.constant(1) gives ints, and init.constant(1.0) floats
def _kind_drawn(name: str, *arguments: float) -> str:
    return Initializer(name, arguments).kind


def _holds(dtype: str, kind: str) -> bool:
    return dtypes.is_float(dtype) or kind in (dtypes.BOOL, dtype)
