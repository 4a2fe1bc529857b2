"""What a bridge needs to know about a kernel."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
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


Example: TypeAlias = tuple[tuple[NDArray[Any], ...], tuple[int, ...]]  # arrays and sizes


@dataclass(frozen=True)
class Kernel:
    """The fast forms of an op, which takes arrays and then sizes.

    Its folder, named as the op is,
    holds `cpu.run` and `gpu.launch`, which import their compilers. They and the functions here
    take the op's attributes as keywords.
    """

    name: str
    dtypes: tuple[str, ...]
    arrays: int
    outputs: Callable[..., tuple[Layout, ...]]  # from the inputs' layouts, and the sizes
    # "mask": a last output flags the entries that were kept, so the slope is the framework's
    # `where`. "kernel": with backward=True it takes the notes and the upstream gradients too, and
    # gives the arrays' gradients. None: the results are indices.
    gradient: Literal["mask", "kernel"] | None
    # From the arrays' shapes. Below 1, compiled code runs the plain form faster than it can call
    # back into Python.
    work: Callable[..., float]
    # These reach every strategy: of the GPU kernel, for its check on first use; and of each kernel,
    # with a partial block at the end and no NaN, for the conformance suite.
    probes: Callable[..., Sequence[Example]]
    edges: Callable[..., Sequence[Example]]
    tolerance: float = 0  # of the probes, beside that of their dtype; 0 demands the same bits
    notes: int = 0  # last outputs, which only the backward kernel reads
    is_mappable: bool = True  # an axis that is put before those of every array is independent

    def launch(self, inputs: Sequence[Layout], sizes: Sequence[int], **attributes: Any) -> Launch:
        return self.part("gpu").launch(*inputs, *sizes, **attributes)

    def part(self, name: str) -> Any:
        return importlib.import_module(f"isolayer.kernels.{self.name}.{name}")


def find(name: str) -> Kernel:
    return importlib.import_module(f"isolayer.kernels.{name}").KERNEL


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
