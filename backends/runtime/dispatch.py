"""Dispatch: the choice between a kernel and its plain form, for every framework.

`Dispatcher.call` makes the choice. Each framework's `bridge.py` has a subclass, which describes its
tensors and calls the kernel. What only a kernel's run needs is imported when one first runs.
"""

import functools
import importlib.util
import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from isolayer.backends.registry import install_command
from isolayer.backends.runtime import kernel_places
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.setup import Model
from isolayer.kernels.machinery.bound import (
    BoundKernel,
    Context,
    LaunchError,
    Layout,
    MachineError,
    Needed,
    Sizes,
    described,
)
from isolayer.spec.errors import SpecError
from isolayer.spec.ir.values import Array
from isolayer.spec.kernel import Definition

_Tensor = TypeVar("_Tensor")
Function: TypeAlias = Callable[..., Any]  # from tensors, and then sizes, to a tensor or several
Route: TypeAlias = Literal["plain", "cpu", "gpu", "interpret"]

_EXTRAS = {"numba": "cpu", "triton": "triton"}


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
        return cls(f"{what} ({described(error)})", BrokenKernelError)


_CAPTURING = _Failure(
    "its first use is checked on the host, which cannot be done while a CUDA graph is captured. "
    "Call the model once before the capture"
)


class Dispatcher(ABC, Generic[_Tensor]):
    """A kernel, with the plain form that one generated file gives it.

    The keywords are what that file says of it: where it is, which arguments `fits`, their
    `results`, its keywords, the positions of `absent` arrays, and the shapes of a call to `probe`.
    """

    # The time that it takes to reach a CPU kernel, as a share of PyTorch's.
    overhead: ClassVar[float] = 1

    def __init__(
        self,
        plain: Function,
        place: str,
        *,
        fits: Callable[..., bool],
        results: Callable[..., Any],
        options: Mapping[str, object] | None = None,
        absent: Sequence[int] = (),
        probe: Sequence[Any] | None = None,
        file: str | None = None,
        follows_autocast: bool = False,
    ) -> None:
        beside = Path(inspect.getfile(plain)).parent / file if file else None
        parameters = inspect.signature(plain).parameters
        sizes = [name for name, each in parameters.items() if each.annotation is int]
        arguments = [name for name in parameters if name not in sizes]
        definition, options = kernel_places.find(place, beside), options or {}
        self.kernel = BoundKernel(definition, arguments, sizes, fits, results, options, absent)
        self.plain, self.probe, self.follows_autocast = plain, probe, follows_autocast
        self._kinds = [kind for kind in ("cpu", "triton") if has_part(definition, kind)]
        self._failure_on_gpu: _Failure | None = None  # after its first use, for some other shape
        # By reason, since `plan` gives only what `torch.compile` takes for a constant.
        self._errors: dict[str, type[SpecError]] = {}

    @classmethod
    def decorator(cls, place: str, **description: Any) -> Callable[[Function], Function]:
        """For a plain form, so that a call with `layer=` takes the kernel where it can."""
        return lambda plain: cls(plain, place, **description).call

    def call(self, *operands: Any, layer: Model | None = None) -> Any:
        """The results. The operands are tensors, and then sizes."""
        mode = "off" if layer is None else layer._manifest.kernels
        devices = self.devices(operands[0], mode)
        if not (self._has_route(mode, devices[0]) or self._has_route(mode, devices[-1])):
            return self.plain(*operands)
        count = len(self.kernel.arguments)
        arrays, sizes = self.tensors(operands[:count]), operands[count:]
        layouts, obstacle = self.layouts(arrays), self.obstacle(arrays, sizes, devices[-1])
        is_known = obstacle is None and self.knows_shapes(arrays, sizes)

        routes: tuple[Route, ...] = ()
        for device in devices:
            route: Route = "plain"
            refusal = None
            if not (is_known and mode == "auto" and self._would_be_slower(device, layouts, sizes)):
                problem = self.kernel.misfit(layouts, sizes) if is_known else obstacle
                dtypes = tuple([x.dtype for x in layouts])
                route, refusal = self.plan(mode, device, dtypes, self.card(arrays[0]), problem)
            routes += (route,)
        if refusal and layer is not None:  # only on the default device is that an error
            raise self._errors[refusal](f"{subject(layer)}: {self._refusal(mode, refusal)}")

        if not obstacle and self.should_launch(routes, arrays) and not _is_empty(layouts):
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

    @abstractmethod
    def layouts(self, arrays: Sequence[_Tensor]) -> tuple[Layout, ...]: ...

    def knows_shapes(self, arrays: Sequence[_Tensor], sizes: Sizes) -> bool:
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
        """The results by the kernel, with their derivatives. There is a route for each device."""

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
        """The results; then, given any cotangents, the float arrays' gradients."""

    # The rules.

    def has_pass(self, route: Route, backward: bool) -> bool:
        return self.kernel.definition.has("cpu" if route == "cpu" else "triton", backward)

    def plain_at(self, sizes: Sizes) -> Function:
        """The plain form as a function from tensors to a tuple of them."""
        return lambda *arrays: as_tuple(self.plain(*arrays, *sizes))

    def plan(
        self, mode: str, device: str, dtypes: tuple[str, ...], card: Hashable, obstacle: str | None
    ) -> tuple[Route, str | None]:
        """The route on one device, and why the mode cannot be met there."""
        if not self._has_route(mode, device):
            return "plain", None
        route: Route = "cpu" if device == "cpu" else "gpu"
        if mode == "interpret":
            route = "interpret"
            if device != "cpu":
                obstacle = f"the interpreter runs on the CPU, and the input is on {device}"
        for name in dtypes:
            if "float" in name and name not in self.kernel.definition.dtypes:
                obstacle = f"it does not take {name}"
        failure = (
            _Failure(obstacle, warns=False) if obstacle else self._failure(route, dtypes, card)
        )
        if failure is None:
            return route, None
        part = self.kernel.definition.parts.get(route)
        if mode == "auto" or (part and part.is_optional and not failure.warns):
            _warn_of_fallback(self.kernel.definition, failure)
            return "plain", None
        self._errors[failure.reason] = failure.error
        return "plain", failure.reason

    def _has_route(self, mode: str, device: str) -> bool:
        if mode == "interpret" or device == "gpu":
            return mode != "off" and "triton" in self._kinds
        return mode != "off" and device == "cpu" and "cpu" in self._kinds

    def _would_be_slower(self, device: str, layouts: Sequence[Layout], sizes: Sizes) -> bool:
        context = Context(device, self.is_compiled(), self.overhead)
        return not self.kernel.pays(layouts, sizes, context)

    def give_up(self, mode: str, error: LaunchError) -> None:
        """If this returns, the caller takes the plain form."""
        failure = _Failure.of(error, "it failed to compile or start")
        if mode != "auto":
            raise failure.error(self._refusal(mode, failure.reason)) from error
        self._failure_on_gpu = failure
        _warn_of_fallback(self.kernel.definition, failure)

    def _refusal(self, mode: str, reason: str) -> str:
        return (
            f'kernels="{mode}" cannot run the {self.kernel.name} kernel: {reason}. '
            'With kernels="auto" the plain form runs wherever a kernel cannot.'
        )

    def _failure(self, route: Route, dtypes: tuple[str, ...], card: Hashable) -> _Failure | None:
        kernel = self.kernel
        form = kernel.definition, repr(kernel.options), repr(self.probe), kernel.arguments
        if (key := (form, route, dtypes, type(self), card)) not in _FAILURES:
            if missing := missing_package(kernel.definition, route):
                _FAILURES[key] = _Failure(missing, warns=False)
            elif route == "gpu" and self.is_capturing(card):
                return _CAPTURING
            else:
                _FAILURES[key] = self._first_use(route, dtypes, card)
        return _FAILURES[key] or (self._failure_on_gpu if route == "gpu" else None)

    def _first_use(self, route: Route, dtypes: tuple[str, ...], card: Hashable) -> _Failure | None:
        if route == "interpret":
            return None
        try:
            from isolayer.backends.runtime import first_use

            by_plain = functools.partial(self.probe_plain_form, card)
            if route == "cpu":
                first_use.try_on_cpu(self.kernel, dtypes, self.probe, by_plain)
            else:
                by_kernel = functools.partial(self.probe_kernel, card)
                first_use.try_on_gpu(self.kernel, dtypes, self.probe, by_plain, by_kernel)
        except Exception as error:
            return _Failure.of(error, "it failed on first use")
        return None

    def run_on_host(
        self,
        route: Route,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        sizes: Sizes,
        backward: bool,
        threads: int = 0,
        in_openmp: bool = False,
        needed: Needed = None,
    ) -> None:
        """With `threads=0` it takes every core. `in_openmp` shares the framework's threads."""
        from isolayer.kernels.machinery import host

        pool = host.Threads(threads, in_openmp)
        host.run_on_host(self.kernel, route, inputs, outputs, sizes, backward, pool, needed=needed)


