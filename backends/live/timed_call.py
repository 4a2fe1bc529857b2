"""`TimedCall`: a function with its arrays on the device, as a call that waits for its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from isolayer.spec.ir.nests import Nest
from isolayer.spec.ir.values import Array


class Work(NamedTuple):
    """`function` takes the arrays. With `backward`, the sum of its floats is differentiated."""

    function: Callable[..., Any]
    arrays: Sequence[Any]  # NumPy's, or on JAX its own too
    backward: bool
    trainables: Sequence[object] = ()  # that it holds itself, on PyTorch and TensorFlow


class MethodCall(NamedTuple):
    method: str
    arrays: Mapping[str, Array]
    sizes: Mapping[str, int]  # and flags
    training: bool
    nests: Mapping[str, Nest] = MappingProxyType({})  # the arguments whose arrays go by their paths

    def keywords(self, tensors: Sequence[object]) -> dict[str, object]:
        """The arguments, with tensors in place of the arrays."""
        given = {**dict(zip(self.arrays, tensors, strict=True)), **self.sizes}
        for name, nest in self.nests.items():
            given[name] = nest.filled([given.pop(f"{name}.{path}") for path in nest.paths()])
        return given


class TimedCall(ABC):
    """Each framework's `timed_call.py` has a subclass of the same name."""

    compiler: ClassVar[str]
    is_usually_compiled: ClassVar[bool] = True

    @abstractmethod
    def __init__(self, work: Work, compiled: bool) -> None: ...

    @abstractmethod
    def __call__(self) -> Any:
        """The first result; or with `backward`, the sum."""

    @abstractmethod
    def peak_on_gpu(self) -> int | None:
        """The most bytes that a call holds above what was held before it, if that can be told."""

    @staticmethod
    @abstractmethod
    def gpu() -> str | None:
        """The name of the GPU that calls run on, if the framework sees one."""

    @staticmethod
    @abstractmethod
    def work_of(model: Any, call: MethodCall, backward: bool) -> Work:
        """A generated model's method, whose trainables are differentiated too."""
