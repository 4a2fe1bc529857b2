"""Chooses between an op's kernels and its plain form. The rules are the same on every backend."""

import importlib.util
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from isolayer.backends.arguments import subject
from isolayer.backends.first_use import Runs, compare_on_gpu, load_for_cpu
from isolayer.backends.registry import install_command
from isolayer.kernels.kernel import Example, Kernel, LaunchError, Layout, find
from isolayer.kernels.memory import ask_for_huge_pages
from isolayer.kernels.threads import Threads
from isolayer.spec.errors import SpecError

Route: TypeAlias = Literal["plain", "cpu", "gpu", "interpret"]

_COMPILERS = {"cpu": ("numba", "cpu"), "gpu": ("triton", "triton")}  # package and extra


class KernelWarning(UserWarning):
    """A kernel failed, so the plain form runs in its place."""


class KernelUnavailableError(SpecError):
    """A kernel was demanded where it cannot run."""


class FastOp:
    """An op with kernels, as one generated file uses it."""

    def __init__(self, name: str, attributes: Mapping[str, Any]) -> None:
        self.kernel = find(name)
        self.attributes = dict(attributes)
        self._failure_on_gpu: str | None = None  # after its first use, for some other shape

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
        reason = obstacle or self._failure(route, dtype, runs, warns=mode == "auto")
        if reason is None:
            return route, None
        return "plain", None if mode == "auto" else reason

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
        least = int(cost * self.kernel.pays_from[is_compiled])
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
        raise KernelUnavailableError(f"{subject(layer)}: {problem}")

    def give_up(self, mode: str, error: LaunchError) -> None:
        """If this returns, the caller takes the plain form."""
        self._failure_on_gpu = f"it failed to compile or start ({error})"
        if mode != "auto":
            raise KernelUnavailableError(self._refusal(mode, self._failure_on_gpu)) from error
        _warn_of_fallback(self.kernel.name, self._failure_on_gpu)

    def _refusal(self, mode: str, reason: str) -> str:
        return (
            f'kernels="{mode}" cannot run the {self.kernel.name} kernel: {reason}. '
            'With kernels="auto" the plain form runs wherever a kernel cannot.'
        )

    def _failure(self, route: Route, dtype: str, runs: Runs, warns: bool) -> str | None:
        key = self.kernel.name, repr(self.attributes), route, dtype, runs.by_kernel.__module__
        if key not in _FAILURES:
            _FAILURES[key] = missing_compiler(route) or self._first_use(route, dtype, runs, warns)
        return _FAILURES[key] or (self._failure_on_gpu if route == "gpu" else None)

    def _first_use(self, route: Route, dtype: str, runs: Runs, warns: bool) -> str | None:
        try:
            if route == "cpu":
                load_for_cpu(self.kernel, self.attributes, dtype)
            elif route == "gpu":
                compare_on_gpu(self.kernel, self.attributes, dtype, runs)
        except Exception as error:
            failure = f"it failed on first use ({type(error).__name__}: {error})"
            if warns:
                _warn_of_fallback(self.kernel.name, failure)
            return failure
        return None


_FAILURES: dict[tuple[str, ...], str | None] = {}
_WARNED: set[str] = set()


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


def _warn_of_fallback(kernel: str, failure: str) -> None:
    if kernel not in _WARNED:
        _WARNED.add(kernel)
        message = f"The plain form replaces the {kernel} kernel: {failure}"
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
        from isolayer.kernels.interpreter import interpret

        interpret(kernel.launch([*map(Layout.of, inputs)], sizes, **attributes), inputs, outputs)
