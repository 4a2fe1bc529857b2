"""Chooses between an op's kernels and its plain form. The rules are the same on every backend."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.registry import install_command
from isolayer.backends.runtime.arguments import subject
from isolayer.backends.runtime.first_use import Runs, compare_on_gpu, load_for_cpu
from isolayer.kernels.machinery.kernel import (
    Example,
    Kernel,
    LaunchError,
    Layout,
    MachineError,
    find,
)
from isolayer.kernels.machinery.memory import ask_for_huge_pages
from isolayer.kernels.machinery.threads import Threads
from isolayer.spec.errors import SpecError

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


class FastOp:
    """An op with kernels, as one generated file uses it."""

    def __init__(self, name: str, attributes: Mapping[str, Any]) -> None:
        self.kernel = find(name)
        self.attributes = dict(attributes)
        self._failure_on_gpu: _Failure | None = None  # after its first use, for some other shape
        # By reason, since a plan holds only what `torch.compile` takes for a constant.
        self._errors: dict[str, type[SpecError]] = {}

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """The arrays, and the sizes."""
        count = len(operands) - self.kernel.sizes
        return list(operands[:count]), tuple(operands[count:])

    def options(self, backward: bool = False) -> dict[str, Any]:
        return {**self.attributes, "backward": True} if backward else self.attributes

    def has_route(self, mode: str, device: str) -> bool:
        """For a "cpu", a "gpu" or another device."""
        has_kernel = device == "gpu" or (device == "cpu" and self.kernel.work is not None)
        return mode == "interpret" or (has_kernel and mode != "off")

    def plan(
        self, mode: str, device: str, dtype: str, obstacle: str | None, runs: Runs
    ) -> tuple[Route, str | None]:
        """The route, and why the mode cannot be met.

        `obstacle` says why the framework cannot call a kernel here, if it cannot.
        """
        if not self.has_route(mode, device):
            return "plain", None
        route: Route = "interpret" if mode == "interpret" else "cpu" if device == "cpu" else "gpu"
        if route == "interpret" and device != "cpu":
            obstacle = f"the interpreter runs on the CPU, and the input is on {device}"
        if dtype not in self.kernel.dtypes:
            obstacle = f"it does not take {dtype}"
        failure = _Failure(obstacle, warns=False) if obstacle else self._failure(route, dtype, runs)
        if failure is None:
            return route, None
        if mode == "auto":
            _warn_of_fallback(self.kernel.name, failure)
            return "plain", None
        self._errors[failure.reason] = failure.error
        return "plain", failure.reason

    def would_be_slower(
        self,
        mode: str,
        device: str,
        shapes: Sequence[Sequence[Any]],
        is_compiled: bool,
        cost: float = 1,
    ) -> bool:
        """Whether "auto" should take the plain form. `cost` scales that of reaching a kernel."""
        if mode != "auto":
            return False
        if device == "gpu":
            return not self.kernel.pays_on_gpu(*shapes)
        eager, compiled = self.kernel.pays_from
        least = int(cost * (compiled if is_compiled else eager))
        return self.kernel.work is not None and self.kernel.work(*shapes) < least

    def misfit(self, shapes: Sequence[Sequence[Any]]) -> str | None:
        """A user may have replaced a field, and no kernel checks an index."""
        if not self.kernel.is_product:
            return None
        x, matrix, *others = [tuple(shape) for shape in shapes]
        wanted = [matrix[1:]] * (len(others) - self.kernel.flags) + [matrix] * self.kernel.flags
        fits = len(matrix) == 2 and x[-1] == matrix[0] and others == wanted
        return None if fits else "its matrix, bias or mask does not have the declared shape"

    def is_empty(self, shapes: Sequence[Sequence[Any]]) -> bool:
        leading = shapes[: 2 if self.kernel.is_product else 1]
        return any([size == 0 for shape in leading for size in shape])  # noqa: C419 (for Dynamo)

    def refuse(self, layer: Any, reason: str) -> None:
        problem = self._refusal(layer._manifest.kernels, reason)
        raise self._errors[reason](f"{subject(layer)}: {problem}")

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

    def _failure(self, route: Route, dtype: str, runs: Runs) -> _Failure | None:
        place = runs.by_kernel.__module__, runs.card
        key = self.kernel.name, repr(self.attributes), route, dtype, *place
        if key not in _FAILURES:
            if missing := missing_compiler(route):
                _FAILURES[key] = _Failure(missing, warns=False)
            elif route == "gpu" and runs.is_capturing():
                return _CAPTURING
            else:
                _FAILURES[key] = self._first_use(route, dtype, runs)
        return _FAILURES[key] or (self._failure_on_gpu if route == "gpu" else None)

    def _first_use(self, route: Route, dtype: str, runs: Runs) -> _Failure | None:
        try:
            if route == "cpu":
                load_for_cpu(self.kernel, self.attributes, dtype)
            elif route == "gpu":
                compare_on_gpu(self.kernel, self.attributes, dtype, runs)
        except Exception as error:
            return _Failure.of(error, "it failed on first use")
        return None


_FAILURES: dict[tuple[Any, ...], _Failure | None] = {}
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
    inputs: Sequence[NDArray[Any]],
    outputs: Sequence[NDArray[Any]],
    sizes: Sequence[int],
    attributes: Mapping[str, Any],
    threads: Threads,
) -> None:
    """Fills `outputs` by the CPU kernel, or by the Triton source in the interpreter."""
    if not any(output.size for output in outputs):
        return
    for output in outputs:
        ask_for_huge_pages(output)
    inputs = [np.asarray(x, order="C") for x in inputs]
    if route == "cpu":
        kernel.part("cpu").run(*inputs, *outputs, *sizes, **attributes, threads=threads)
    else:
        from isolayer.kernels.machinery.interpreter import interpret

        interpret(kernel.launch([*map(Layout.of, inputs)], sizes, **attributes), inputs, outputs)


_Child: TypeAlias = tuple[Any, type]  # and the class that it was made with


def after_top_k(
    x: Any,
    first: _Child,
    second: _Child,
    fused: str,
    rank: int | None = None,
    is_watched: Callable[[Any], bool] = lambda module: False,
) -> Any:
    """A child that has been swapped, patched or hooked is called as usual."""
    (select, _), (multiply, _) = first, second
    for module, made_as in (first, second):
        is_changed = type(module) is not made_as or "forward" in vars(module)
        if is_changed or module._manifest.kernels == "off" or is_watched(module):
            return multiply(select(x))
    if rank is not None and len(x.shape) != rank:
        return multiply(select(x))
    return getattr(multiply, fused)(x)
