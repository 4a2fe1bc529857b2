"""Dispatch: the choice between an op's kernels and its plain form, for every framework.

`Dispatcher.call` makes the choice. Each framework's `bridge.py` has a subclass, which describes its
tensors and calls the kernel. What only a kernel's run needs is imported when one first runs.
"""

import functools
import importlib.util
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from isolayer.backends.registry import install_command
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.setup import Model, dtype_name
from isolayer.kernels.machinery.kernel import (
    Example,
    Kernel,
    LaunchError,
    Layout,
    MachineError,
    find,
)
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.values import Array


class _Array(Protocol):
    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> object: ...


_Tensor = TypeVar("_Tensor", bound=_Array)
Function: TypeAlias = Callable[..., Any]  # from tensors, and then sizes, to a tensor or several
Sizes: TypeAlias = tuple[int, ...]
_Shapes: TypeAlias = Sequence[Sequence[int]]
Route: TypeAlias = Literal["plain", "cpu", "gpu", "interpret"]

_COMPILERS = {"cpu": ("numba", "cpu"), "gpu": ("triton", "triton")}  # package and extra


class KernelWarning(UserWarning):
    """A kernel failed, so the plain form runs in its place."""


class KernelUnavailableError(SpecError):
    """A kernel was demanded where it cannot run."""


class UnfitMachineError(KernelUnavailableError):
    """A GPU kernel was demanded, but the card, its driver or a missing tool rules them out."""


class BrokenKernelError(SpecError):
    """A kernel was demanded that should run here, but it fails or gives wrong numbers."""


class _Failure(NamedTuple):
    reason: str
    error: type[SpecError] = KernelUnavailableError  # for a mode that demands the kernel
    warns: bool = True  # in "auto"

    @classmethod
    def of(cls, error: Exception, what: str) -> "_Failure":
        if isinstance(error, MachineError):
            return cls(str(error), UnfitMachineError)
        return cls(f"{what} ({type(error).__name__}: {error})", BrokenKernelError)


_CAPTURING = _Failure(
    "its first use is checked on the host, which cannot be done while a CUDA graph is captured. "
    "Call the model once before the capture"
)


