"""What a bridge needs to know about a kernel."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

MAX_GRID = (2**31 - 1, 65_535, 65_535)


class Layout(NamedTuple):
    """A dense row-major array, without its values."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: NDArray[Any]) -> Layout:
        return cls(array.shape, array.dtype.name)


@dataclass(frozen=True)
class Launch:
    """One run of a Triton function, whose parameters are inputs, outputs, sizes and constants."""

    function: Any
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    sizes: Mapping[str, int]  # passed at run time where the bridge can; compiled in elsewhere
    constants: Mapping[str, Any]
    grid: tuple[int, int, int]
    warps: int
    stages: int = 1

    def __post_init__(self) -> None:
        if not all(1 <= size <= most for size, most in zip(self.grid, MAX_GRID, strict=True)):
            raise ValueError(f"the grid {self.grid} is outside (1, 1, 1) to {MAX_GRID}")


@dataclass(frozen=True)
class Kernel:
    """The fast forms of an op that keeps some entries of `x` and sets the rest to 0.

    It maps `x` and the op's sizes to the result and a mask of what was kept, so the gradient is
    the framework's own `where`. Axes before the last are independent rows. Its folder, named as
    the op is, holds `cpu.run` and `gpu.launch`, which import their compilers.
    """

    name: str
    dtypes: tuple[str, ...]
    # Compiled code runs the plain form of fewer entries faster than it can call back into Python.
    fewest_entries_for_callback: int
    # Inputs and sizes that reach every strategy, for the check of a GPU kernel on first use.
    probes: Callable[[], Sequence[tuple[NDArray[Any], tuple[int, ...]]]]
    # Shapes of `x` that reach every strategy of each kernel, and end in a partial block.
    edge_shapes: tuple[tuple[int, ...], ...]

    def outputs(self, x: Layout) -> tuple[Layout, Layout]:
        return x, Layout(x.shape, "bool")

    def launch(self, x: Layout, sizes: Sequence[int], **attributes: Any) -> Launch:
        return self.part("gpu").launch(x, *sizes, **attributes)

    def part(self, name: str) -> Any:
        return importlib.import_module(f"isolayer.kernels.{self.name}.{name}")


def find(name: str) -> Kernel:
    return importlib.import_module(f"isolayer.kernels.{name}").KERNEL


def aligned_empty(layout: Layout) -> NDArray[Any]:
    """An array that a framework can adopt without a copy, since it starts on a 64-byte line."""
    size = math.prod(layout.shape) * np.dtype(layout.dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(layout.dtype).reshape(layout.shape)