_FAILURES: dict[Hashable, _Failure | None] = {}
_WARNED: set[tuple[Definition | None, type]] = set()


def _is_empty(layouts: Sequence[Layout]) -> bool:
    return any([size == 0 for x in layouts for size in x.shape])  # noqa: C419 (for Dynamo)


def has_part(definition: Definition, kind: str) -> bool:
    return definition.has(kind) or definition.has(kind, backward=True)


def missing_package(definition: Definition, route: str) -> str | None:
    kind = "cpu" if route == "cpu" else "triton"
    needed = (part.needs for role, part in definition.parts.items() if role.startswith(kind))
    return next(filter(None, map(not_installed, filter(None, needed))), None)


def not_installed(package: str) -> str | None:
    if importlib.util.find_spec(package) is not None:
        return None
    fix = f" (run: {install_command(_EXTRAS[package])})" if package in _EXTRAS else ""
    return f"{package} is not installed{fix}"


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def _warn_of_fallback(kernel: Definition, failure: _Failure) -> None:
    is_general = failure.error is UnfitMachineError
    if failure.warns and (key := (None if is_general else kernel, failure.error)) not in _WARNED:
        _WARNED.add(key)
        replaced = "every GPU kernel" if is_general else f"the {kernel.name} kernel"
        message = f"The plain form replaces {replaced}: {failure.reason}."
        warnings.warn(message, KernelWarning, stacklevel=2)


_Child: TypeAlias = tuple[Any, type]  # and the class that it was made with


def after_top_k(
    x: Any,
    first: _Child,
    second: _Child,
    fused: str,
    rank: int | None = None,
    is_watched: Callable[[Any], bool] = lambda module: False,
) -> Any:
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