class Dispatcher(ABC, Generic[_Tensor]):
    """An op that has kernels, with the plain form that one generated file gives it."""

    # The time that it takes to reach a CPU kernel, relative to what `Kernel.pays_from` assumes.
    overhead: ClassVar[float] = 1

    def __init__(self, name: str, attributes: Mapping[str, object], plain: Function) -> None:
        self.kernel, self.attributes, self.plain = find(name), dict(attributes), plain
        self._failure_on_gpu: _Failure | None = None  # after its first use, for some other shape
        # By reason, since `plan` gives only what `torch.compile` takes for a constant.
        self._errors: dict[str, type[SpecError]] = {}

    def call(self, *operands: Any, layer: Model) -> Any:
        """The op's results. The operands are tensors, and then sizes."""
        mode = layer._manifest.kernels
        devices = self.devices(operands[0], mode)
        if not self._has_route(mode, devices[-1]):
            return self.plain(*operands)
        count = len(operands) - self.kernel.sizes
        arrays, sizes = self.tensors(operands[:count]), operands[count:]
        shapes, obstacle = self.shapes(arrays), self.obstacle(arrays, sizes, devices[-1])
        has_shapes = obstacle is None and self.knows_shapes(arrays)

        routes: tuple[Route, ...] = ()
        for device in devices:
            route: Route = "plain"
            refusal = None
            if not (has_shapes and mode == "auto" and self._would_be_slower(device, shapes)):
                problem = self._misfit(shapes) if has_shapes else obstacle
                x = arrays[0]
                route, refusal = self.plan(mode, device, x.dtype, self.card(x), problem)
            routes += (route,)
        if refusal:  # only on the default device is a missing kernel an error
            raise self._errors[refusal](f"{subject(layer)}: {self._refusal(mode, refusal)}")

        if not obstacle and self.should_launch(routes, arrays) and not self._is_empty(shapes):
            try:
                return self.launch(mode, routes, arrays, sizes)
            except LaunchError as error:
                self.give_up(mode, error)
        return self.plain(*arrays, *sizes)

    # What a bridge says about a call.

    @abstractmethod
    def devices(self, x: _Tensor, mode: str) -> tuple[str, ...]:
        """Where the call may run: "cpu", "gpu" or another kind. The default comes last."""

    def card(self, x: _Tensor) -> Hashable:
        """Which GPU, where a framework can use several kinds at once."""
        return None

    def tensors(self, operands: Sequence[_Tensor]) -> Sequence[_Tensor]:
        return operands

    def shapes(self, arrays: Sequence[_Tensor]) -> _Shapes:
        return [x.shape for x in arrays]

    def knows_shapes(self, arrays: Sequence[_Tensor]) -> bool:
        return True

    @abstractmethod
    def is_compiled(self) -> bool:
        """Whether the plain form would be compiled, and so be quicker."""

    @abstractmethod
    def obstacle(self, arrays: Sequence[_Tensor], sizes: Sizes, device: str) -> str | None:
        """Why the framework cannot call a kernel here, if it cannot."""

    @abstractmethod
    def should_launch(self, routes: Sequence[Route], arrays: Sequence[_Tensor]) -> bool:
        """False takes the plain form in silence, as for a derivative that no kernel gives."""

    def is_capturing(self, card: Hashable) -> bool:
        """Whether a CUDA graph is being captured, which forbids copies to the host."""
        return False

    # How a bridge calls.

    @abstractmethod
    def launch(
        self, mode: str, routes: Sequence[Route], arrays: Sequence[_Tensor], sizes: Sizes
    ) -> Any:
        """The op's results by the kernel, with their derivatives. There is a route per device."""

    @abstractmethod
    def probe_kernel(
        self, card: Hashable, arrays: Sequence[Array], sizes: Sizes, backward: bool
    ) -> Sequence[Array]:
        """Every output of one pass of the GPU kernel, residuals included."""

    @abstractmethod
    def probe_plain_form(
        self,
        card: Hashable,
        arrays: Sequence[Array],
        sizes: Sizes,
        cotangents: Sequence[Array],
    ) -> Sequence[Array]:
        """The results on the GPU; then, given any cotangents, the float arrays' gradients."""

    # The rules.

    def options(self, backward: bool = False) -> dict[str, Any]:
        """The keywords of one pass of the kernel."""
        return {**self.attributes, "backward": True} if backward else self.attributes

    def plain_at(self, sizes: Sizes) -> Function:
        """The plain form as a function from tensors to a tuple of them."""
        return lambda *arrays: as_tuple(self.plain(*arrays, *sizes))

    def plan(
        self, mode: str, device: str, dtype: object, card: Hashable, obstacle: str | None
    ) -> tuple[Route, str | None]:
        """The route on one device, and why the mode cannot be met there."""
        if not self._has_route(mode, device):
            return "plain", None
        route: Route = "cpu" if device == "cpu" else "gpu"
        if mode == "interpret":
            route = "interpret"
            if device != "cpu":
                obstacle = f"the interpreter runs on the CPU, and the input is on {device}"
        if (name := dtype_name(dtype)) not in self.kernel.dtypes:
            obstacle = f"it does not take {name}"
        failure = _Failure(obstacle, warns=False) if obstacle else self._failure(route, name, card)
        if failure is None:
            return route, None
        if mode == "auto":
            _warn_of_fallback(self.kernel.name, failure)
            return "plain", None
        self._errors[failure.reason] = failure.error
        return "plain", failure.reason

    def _has_route(self, mode: str, device: str) -> bool:
        has_kernel = device == "gpu" or (device == "cpu" and self.kernel.work is not None)
        return mode == "interpret" or (has_kernel and mode != "off")

    def _would_be_slower(self, device: str, shapes: _Shapes) -> bool:
        if device == "gpu":
            return not self.kernel.pays_on_gpu(*shapes)
        eager, compiled = self.kernel.pays_from
        least = int(self.overhead * (compiled if self.is_compiled() else eager))
        return self.kernel.work is not None and self.kernel.work(*shapes) < least

    def _misfit(self, shapes: _Shapes) -> str | None:
        """A user may have replaced a field, and no kernel checks an index."""
        if not self.kernel.is_product:
            return None
        x, matrix, *others = [tuple(shape) for shape in shapes]
        wanted = [matrix[1:]] * (len(others) - self.kernel.flags) + [matrix] * self.kernel.flags
        fits = len(matrix) == 2 and x[-1] == matrix[0] and others == wanted
        return None if fits else "its matrix, bias or mask does not have the declared shape"

    def _is_empty(self, shapes: _Shapes) -> bool:
        leading = shapes[: 2 if self.kernel.is_product else 1]
        return any([size == 0 for shape in leading for size in shape])  # noqa: C419 (for Dynamo)

    def give_up(self, mode: str, error: LaunchError) -> None:
        """If this returns, the caller takes the plain form."""
        self._failure_on_gpu = failure = _Failure.of(error, "it failed to compile or start")
        if mode != "auto":
            raise failure.error(self._refusal(mode, failure.reason)) from error
        _warn_of_fallback(self.kernel.name, failure)

    def _refusal(self, mode: str, reason: str) -> str:
        return (
            f'kernels="{mode}" cannot run the {self.kernel.name} kernel: {reason}. '
            'With kernels="auto" the plain form runs wherever a kernel cannot.'
        )

    def _failure(self, route: Route, dtype: str, card: Hashable) -> _Failure | None:
        key = self.kernel.name, repr(self.attributes), route, dtype, type(self), card
        if key not in _FAILURES:
            if missing := missing_compiler(route):
                _FAILURES[key] = _Failure(missing, warns=False)
            elif route == "gpu" and self.is_capturing(card):
                return _CAPTURING
            else:
                _FAILURES[key] = self._first_use(route, dtype, card)
        return _FAILURES[key] or (self._failure_on_gpu if route == "gpu" else None)

    def _first_use(self, route: Route, dtype: str, card: Hashable) -> _Failure | None:
        try:
            from isolayer.backends.runtime import first_use

            if route == "cpu":
                first_use.load_for_cpu(self.kernel, self.attributes, dtype)
            elif route == "gpu":
                by_kernel = functools.partial(self.probe_kernel, card)
                by_plain = functools.partial(self.probe_plain_form, card)
                first_use.compare_on_gpu(self.kernel, self.attributes, dtype, by_kernel, by_plain)
        except Exception as error:
            return _Failure.of(error, "it failed on first use")
        return None


