"""The Triton source, interpreted and compiled. No GPU is involved."""

import math

import numpy as np
import pytest
from rows import LARGE_CASES, assert_is_top_k, awkward

from isolayer.kernels.keep_top_k import INFINITY_BITS
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.forms import bound
from isolayer.kernels.machinery.interpreter import interpret
from isolayer.kernels.machinery.ptx import compile_launch
from isolayer.kernels.machinery.schedule import MAX_GRID, schedule_of
from isolayer.kernels.workloads import schedule_for, traced


def scheduled(layout, k, by="value"):
    kernel = bound(traced("keep_top_k short")[0], layout.dtype)
    kernel.options["by"] = by
    return schedule_of(kernel, (layout,), (k,), False)


@pytest.mark.parametrize("dtype", INFINITY_BITS)
@pytest.mark.parametrize("by", ["value", "magnitude"])
@pytest.mark.parametrize("shape", [(3, 1), (35, 50), (2, 4099)], ids=str)
def test_interpreted_with_guard_bands(shape, by, dtype):
    x = awkward(shape, dtype)
    for k in {0, shape[1] // 3, 2 * shape[1] // 3, shape[1]}:
        result, mask = interpret(scheduled(Layout.of(x), k, by), [x])
        assert_is_top_k(x, result, mask, k, by)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_row_in_parts_gives_its_ties_to_the_first_of_them(dtype):
    x = awkward((2, 16_411), dtype)
    x[1] = -1
    for k in (0, 9000):
        schedule = scheduled(Layout.of(x), k)
        assert schedule.steps[-1].grid[0] > len(x)
        result, mask = interpret(schedule, [x])
        assert_is_top_k(x, result, mask, k, "value")


@pytest.mark.parametrize("shape", [(4, 300), (2, 9000), (2, 17_000)], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_keys_that_differ_only_in_their_last_bits(shape, dtype):
    x = (np.random.default_rng(0).integers(0, 900, shape) * np.finfo(dtype).eps + 1).astype(dtype)
    x[0] *= -1
    result, mask = interpret(scheduled(Layout.of(x), 77), [x])
    assert_is_top_k(x, result, mask, 77, "value")


@pytest.mark.parametrize(
    "shape",
    [*(layout.shape for layout, _ in LARGE_CASES), (2**33, 1), (2**26, 64), (1, 2**32)],
    ids=str,
)
def test_the_grid_is_legal_and_covers_every_row(shape):
    launch = scheduled(Layout(shape, "float32"), 1).steps[-1]
    assert all(1 <= size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True))
    rows, parts = (launch.constants.get(name, 1) for name in ("ROWS", "PARTS"))
    assert 0 <= math.prod(launch.grid) * rows / parts - shape[0] < rows
    part = launch.constants.get("PART", shape[1])
    assert 0 <= parts * part - shape[1] < part


@pytest.mark.parametrize("name", ["keep_top_k short", "keep_top_k long"])
def test_it_loads_whole_vectors(name):
    assert "ld.global.v4" in compile_launch(schedule_for(name), 0, 90).asm["ptx"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", INFINITY_BITS)
@pytest.mark.parametrize(
    "shape", [(5, 1), (37, 50), (9, 4096), (3, 9001), (2**26, 64), (1, 2**32)], ids=str
)
def test_every_dtype_and_strategy_compiles(shape, dtype):
    schedule = scheduled(Layout(shape, dtype), 1, "magnitude")
    assert compile_launch(schedule, len(schedule.steps) - 1, 90).asm["cubin"]
