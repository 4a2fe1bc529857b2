"""Chooses between an op's kernels and its plain form. The rules are the same on every backend."""

import importlib.util
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from isolayer.backends.arguments import subject
from isolayer.backends.building import rounded
from isolayer.backends.registry import install_command
from isolayer.kernels.kernel import Example, Kernel, Layout, find
from isolayer.kernels.memory import ask_for_huge_pages
from isolayer.spec.errors import SpecError

Route: TypeAlias = Literal["plain", "cpu", "gpu", "interpret"]
# Runs a probe's arrays and sizes by the GPU kernel and by the plain form, and gives both results.
Comparison: TypeAlias = Callable[[list[NDArray[Any]], tuple[int, ...]], tuple[Any, Any]]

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

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """The arrays, and the sizes."""
        return list(operands[: self.kernel.arrays]), tuple(operands[self.kernel.arrays :])

    def options(self, backward: bool = False) -> dict[str, Any]:
        return {**self.attributes, "backward": True} if backward else self.attributes

    def plan(
        self, mode: str, device: str, dtype: str, obstacle: str | None, compare: Comparison
    ) -> tuple[Route, str | None]:
        """The route for a "cpu", a "gpu" or another device, and why the mode cannot be met.

        `obstacle` says why the framework cannot call a kernel here, if it cannot.
        """
        if mode == "off" or (device not in _COMPILERS and mode != "interpret"):
            return "plain", None
        route: Route = "interpret" if mode == "interpret" else "cpu" if device == "cpu" else "gpu"
        if route == "interpret" and device != "cpu":
            obstacle = f"the interpreter runs on the CPU, and the input is on {device}"
        if dtype not in self.kernel.dtypes:
            obstacle = f"it does not take {dtype}"
        reason = obstacle or self._failure(route, dtype, compare, warns=mode == "auto")
        if reason is None:
            return route, None
        return "plain", None if mode == "auto" else reason

    def is_too_small_for_callback(self, mode: str, shapes: Sequence[Sequence[Any]]) -> bool:
        is_known = all(isinstance(size, int) for shape in shapes for size in shape)
        return mode == "auto" and is_known and self.kernel.work(*shapes) < 1

    def refuse(self, layer: Any, reason: str) -> None:
        raise KernelUnavailableError(
            f'{subject(layer)}: kernels="{layer._manifest.kernels}" cannot run the '
            f'{self.kernel.name} kernel: {reason}. With kernels="auto" the plain form runs '
            "wherever a kernel cannot."
        )

    def _failure(self, route: Route, dtype: str, compare: Comparison, warns: bool) -> str | None:
        key = self.kernel.name, repr(self.attributes), route, dtype, compare.__module__
        if key not in _FAILURES:
            _FAILURES[key] = missing_compiler(route) or self._first_use(
                route, dtype, compare, warns
            )
        return _FAILURES[key]

    def _first_use(self, route: Route, dtype: str, compare: Comparison, warns: bool) -> str | None:
        try:
            self.kernel.part("cpu" if route == "cpu" else "gpu")
            for arrays, sizes in self.kernel.probes(**self.attributes) if route == "gpu" else ():
                fast, plain = compare([rounded(x, dtype) for x in arrays], sizes)
                if not all(self._agree(*pair, dtype) for pair in zip(fast, plain, strict=True)):
                    raise ArithmeticError("its result differs from the plain form's")
        except Exception as error:
            failure = f"it failed on first use ({type(error).__name__}: {error})"
            if warns:
                warn_of_fallback(self.kernel.name, failure)
            return failure
        return None

    def _agree(self, fast: Any, plain: Any, dtype: str) -> bool:
        within = self.kernel.tolerance and self.kernel.tolerance + float(ml_dtypes.finfo(dtype).eps)
        got, expected = np.asarray(fast, float), np.asarray(plain, float)
        return np.allclose(got, expected, within, within, equal_nan=True)


_FAILURES: dict[tuple[str, ...], str | None] = {}
_WARNED: set[str] = set()


def missing_compiler(route: str) -> str | None:
    package, extra = _COMPILERS["cpu" if route == "cpu" else "gpu"]
    if importlib.util.find_spec(package) is None:
        return f"{package} is not installed (run: {install_command(extra)})"
    return None


def edge_cases(op: str, attributes: Mapping[str, Any]) -> Sequence[Example]:
    return find(op).edges(**attributes)


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def warn_of_fallback(kernel: str, failure: str) -> None:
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
    threads: int,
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
