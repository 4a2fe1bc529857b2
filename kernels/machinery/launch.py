"""`Launch`: what a kernel's Triton part returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from isolayer.kernels.machinery.bound import Layout
from isolayer.spec.errors import Line, current_line


@dataclass(frozen=True)
class Launch:
    """One run of a Triton function, as `function[grid](*arrays, **constants)` would be in PyTorch.

    - `function`: from `@triton.jit`, with or without `@triton.heuristics` and `@triton.autotune`.
    - `grid`: up to three counts, or a function of the arguments by name that gives them.
    - `constants`: by name, every argument that is no pointer: sizes, strides and `tl.constexpr`s.
    - `arrays`: those for the pointers, in their order; by default, all that the part was given. A
      `Layout` that you make yourself is scratch memory, which later launches of the part can read.
    - `zeroed`: those that are set to 0 first, for atomic sums. They hold 16-bit floats as float32
      until the last launch has ended.

    >>> from isolayer.kernels import Launch
    >>> def launch(x, out):  # for @scale.triton, where `scale_kernel` takes (out, x, n, BLOCK)
    ...     grid = (-(-x.size // 1024),)
    ...     return Launch(scale_kernel, grid, {"n": x.size, "BLOCK": 1024}, arrays=[out, x])
    >>> Launch(print, grid=(8,)).num_warps is None  # which leaves it to Triton
    True
    """

    function: Any
    grid: int | Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
    constants: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    arrays: Sequence[Layout | None] | None = None
    zeroed: Sequence[Layout | None] = ()
    num_warps: int | None = None
    num_stages: int | None = None
    maxnreg: int | None = None  # NVIDIA's assembler may spill a few registers without a limit
    _line: Line | None = field(default_factory=current_line, init=False, repr=False)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
