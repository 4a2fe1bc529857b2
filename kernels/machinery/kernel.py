"""The records that describe a kernel and one launch of it, with no framework in them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]  # of any dtype

MAX_GRID = (2**31 - 1, 65_535, 65_535)


class Layout(NamedTuple):
    """A dense row-major array, without its values."""

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, array: Array) -> Layout:
        return cls(array.shape, array.dtype.name)


class LaunchError(RuntimeError):
    """A Triton kernel could not be compiled or started."""


class MachineError(LaunchError):
    """No Triton kernel can run on this machine. The message names the cause and the fix."""


@contextmanager
def as_launch_error() -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        raise LaunchError(f"{type(error).__name__}: {error}") from error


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
    # Programs cannot wait for each other, so what they share comes from an earlier launch. That
    # takes the same arrays, and its outputs are this one's last inputs.
    earlier: Launch | None = None
    # A limit for NVIDIA's assembler, which left to itself may spill a few to fit in more programs.
    registers: int | None = None

    def __post_init__(self) -> None:
        if not all(1 <= size <= most for size, most in zip(self.grid, MAX_GRID, strict=True)):
            raise ValueError(f"the grid {self.grid} is outside (1, 1, 1) to {MAX_GRID}")

    def arguments(self, buffers: Sequence[Any]) -> dict[str, Any]:
        """By name. A constant None may stand for a buffer that is absent."""
        given = {**self.sizes, **self.constants}
        names = [name for name in self.function.arg_names if name not in given]
        given |= zip(names, buffers, strict=True)
        return {name: given[name] for name in self.function.arg_names}

    def options(self, is_nvidia: bool) -> dict[str, Any]:
        """For Triton's compiler."""
        limit = {"maxnreg": self.registers} if is_nvidia else {}
        # Triton warns if fusion is left to its default, which is about to change.
        fusion = {"enable_fp_fusion": True}
        return {"num_warps": self.warps, "num_stages": self.stages, **fusion, **limit}

    def chain(self) -> list[Launch]:
        return [*(self.earlier.chain() if self.earlier else ()), self]

    def through(self, run: Callable[[Launch, list[Any]], Any], arrays: Sequence[Any]) -> Any:
        """The outputs, if `run` gives those of one launch from its inputs."""
        outputs = ()
        for launch in self.chain():
            outputs = run(launch, [*arrays, *outputs])
        return outputs


Example: TypeAlias = tuple[tuple[Array, ...], tuple[int, ...]]  # arrays and sizes


@dataclass(frozen=True)
class Kernel:
    """The fast forms of an op, which takes arrays and then sizes.

    Its folder, named as the op is, holds `cpu.run` and `gpu.launch`, which import their compilers.
    They, `outputs` and the examples take the op's attributes as keywords.
    """

    name: str
    dtypes: tuple[str, ...]
    outputs: Callable[..., tuple[Layout, ...]]  # from the inputs' layouts, and the sizes
    # "mask": a last output flags the entries that were kept, so the slope is the framework's
    # `where`. "kernel": with backward=True it takes the residuals and the cotangents too, and
    # gives the float arrays' gradients. None: the results are indices.
    gradient: Literal["mask", "kernel"] | None
    work: Callable[..., int] | None  # from the arrays' shapes. None: there is no CPU kernel
    # These reach every strategy: of the GPU kernel, for its check on first use; and of each kernel,
    # with a partial block at the end and no NaN, for the conformance suite.
    probes: Callable[..., Sequence[Example]]
    edges: Callable[..., Sequence[Example]]
    tolerance: float = 0  # of the probes, beside that of their dtype; 0 demands the same bits
    sizes: int = 0  # how many of the last operands are ints
    flags: int = 0  # how many of the last arrays are bool
    residuals: int = 0  # how many of the last outputs are only for the backward kernel
    is_product: bool = False  # its other arrays are a matrix and such, and not one for each row
    # With less work, the plain form is done before the CPU kernel is reached: eager, and compiled.
    pays_from: tuple[int, int] = (0, 0)
    pays_on_gpu: Callable[..., bool] = lambda *shapes: True

    def launch(self, inputs: Sequence[Layout], sizes: Sequence[int], **attributes: Any) -> Launch:
        return self.part("gpu").launch(*inputs, *sizes, **attributes)

    def part(self, name: str) -> Any:
        return importlib.import_module(f"isolayer.kernels.{self.name}.{name}")


def find(name: str) -> Kernel:
    return importlib.import_module(f"isolayer.kernels.{name}").KERNEL


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
