"""The recurrence in Triton. A program owns some lanes, and scans them a tile of time at once.

A lane is one column of one sequence. A parallel scan multiplies the a's together first, which may
overflow, or meet an infinity as 0, where the steps in order would not. So a tile with any result
that is not finite is done again, step by step.
"""

import numpy as np
import triton
import triton.language as tl

from isolayer.kernels import Launch, Layout
from isolayer.kernels.machinery.launch import power_of_two
from isolayer.kernels.machinery.tiles import read, write
from isolayer.kernels.machinery.tilings import TILINGS

_SECTOR = 32  # bytes, the least that a card reads. Fewer lanes to a program give more programs.


@triton.jit
def _compose(a_first, b_first, a_second, b_second):
    return a_first * a_second, a_second * b_first + b_second


@triton.jit
def _operands(a, b, origin, step, inside, length, WIDTH: tl.constexpr, BACKWARD: tl.constexpr):
    """The offsets, factors and terms of these steps."""
    if BACKWARD:
        at = origin + (length - 1 - step) * WIDTH
        factors = read(a + at + WIDTH, inside & (step > 0))
    else:
        at = origin + step * WIDTH
        factors = read(a + at, inside)
    return at, factors, read(b + at, inside)


@triton.jit
def _store(states, out, h, of_a, at, step, inside, length, WIDTH: tl.constexpr):
    write(out + at, states, inside)
    if of_a is not None:
        write(of_a + at, states * read(h + at - WIDTH, inside & (step < length - 1)), inside)


@triton.jit
def recurrence(
    a, b, out, h, of_a, lanes, length,
    WIDTH: tl.constexpr, STEPS: tl.constexpr, LANES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Backward, `b` is the upstream gradient and `out` the gradient of b."""
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[None, :]
    origin, exists = lane // WIDTH * length * WIDTH + lane % WIDTH, lane < lanes
    place, state = tl.arange(0, STEPS)[:, None], tl.zeros((1, LANES), tl.float32)
    start = tl.zeros((), tl.int64)
    while start < length:
        steps = start + place
        inside = exists & (steps < length)
        at, factors, terms = _operands(a, b, origin, steps, inside, length, WIDTH, BACKWARD)
        factors, terms = tl.associative_scan((factors, terms), 0, _compose)
        states = factors * state + terms
        if tl.min((tl.abs(states) < float("inf")).to(tl.int32)) == 1:
            _store(states, out, h, of_a, at, steps, inside, length, WIDTH)
            state = tl.sum(tl.where(place == STEPS - 1, states, 0), 0, keep_dims=True)
        else:
            for offset in range(STEPS):
                step = start + offset
                is_in = exists & (step < length)
                own, factor, term = _operands(a, b, origin, step, is_in, length, WIDTH, BACKWARD)
                state = factor * state + term
                _store(state, out, h, of_a, own, step, is_in, length, WIDTH)
        start += STEPS


def _launch(name: str, arrays: list[Layout | None], like: Layout) -> Launch:
    """A tiling's block is the steps times the lanes of a tile."""
    (block, warps), (length, width) = TILINGS[name], like.shape[-2:]
    lanes = like.size // length
    fewest = min(power_of_two(width), _SECTOR // np.dtype(like.dtype).itemsize)
    steps = min(power_of_two(length), block // fewest)
    held = min(power_of_two(lanes), block // steps)
    constants = {"lanes": lanes, "length": length, "WIDTH": width, "STEPS": steps, "LANES": held}
    constants["BACKWARD"] = name.endswith("backward")
    grid = triton.cdiv(lanes, held)
    return Launch(recurrence, grid, constants, arrays=arrays, num_warps=warps, maxnreg=128)


def launch(a: Layout, b: Layout, h: Layout) -> Launch:
    return _launch("linear_recurrence", [a, b, h, None, None], h)


def launch_backward(
    a: Layout, b: Layout, h: Layout, upstream: Layout, of_a: Layout, of_b: Layout
) -> Launch:
    return _launch("linear_recurrence backward", [a, upstream, of_b, h, of_a], h)
