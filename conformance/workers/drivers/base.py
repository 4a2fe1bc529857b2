"""`Driver`: how conformance handles one model, generated or hand-written. It uses nothing else.

Each backend's `driver` module has a subclass of that name.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from isolayer.spec.errors import SpecError

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, STEPS = 0.0625, 0.875, 0.5, 3
EAGER = "eager"


class NotApplicableError(Exception):
    """This kind of model has no way to do what a check asks for."""


@dataclass(frozen=True)
class Invocation:
    """A call, and the upstream gradient of each float output."""

    method: str
    training: bool
    arguments: Mapping[str, Any]  # arrays and ints, in the method's order
    upstream: Sequence[NDArray[Any] | None]
    positional: int  # how many arguments go by position
    open_shapes: Mapping[str, Sequence[int | None]]  # None for a size that may change

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, np.ndarray)}

    def float_names(self) -> list[str]:
        return [name for name, x in self.arrays().items() if x.dtype.kind not in "bi"]

    def split(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments, with tensors in place of the arrays."""
        given = list({**self.arguments, **tensors}.items())
        return [x for _, x in given[: self.positional]], dict(given[self.positional :])


class Outcome(NamedTuple):
    """The framework's own arrays. A gradient that it did not compute is None, or left out."""

    outputs: Sequence[Any]
    input_gradients: Mapping[str, Any]
    field_gradients: Mapping[str, Any]
    overwritten: Sequence[str] = ()  # the arguments whose values the call changed
    used: Sequence[Any] = ()  # variables, where the framework reads across devices in silence
    tracked: Sequence[str] = ()  # the paths whose arrays require a gradient after the call


class Driver(ABC):
    wanted: ClassVar[str]  # the kind of model that it handles
    # Ways to run a call: the quickest for a few small cases, the compilers, and the slow compilers.
    baseline: ClassVar[str] = EAGER
    compilers: ClassVar[tuple[str, ...]]
    deep_compilers: ClassVar[tuple[str, ...]] = ()
    unrolls_loops: ClassVar[bool] = False  # so that compiling a long `scan` takes minutes

    def __init__(self, make: Callable[..., Any], paths: Collection[str]) -> None:
        """`paths` lead to the model's fields, attribute by attribute."""
        self._make, self.paths = make, paths
        self.model = make()
        self.is_generated = hasattr(self.model, "_manifest")
        if not self._is_a_model():
            found = type(self.model).__name__
            raise SpecError(f"the port's function gave a {found}. Have it return {self.wanted}.")

    @abstractmethod
    def _is_a_model(self) -> bool: ...

    @staticmethod
    @abstractmethod
    def prepare() -> list[str]:
        """Runs before the framework starts, and gives the names of its GPUs."""

    @abstractmethod
    def second_device(self) -> AbstractContextManager[tuple[Any, str]]:
        """Gives a device, and its description."""

    @staticmethod
    def allowing(dtype: str) -> AbstractContextManager[Any]:
        return nullcontext()

    @staticmethod
    @abstractmethod
    def to_numpy(array: Any) -> NDArray[Any]: ...

    @staticmethod
    @abstractmethod
    def device_of(array: Any) -> Any: ...

    def array(self, path: str) -> Any:
        return attribute(self.model, path)

    @abstractmethod
    def write(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Stores values as they are, masked or not, in the dtype that each array has."""

    @abstractmethod
    def trainables(self) -> set[str]:
        """The paths of what an optimiser would get, with some name for any that has none."""

    @abstractmethod
    def move(self, device: Any) -> None: ...

    @abstractmethod
    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        """`fixed` are the paths that should keep their dtype."""

    @abstractmethod
    def restore(self, source: Self) -> None:
        """Takes another model's values through the framework's own kind of checkpoint."""

    @abstractmethod
    def differentiate(self, call: Invocation, manner: str, device: Any = None) -> Outcome:
        """Afterwards the model has its buffers' new values."""

    @abstractmethod
    def train(self) -> None:
        """Takes steps of SGD with momentum and weight decay, along the last gradients."""

    @abstractmethod
    def record(self, call: Invocation) -> tuple[Outcome, Iterable[Any]]:
        """Differentiates a call, and also gives every array that the framework computes in it."""


def attribute(holder: Any, path: str) -> Any:
    for key in path.split(".") if path else ():
        try:
            if hasattr(holder, "keys") and hasattr(holder, "__getitem__"):
                holder = holder[key]
            else:
                holder = getattr(holder, key) if hasattr(holder, key) else holder[int(key)]
        except (LookupError, TypeError, ValueError):
            raise SpecError(
                f"the model has no {path!r}. Name its attribute so, or map the name with "
                'Port(make, names={"spec.path": "own.path"}).'
            ) from None
    return holder


def replace_attribute(model: Any, path: str, value: Any) -> None:
    """For an array that the framework does not know of, even in a frozen dataclass."""
    parent, _, key = path.rpartition(".")
    holder = attribute(model, parent)
    if hasattr(type(holder), key) and key not in getattr(holder, "__dict__", {key}):
        setattr(type(holder), key, value)
    elif hasattr(holder, key):
        object.__setattr__(holder, key, value)
    else:
        holder[key if hasattr(holder, "keys") else int(key)] = value


def bound_method(model: Any, name: str) -> Any:
    return model if name == "forward" and callable(model) else getattr(model, name)


def mode_keyword(method: Any, training: bool) -> dict[str, bool]:
    """`training=`, for a method that takes it."""
    parameters = inspect.signature(method).parameters.values()
    takes_it = any(p.name == "training" or p.kind is p.VAR_KEYWORD for p in parameters)
    return {"training": training} if takes_it else {}


def as_outputs(result: Any) -> tuple[Any, ...]:
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    for y in outputs:
        if not hasattr(y, "shape"):
            raise TypeError(f"the call gave a {type(y).__name__}, not an array or a tuple of them")
    return outputs


def with_upstream(outputs: Sequence[Any], upstream: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Leaves out an output of the wrong shape, which the check of values reports."""
    pairs = [(y, g) for y, g in zip(outputs, upstream, strict=False) if g is not None]
    return [
        (y, g)
        for y, g in pairs
        if len(y.shape) == len(g.shape)
        and all(own is None or own == size for own, size in zip(y.shape, g.shape, strict=True))
    ]