_FAILURES: dict[Hashable, _Failure | None] = {}
_WARNED: set[tuple[str, type]] = set()


def missing_compiler(route: str) -> str | None:
    package, extra = _COMPILERS["cpu" if route == "cpu" else "gpu"]
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed (run: {install_command(extra)})"
    return None


def edge_cases(op: str, attributes: Mapping[str, Any]) -> Sequence[Example]:
    return find(op).edges(**attributes)


def has_cpu_kernel(op: str) -> bool:
    return find(op).work is not None


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _warn_of_fallback(kernel: str, failure: _Failure) -> None:
    replaced = "every GPU kernel" if failure.error is UnfitMachineError else f"the {kernel} kernel"
    if failure.warns and (replaced, failure.error) not in _WARNED:
        _WARNED.add((replaced, failure.error))
        message = f"The plain form replaces {replaced}: {failure.reason}."
        warnings.warn(message, KernelWarning, stacklevel=2)


def run_on_host(
    kernel: Kernel,
    route: str,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    sizes: Sequence[int],
    attributes: Mapping[str, Any],
    threads: int = 0,
    in_openmp: bool = False,
) -> None:
    """Fills `outputs` by the CPU kernel, or by the Triton source in the interpreter.

    With `threads=0` it takes every core. `in_openmp` shares the framework's OpenMP threads.
    """
    from isolayer.kernels.machinery.memory import ask_for_huge_pages
    from isolayer.kernels.machinery.threads import Threads

    if not any(output.size for output in outputs):
        return
    for output in outputs:
        ask_for_huge_pages(output)
    inputs = [np.asarray(x, order="C") for x in inputs]
    if route == "cpu":
        pool = Threads(threads, in_openmp)
        kernel.part("cpu").run(*inputs, *outputs, *sizes, **attributes, threads=pool)
    else:
        from isolayer.kernels.machinery.interpreter import interpret

        interpret(kernel.launch([*map(Layout.of, inputs)], sizes, **attributes), inputs, outputs)


_Child: TypeAlias = tuple[Any, type]  # and the class that it was made with


def after_top_k(
    x: _Tensor,
    first: _Child,
    second: _Child,
    fused: str,
    rank: int | None = None,
    is_watched: Callable[[Any], bool] = lambda module: False,
) -> _Tensor:
    """Runs a top-k layer and the layer after it as one op.

    A child that has been swapped, patched or hooked is called as usual.
    """
    (select, _), (multiply, _) = first, second
    for module, made_as in (first, second):
        is_changed = type(module) is not made_as or "forward" in vars(module)
        if is_changed or module._manifest.kernels == "off" or is_watched(module):
            return multiply(select(x))
    if rank is not None and len(x.shape) != rank:
        return multiply(select(x))
    return getattr(multiply, fused)(x)
