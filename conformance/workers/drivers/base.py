"""`Driver`: the operations that the checks need on one model, generated or hand-written."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from isolayer.backends.runtime.models import member_for, reach
from isolayer.conformance.checks.experiments import EAGER
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.entries import described, has_containers_of
from isolayer.spec.ir.nests import Nest
from isolayer.spec.ir.values import Array, join

ModelT = TypeVar("ModelT")
TensorT = TypeVar("TensorT")
DeviceT = TypeVar("DeviceT")


class NotApplicableError(Exception):
    """This kind of model has no way to do what a check asks for."""


@dataclass(frozen=True)
class Invocation:
    """A call, and the upstream gradient of each float output."""

    method: str
    training: bool
    arguments: Mapping[str, Array | float | None]  # by path, in the method's order
    upstream: Sequence[Array | None]
    positional: int  # how many arguments go by position
    open_shapes: Mapping[str, Sequence[int | None]]  # None for a size that may change
    nests: tuple[tuple[str, Nest], ...] = ()  # the arguments that are not single values
    result: Nest | None = None  # what the spec returns

    def arrays(self) -> dict[str, Array]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, np.ndarray)}

    def float_names(self) -> list[str]:
        return [name for name, x in self.arrays().items() if x.dtype.kind not in "biu"]

    def split(self, tensors: Mapping[str, object]) -> tuple[list[object], dict[str, object]]:
        """The positional and keyword arguments, with tensors in place of the arrays."""
        leaves, nests, whole = {**self.arguments, **tensors}, dict(self.nests), {}
        for name in dict.fromkeys(path.partition(".")[0] for path in leaves):
            nest = nests.get(name, Nest())
            whole[name] = nest.filled(leaves[join(name, path)] for path in nest.paths())
        given = list(whole.items())
        return [x for _, x in given[: self.positional]], dict(given[self.positional :])

    def on(self, model: object, tensors: Mapping[str, object]) -> object:
        """Makes the call, with `training=` if the method takes it."""
        method, (args, kwargs) = bound_method(model, self.method), self.split(tensors)
        if takes_training(method):
            kwargs["training"] = self.training
        return method(*args, **kwargs)


class Outcome(NamedTuple, Generic[TensorT]):
    """The framework's own arrays. A gradient that it did not compute is None, or left out."""

    outputs: Sequence[TensorT]
    input_gradients: Mapping[str, TensorT | None]
    field_gradients: Mapping[str, TensorT | None]
    overwritten: Sequence[str] = ()  # the arguments whose values the call changed
    used: Sequence[TensorT] = ()  # variables, where the framework reads across devices in silence
    tracked: Sequence[str] = ()  # the paths whose arrays require a gradient after the call


class Driver(ABC, Generic[ModelT, TensorT, DeviceT]):
    """Holds one model. Each file beside this one has a subclass of the same name."""

    wanted: ClassVar[str]  # the kind of model that it handles
    # Ways to run a call: the quickest for a few small cases, the compilers, and the slow compilers.
    baseline: ClassVar[str] = EAGER
    compilers: ClassVar[tuple[str, ...]]
    deep_compilers: ClassVar[tuple[str, ...]] = ()

    def __init__(self, make: Callable[..., ModelT], paths: Collection[str]) -> None:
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
    def second_device(self) -> AbstractContextManager[tuple[DeviceT, str]]:
        """A device to move the model to, and its description for the report."""

    @staticmethod
    def allowing(dtype: str) -> AbstractContextManager[object]:
        """A context in which the framework computes in this dtype."""
        return nullcontext()

    @staticmethod
    @abstractmethod
    def to_numpy(array: TensorT) -> Array: ...

    @staticmethod
    @abstractmethod
    def device_of(array: TensorT) -> DeviceT: ...

    def array(self, path: str) -> TensorT:
        return attribute(self.model, path)

    def _paths_by_id(self) -> dict[int, str]:
        """For telling which field an array that the framework lists is."""
        return {id(self.array(path)): path for path in self.paths}

    @abstractmethod
    def write(self, arrays: Mapping[str, Array]) -> None:
        """Stores values as they are, masked or not, in the dtype that each array has."""

    @abstractmethod
    def trainables(self) -> set[str]:
        """The paths of what an optimiser would get, with some name for any that has none."""

    @abstractmethod
    def move(self, device: DeviceT) -> None: ...

    @abstractmethod
    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        """`fixed` are the paths that should keep their dtype."""

    @abstractmethod
    def restore(self, source: Self) -> None:
        """Takes another model's values through the framework's own kind of checkpoint."""

    @abstractmethod
    def differentiate(
        self, call: Invocation, execution: str, device: DeviceT | None = None
    ) -> Outcome[TensorT]:
        """Afterwards the model has its buffers' new values."""

    @abstractmethod
    def train(self) -> None:
        """Takes steps of SGD with momentum and weight decay, along the last gradients."""

    @abstractmethod
    def record(self, call: Invocation) -> tuple[Outcome[TensorT], Iterable[TensorT]]:
        """Differentiates a call, and also gives every array that the framework computes in it."""


AnyDriver: TypeAlias = Driver[Any, Any, Any]


def attribute(holder: Any, path: str) -> Any:
    """Follows a dotted path through attributes, keys and indices."""
    for key in path.split(".") if path else ():
        try:
            if (member := member_for(holder, key)) != key:
                holder = reach(holder, member)
            elif hasattr(holder, "keys") and hasattr(holder, "__getitem__"):
                holder = holder[key]
            else:
                holder = getattr(holder, key) if hasattr(holder, key) else holder[int(key)]
        except (LookupError, TypeError, ValueError):
            raise SpecError(
                f"the model has no {path!r}. Name its attribute so, or map the name with "
                'Port(make, names={"spec.path": "own.path"}).'
            ) from None
    return holder


def replace_attribute(model: object, path: str, value: object) -> None:
    """For an array that the framework does not know of, even in a frozen dataclass."""
    parent, _, key = path.rpartition(".")
    holder = attribute(model, parent)
    key = member_for(holder, key)
    if hasattr(type(holder), key) and key not in getattr(holder, "__dict__", {key}):
        setattr(type(holder), key, value)
    elif hasattr(holder, key):
        object.__setattr__(holder, key, value)
    else:
        holder[key if hasattr(holder, "keys") else int(key)] = value


def bound_method(model: object, name: str) -> Callable[..., object]:
    return model if name == "forward" and callable(model) else getattr(model, name)


def takes_training(method: Callable[..., object]) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(p.name == "training" or p.kind is p.VAR_KEYWORD for p in parameters)


def as_outputs(result: object, nest: Nest | None = None) -> tuple[Any, ...]:
    """The arrays of a result, in the order of the spec's own `nest`."""
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if nest and (nest.kind is dict or not all(member.is_leaf for member in nest.members)):
        declared = nest.filled(... for _ in nest.paths())
        if not has_containers_of(result, declared):
            raise TypeError(f"the call gave {described(result)}, not {described(declared)}")
        outputs = tuple(nest.picked_from(result))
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
